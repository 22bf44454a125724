"""How often, how lately and with what outcome a user met what the candidate is."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from recsys.data.matching import item_keys, spans_of
from recsys.data.rows import Rows, runs_of
from recsys.data.sources import Learned, Reader, Recent, Source, Spans
from recsys.data.store import NEGATIVE, SECOND, Array, Bags, Catalog, Histories, offsets_of
from recsys.ops.kernels import kernel, lean

# Matches are counted by age: under a minute, half an hour, a day, a week, 30 days, 120, older.
HORIZONS = np.array([60, 1800, 86_400, 7 * 86_400, 30 * 86_400, 120 * 86_400]) * SECOND
BANDS = len(HORIZONS) + 1
# After the bands: a count in which each match weighs `FADE` times as much as the next newer one;
# the seconds since the newest match, the one before it and the oldest; the events since the newest.
FADED, NEWEST, BEFORE, OLDEST, SINCE, MEASURES = range(BANDS, BANDS + 6)
FADE = 0.7
ANY_LENGTH = 200  # events that are counted whatever their item
_AT_A_TIME = 1 << 19  # about how many events are copied together, to stay in the cache


@dataclass(frozen=True)
class Counting(Source):
    """Its `measures` are [R, 1 + columns, (negative, other), MEASURES]; it adds no events.

    The first of those columns matches every event.
    """

    columns: tuple[str, ...]  # of the items, or `item_id`
    label: str  # if the histories lack this column, no event is negative
    length: int

    @property
    def key(self) -> str:
        return "_".join(["counting", *self.columns, str(self.length)])

    def cost(self, lengths: Array) -> Array:
        return np.minimum(lengths, self.length) // 4

    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        labels = {name: codes for name, codes in histories.codes.items() if name == self.label}
        whole, latest = (
            Recent("", length).open(replace(histories, codes=labels), catalog, learned)
            for length in (self.length, min(self.length, ANY_LENGTH))
        )

        def measure(rows: Rows) -> Array:
            spans = latest(rows)
            alike = (Bags.of(np.ones(len(each), np.int32)) for each in (spans.item, rows))
            measures = [self._measure(rows, spans, *alike)]
            spans = whole(rows)
            for column in self.columns:
                keys = (item_keys(column, catalog, items) for items in (spans.item, rows.item))
                measures.append(self._measure(rows, spans, *keys))
            return np.stack(measures, 1)

        def read(rows: Rows) -> Spans:
            windows = np.minimum(rows.cut - histories.offsets[rows.user], self.length)
            bounds = runs_of(windows[rows.groups[1:] - 1].cumsum() // _AT_A_TIME)
            measures = [measure(rows.part(*groups)) for groups in pairwise(bounds)]
            empty = spans_of(histories, np.zeros((len(rows), 0), np.int64), rows.groups)
            return replace(empty, measures=np.concatenate(measures))

        return read

    def _measure(self, rows: Rows, spans: Spans, held: Bags, wanted: Bags) -> Array:
        out = np.zeros((len(rows), 2, MEASURES), np.float32)
        negative = spans.codes.get(self.label, np.zeros(len(spans.time), np.int8)) == NEGATIVE
        _count(
            (offsets_of(spans.lengths), spans.time, negative, held.offsets, held.values),
            (rows.groups, spans.start, spans.stop, rows.time, wanted.offsets, wanted.values),
            out,
        )
        return out


@kernel
def _count(events: Any, rows: Any, out: Array) -> None:
    """One pass over a shared history chains the events of each key that its rows want.

    A row then walks only its own keys' chains, newest first.
    """
    spans, times, negative, offsets, keys = events
    groups, start, stop, now, wanted_offsets, wanted = rows
    size, most = 4096, 0
    for group in range(len(groups) - 1):
        most = max(most, offsets[spans[group + 1]] - offsets[spans[group]])
    while size < 4 * len(wanted):
        size *= 2
    # A hash table of the keys, with the newest entry of each and the last row that wanted it alone.
    table, newest, alone = np.zeros(size, np.int32), np.empty(size, np.int64), np.full(size, -1)
    places, cursors = np.empty(len(wanted), np.int64), np.empty(len(wanted), np.int64)
    event, earlier = np.empty(most + 1, np.int64), np.empty(most + 1, np.int64)
    event[0] = -1  # entry 0 ends a chain
    matches = np.empty(most, np.int64)
    for group in range(len(groups) - 1):
        asked = range(wanted_offsets[groups[group]], wanted_offsets[groups[group + 1]])
        for i in asked:
            places[i] = place = _place(table, wanted[i])
            table[place], newest[place], alone[place] = wanted[i], 0, -1
        entry = 1
        for j in range(spans[group], spans[group + 1]):
            for i in range(offsets[j], offsets[j + 1]):
                place = _place(table, keys[i])  # what is noted of an empty place is never read
                event[entry], earlier[entry], newest[place] = j, newest[place], entry
                entry += table[place] != 0  # `Bags` hold no key 0
        for r in range(groups[group], groups[group + 1]):
            low, high = wanted_offsets[r], wanted_offsets[r + 1]
            if high == low + 1:
                other, alone[places[low]] = alone[places[low]], r
                moment = start[r], stop[r], now[r]
                if other >= 0 and (start[other], stop[other], now[other]) == moment:
                    _copy(out[other], out[r])
                    continue
            for i in range(low, high):
                cursors[i] = newest[places[i]]
            count = _merge(event, earlier, cursors[low:high], start[r], stop[r], matches)
            _tally(matches[:count], times, negative, stop[r], now[r], out[r])
        for i in asked:
            table[places[i]] = 0


@lean
def _place(table: Array, key: int) -> int:
    """Where the key is, or would go."""
    place = key * 40503 & len(table) - 1
    while (table[place] != key) & (table[place] != 0):
        place = place + 1 & len(table) - 1
    return place


@lean
def _copy(source: Array, to: Array) -> None:
    for kind in range(2):
        for measure in range(MEASURES):
            to[kind, measure] = source[kind, measure]


@lean
def _merge(event: Array, earlier: Array, cursors: Array, start: int, stop: int, out: Array) -> int:
    """The events in `start:stop` of some chains, each once and newest first."""
    count, j = 0, stop
    while True:
        last, j = j, -1
        for i in range(len(cursors)):
            while event[cursors[i]] >= last:
                cursors[i] = earlier[cursors[i]]
            j = max(j, event[cursors[i]])
        if j < start:
            return count
        out[count] = j
        count += 1


@lean
def _tally(matches: Array, times: Array, negative: Array, stop: int, now: int, out: Array) -> None:
    band, weight = 0, 1.0
    for j in matches:
        age, kind = now - times[j], 1 - negative[j]
        while band < BANDS - 1 and age >= HORIZONS[band]:
            band += 1
        seconds = 1 + age // SECOND  # 0 is kept for no match
        if out[kind, NEWEST] == 0:
            out[kind, NEWEST], out[kind, SINCE] = seconds, stop - j
        elif out[kind, BEFORE] == 0:
            out[kind, BEFORE] = seconds
        out[kind, OLDEST] = seconds
        out[kind, band] += 1
        out[kind, FADED] += weight
        weight = max(weight * FADE, 1e-12)
