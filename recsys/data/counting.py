"""How often, how lately and with what outcome a user met what the candidate is."""

from dataclasses import dataclass, replace

import numpy as np

from recsys.data.rows import Rows
from recsys.data.sources import Learned, Reader, Source, Spans
from recsys.data.store import NEGATIVE, SECOND, Array, Bags, Catalog, Histories
from recsys.ops.simd import kernel

# Matches are counted by age: under a minute, half an hour, a day, a week, 30 days, 120, older.
HORIZONS = np.array([60, 1800, 86_400, 7 * 86_400, 30 * 86_400, 120 * 86_400]) * SECOND
BANDS = len(HORIZONS) + 1
# After the bands: a count in which each match weighs `FADE` times as much as the next newer one;
# the seconds since the newest match, the one before it and the oldest; the events since the newest.
FADED, NEWEST, BEFORE, OLDEST, SINCE, MEASURES = range(BANDS, BANDS + 6)
FADE = 0.7
ANY_LENGTH = 200  # events that are counted whatever their item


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
        labels = histories.codes.get(self.label, np.zeros(0, np.int8))
        events = histories.item, histories.time, labels
        unused = Bags.of(np.zeros(0, np.int32))

        def read(rows: Rows) -> Spans:
            out = np.zeros((len(rows), 1 + len(self.columns), 2, MEASURES), np.float32)
            oldest = np.maximum(histories.offsets[rows.user], rows.cut - self.length)
            for c, column in enumerate(self.columns, 1):
                bags = unused if column == "item_id" else catalog.items[column]
                wanted = Bags.of(rows.item) if column == "item_id" else bags.take(rows.item)
                keys = bags.offsets, bags.values, wanted.offsets, wanted.values
                _count_matches(*events, *keys, rows.groups, oldest, rows.cut, rows.time, out, c)
            oldest = np.maximum(oldest, rows.cut - ANY_LENGTH)
            _count_all(histories.time, labels, oldest, rows.cut, rows.time, out)
            nowhere = np.zeros(len(rows), np.int64)
            empty = Spans.at(
                histories, nowhere[:0], nowhere[: len(rows.groups) - 1], *[nowhere] * 2
            )
            return replace(empty, measures=out)

        return read


@kernel
def _note(
    out: Array, r: int, c: int, labels: Array, j: int, cut: int, age: int, weight: float
) -> None:
    """Add event `j`. Events come newest first."""
    seconds = 1 + age // SECOND  # 0 is kept for no match
    kind = 0 if len(labels) and labels[j] == NEGATIVE else 1
    band = 0
    for horizon in HORIZONS:
        band += age >= horizon
    if out[r, c, kind, FADED] == 0:
        out[r, c, kind, NEWEST], out[r, c, kind, SINCE] = seconds, cut - j
    elif out[r, c, kind, BEFORE] == 0:
        out[r, c, kind, BEFORE] = seconds
    out[r, c, kind, OLDEST] = seconds
    out[r, c, kind, band] += 1
    out[r, c, kind, FADED] += weight


@kernel
def _count_all(
    times: Array, labels: Array, oldest: Array, cut: Array, now: Array, out: Array
) -> None:
    for r in range(len(cut)):
        weight = 1.0
        for j in range(cut[r] - 1, oldest[r] - 1, -1):
            _note(out, r, 0, labels, j, cut[r], now[r] - times[j], weight)
            weight = max(weight * FADE, 1e-12)


@kernel
def _count_matches(
    items: Array,
    times: Array,
    labels: Array,
    offsets: Array,  # with `keys`, the items' bags; empty where the item is its own key
    keys: Array,
    wanted_offsets: Array,
    wanted: Array,
    groups: Array,
    oldest: Array,
    cut: Array,
    now: Array,
    out: Array,
    c: int,
) -> None:
    """One pass over each shared history, probing a small hash table of its rows' keys."""
    mask = 4095
    first, following = np.full(mask + 1, -1), np.empty(len(wanted), np.int64)
    row_of = np.empty(len(wanted), np.int64)
    last, weight = np.full(len(cut), -1), np.ones(len(cut))
    own_key = len(offsets) == 1
    for group in range(len(groups) - 1):
        low, high = groups[group], groups[group + 1]
        for r in range(low, high):
            for entry in range(wanted_offsets[r], wanted_offsets[r + 1]):
                row_of[entry], following[entry] = r, first[wanted[entry] & mask]
                first[wanted[entry] & mask] = entry
        for j in range(cut[low:high].max() - 1, oldest[low:high].min() - 1, -1):
            item = items[j]
            begin, end = (0, 1) if own_key else (offsets[item], offsets[item + 1])
            for place in range(begin, end):
                key = item if own_key else keys[place]
                entry = first[key & mask]
                while entry >= 0:
                    r = row_of[entry]
                    if wanted[entry] == key and oldest[r] <= j < cut[r] and last[r] != j:
                        _note(out, r, c, labels, j, cut[r], now[r] - times[j], weight[r])
                        last[r], weight[r] = j, max(weight[r] * FADE, 1e-12)
                    entry = following[entry]
        for entry in range(wanted_offsets[low], wanted_offsets[high]):
            first[wanted[entry] & mask] = -1
