"""The first pass: the log, cleaned and with integer ids, set aside on disk in order of user."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from recsys.data.codec import Codec, values
from recsys.data.codec.rules import KNOWN_AT, Rules
from recsys.data.codec.times import YEAR, TimeStyle
from recsys.data.codec.vocabulary import VocabularyBuilder, pack
from recsys.data.ingest.reading import ROW, Reader
from recsys.data.ingest.report import TRACE
from recsys.data.ingest.sources import Source
from recsys.data.store import Array, offsets_of
from recsys.data.views import event_keys
from recsys.errors import UserError

USER, ITEM, EVENT_KEY, EVENT_CHECK = "@user", "@item", "@event_key", "@event_check"
PART = 1 << 21  # rows in memory at a time, unless one user has more
_BUCKET_BITS = 10
_SPREADSHEET_DAYS = 32_874, 54_789  # the years 1990 to 2049


class Spill:
    """Batches of events, each sorted into buckets of users, and read back a few buckets at a time.

    Buckets ascend with the users' final codes: known users go by code, and new ones by the hash
    that will order them. So sorting each part sorts the log.
    """

    def __init__(self, folder: Path, known: Codec | None) -> None:
        self.folder = folder
        self.users = VocabularyBuilder(known.users if known else None)
        self.items = VocabularyBuilder(known.items if known else None)
        self.schema: dict[str, pl.DataType] = {}
        self.years: Counter[int] = Counter()  # rows in each year since 1970
        self.id_types: dict[str, set[str]] = {"user_id": set(), "item_id": set()}
        self.time_style = TimeStyle()
        self.rows = 0
        self._pending: list[pl.DataFrame] = []
        self._offsets: list[Array] = []  # of the buckets in each batch

    def read(self, reader: Reader, sources: Sequence[Source], rules: Rules) -> None:
        report = reader.report
        for source in sources:
            for raw in reader.batches(source):
                events = self._clean(raw, reader, rules, typed=not source.is_delimited)
                self._add(events)
                if report.rows_read >= 10_000:  # no need to read on to see that it is all wrong
                    report.check(reader.options.allow, share=0.9)
        self._flush()
        report.check(reader.options.allow)
        if not self.rows:
            raise UserError(f"{sources[0].name} has no events that can be used")
        # Milliseconds from a recent zero pass for seconds up to 2199, and then begin again in 1970.
        far = sum(rows for year, rows in self.years.items() if 1970 + year >= 2100)
        is_guessed = not rules.clock.unit and self.time_style.kind in ("integer", "float")
        if is_guessed and far > TRACE * self.rows:
            raise UserError(
                f"{far:,} of {self.rows:,} timestamps would fall after the year 2100. Name their "
                "unit: --time-unit s, ms, us or ns"
            )

    def _clean(self, raw: pl.DataFrame, reader: Reader, rules: Rules, typed: bool) -> pl.DataFrame:
        events, faults = rules.clean(raw)
        usable = pl.repeat(True, len(raw), eager=True)
        for fault in faults:
            if count := int((fault.rows & usable).sum()):
                example = f"{reader.place(raw[ROW][fault.first])}: {fault.message}"
                reader.report.found(fault.kind, count, example)
            usable &= ~fault.rows
        if faults:
            raw, events = raw.filter(usable), events.filter(usable)
        if len(raw) and not self.rows:
            _refuse_dates_as_numbers(raw, reader, rules)
            self.time_style = TimeStyle.of(raw["timestamp"], rules.clock, typed)
        for role, types in self.id_types.items():
            dtype = raw[role].dtype
            is_text = typed and not dtype.is_numeric()
            types.add(str(dtype) if dtype.is_integer() else "String" if is_text else "")
        if "outcome_time" in events:
            what = "rows whose outcome_time is before their timestamp, known from the timestamp"
            reader.note(what, events.filter(pl.col("outcome_time") < pl.col("timestamp")))
        if rules.labels:
            unlabelled = events.filter(pl.col("label").is_null()) if "label" in events else events
            reader.note("rows without a label, kept as history only", unlabelled)

        typed_already = {*values.ROLES, KNOWN_AT, *(label.name for label in rules.labels)}
        typed_already -= {"action", "category", "author_id"}
        for name, dtype in events.schema.items():
            if dtype.is_nested() and name != "category":
                reader.report.columns[name] = "left out: an event's feature is one value"
                events = events.drop(name)
            elif name not in typed_already and not (dtype.is_integer() or dtype == pl.Float64):
                events = events.with_columns(values.as_texts(events[name]))
        return events.drop("outcome_time" if "outcome_time" in events else KNOWN_AT)

    def _add(self, events: pl.DataFrame) -> None:
        if len(events) == 0:
            return
        codes = {USER: self.users.add(events["user_id"]), ITEM: self.items.add(events["item_id"])}
        if "event_id" in events:
            codes[EVENT_KEY], codes[EVENT_CHECK] = event_keys(pack(events["event_id"]))
        years = events["timestamp"].to_numpy() // YEAR
        first = int(years.min())
        self.years.update(
            {first + i: int(n) for i, n in enumerate(np.bincount(years - first)) if n}
        )
        self._pending.append(events.drop("user_id", "item_id").with_columns(**codes))
        self.rows += len(events)
        if sum(map(len, self._pending)) >= PART:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        batch = pl.concat(self._pending, how="diagonal_relaxed", rechunk=True)
        self._pending = []
        empty = [pl.DataFrame(schema=self.schema), batch.clear()]
        self.schema = dict(pl.concat(empty, how="diagonal_relaxed").schema)
        user, known = batch[USER].to_numpy(), len(self.users.base)
        bucket = (self.users.hashes[user] >> np.uint64(64 - _BUCKET_BITS)).astype(np.uint16)
        bucket += 1 << _BUCKET_BITS
        old = user < known
        bucket[old] = (user[old].astype(np.int64) << _BUCKET_BITS) // known
        table = batch[np.argsort(bucket, kind="stable")].to_arrow()
        with pa.ipc.new_file(str(self.folder / str(len(self._offsets))), table.schema) as file:
            file.write_table(table)
        self._offsets.append(offsets_of(np.bincount(bucket, minlength=2 << _BUCKET_BITS)))

    def parts(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """The same frames each time, each with all the events of its users."""
        before = np.sum(self._offsets, axis=0)
        firsts = np.flatnonzero(np.diff(before[:-1] // PART, prepend=-1))
        for first, last in zip(firsts, [*firsts[1:], len(before) - 1], strict=True):
            if before[first] == before[last]:
                continue
            pieces = [pl.DataFrame(schema=self.schema)]
            for number, offsets in enumerate(self._offsets):
                with pa.memory_map(str(self.folder / str(number))) as file:
                    table = pa.ipc.open_file(file).read_all()
                    pieces.append(pl.DataFrame(table[offsets[first] : offsets[last]]))
            part = pl.concat(pieces, how="diagonal_relaxed").lazy()
            if KNOWN_AT in self.schema:
                part = part.with_columns(pl.col(KNOWN_AT).fill_null(pl.col("timestamp")))
            else:
                part = part.with_columns(pl.col("timestamp").alias(KNOWN_AT))
            yield part.select(columns or pl.all()).collect().rechunk()


def _refuse_dates_as_numbers(raw: pl.DataFrame, reader: Reader, rules: Rules) -> None:
    """20240301, or a spreadsheet's 45352, would pass for a second in 1970."""
    if rules.clock.format or rules.clock.unit:
        return
    cells = values.as_texts(raw["timestamp"].head(1000))
    doubt = f"{reader.place(raw[ROW][0])}: timestamp {cells[0]} may be seconds since 1970"
    if values.as_numbers(cells).is_between(*_SPREADSHEET_DAYS).fill_null(False).all():
        raise UserError(
            f"{doubt} (pass --time-unit s) or a spreadsheet's date (save the column as dates)"
        )
    for layout, digits in (("%Y%m%d", 8), ("%Y%m%d%H%M", 12), ("%Y%m%d%H%M%S", 14)):
        fits = cells.str.contains(rf"^(19|20)\d{{{digits - 2}}}$").all()
        if fits and not cells.str.to_datetime(layout, strict=False).has_nulls():
            raise UserError(f"{doubt} (pass --time-unit s) or a date (--time-format {layout})")
