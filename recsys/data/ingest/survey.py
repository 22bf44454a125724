"""The second pass: which rows stay, and what must be known of them all before any is encoded."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from recsys.data.codec.rules import ITEM_ROLES, KNOWN_AT
from recsys.data.codec.times import GAP_YEARS, YEAR, show_time
from recsys.data.ingest.reading import ROW, Reader
from recsys.data.ingest.spill import EVENT_CHECK, EVENT_KEY, ITEM, USER, Spill
from recsys.data.store import Array
from recsys.data.views import held_out
from recsys.errors import UserError

SAMPLE = 2_000_000  # about the most rows that buckets are fitted on


class Survey:
    def __init__(self, spill: Spill, reader: Reader, known_span: tuple[int, int] | None) -> None:
        """`known_span` is the time range of the events that a dataset already holds."""
        self.spill, self.reader = spill, reader
        self.user_rows = np.zeros(spill.users.size, np.int64)
        self.item_is_used = np.zeros(spill.items.size, bool)
        self._span = _usual_span(spill, known_span)
        self._dropped: list[Array] = []
        self.times: list[Array] = []  # of the rows that can be scored
        samples: list[pl.DataFrame] = []
        carried: list[pl.DataFrame] = []
        self.roles = [role for role in ITEM_ROLES if role in spill.schema]

        for part in spill.parts():
            self._dropped.append(self._drop(part))
            part = _without(part, self._dropped[-1])
            np.add.at(self.user_rows, part[USER].to_numpy(), 1)
            self.item_is_used[part[ITEM].to_numpy()] = True
            scored = part.filter(pl.col("label").is_not_null()) if "label" in part else part
            self.times.append(scored["timestamp"].to_numpy().copy())
            samples.append(self._sample(part, scored))
            if self.roles:
                carried.append(self._first_uses(part))
                if sum(map(len, carried)) > 4 * len(carried[0]):
                    carried = [self._first_uses(pl.concat(carried))]
        reader.report.check(reader.options.allow)
        self.sample = pl.concat(samples)
        # Each version of an item's category and author in the events, and when it first stood.
        self.carried = self._first_uses(pl.concat(carried)) if carried else None

    def parts(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """The spill's parts, with the rows that stay."""
        for part, dropped in zip(self.spill.parts(columns), self._dropped, strict=True):
            yield _without(part, dropped)

    def _drop(self, part: pl.DataFrame) -> Array:
        report, place = self.reader.report, self.reader.place
        part = part.with_row_index("@index")
        usual = pl.all_horizontal(pl.col("timestamp", KNOWN_AT).is_between(*self._span))
        dropped = [stray := part.filter(~usual)]
        if len(stray):
            first = stray.sort(ROW).row(0, named=True)
            time = first["timestamp"] if first["timestamp"] < self._span[0] else first[KNOWN_AT]
            report.found("stray-times", len(stray), f"{place(first[ROW])}: {show_time(time)}")
            part = part.filter(usual)

        if EVENT_KEY in part:
            identified = pl.col(EVENT_KEY).fill_null(0) != 0
            dropped.append(self._superseded(part.filter(identified)))
            part = part.filter(~identified)
        if not self.reader.options.keep_duplicates:
            alike = _with_repeats(part, [USER, ITEM, "timestamp"]).sort(ROW)
            dropped.append(alike.filter(~pl.struct(pl.exclude(ROW, "@index")).is_first_distinct()))
            if len(copies := dropped[-1]):
                report.found("duplicates", len(copies), place(copies[ROW][0]))
        return np.concatenate([rows["@index"].to_numpy() for rows in dropped])

    def _superseded(self, part: pl.DataFrame) -> pl.DataFrame:
        """Of the rows with one `event_id`, all but the last to become known."""
        event = [EVENT_KEY, EVENT_CHECK]
        repeats = _with_repeats(part, event).sort(KNOWN_AT, ROW)
        differs = pl.col(USER, ITEM) != pl.col(USER, ITEM).first().over(event)
        if len(other := repeats.filter(pl.any_horizontal(differs))):
            raise shared_event_id(self.reader, other)
        older = repeats.filter(~pl.struct(event).is_last_distinct())
        self.reader.note("rows replaced by a later one with the same event_id", older)
        return older

    def _sample(self, part: pl.DataFrame, scored: pl.DataFrame) -> pl.DataFrame:
        if self.reader.options.leave_one_out:
            scored = scored.select(USER, KNOWN_AT, ROW).sort(pl.all())
            later = scored[ROW].filter(held_out(scored[USER].to_numpy()) > 0)
            part = part.filter(~pl.col(ROW).is_in(later.implode()))
        if (stride := -(-self.spill.rows // SAMPLE)) == 1:
            return part
        # By content, so that the order of the files does not matter.
        mixed = self.spill.users.hashes[part[USER].to_numpy()]
        mixed = (mixed ^ part["timestamp"].to_numpy().view(np.uint64)) * 0x9E3779B97F4A7C15
        return part.filter(mixed < 2**64 // stride)

    def _first_uses(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.group_by(ITEM, *self.roles).agg(pl.col("timestamp", ROW).min())


def shared_event_id(reader: Reader, rows: pl.DataFrame) -> UserError:
    return UserError(
        f"{reader.place(rows[ROW][0])}: event_id {rows['event_id'][0]!r} also belongs to an event "
        "of another user or item. If that column does not identify events, pass --ignore event_id"
    )


def _with_repeats(part: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Every row whose key is repeated, and hardly any other."""
    hashes = part.select(key).hash_rows()
    ordered = np.sort(hashes.to_numpy())
    return part.filter(hashes.is_in(pl.Series(ordered[1:][ordered[1:] == ordered[:-1]]).implode()))


def _without(part: pl.DataFrame, dropped: Array) -> pl.DataFrame:
    if len(dropped) == 0:
        return part
    keep = np.ones(len(part), bool)
    keep[dropped] = False
    return part.filter(keep)


def _usual_span(spill: Spill, known: tuple[int, int] | None) -> tuple[int, int]:
    """The busiest run of years that has no long gap, or the one that holds the known events."""
    rows = spill.years.copy()
    for year in range(known[0] // YEAR, known[1] // YEAR + 1) if known else ():
        rows[year] += spill.rows + 1
    years = np.array(sorted(rows))
    runs = np.split(years, np.flatnonzero(np.diff(years) > GAP_YEARS) + 1)
    run = max(runs, key=lambda run: (sum(rows[year] for year in run), run[0]))
    return (int(run[0]) - GAP_YEARS + 1) * YEAR, (int(run[-1]) + GAP_YEARS) * YEAR
