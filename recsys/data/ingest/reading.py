"""Any source as a stream of frames whose columns are named by role."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from itertools import chain, count, islice
from typing import Any

import polars as pl
import pyarrow as pa

from recsys.data.codec.rules import REQUIRED, Label
from recsys.data.codec.values import ROLES, column_name
from recsys.data.ingest.delimited import LINE, Delimited, text_lines
from recsys.data.ingest.formats import format_named
from recsys.data.ingest.options import Options, flag
from recsys.data.ingest.report import Report
from recsys.data.ingest.sources import JSON, Source, find_sources
from recsys.errors import UserError, suggest

ROW = "@row"  # which source a row is from, and which line: file order
KEYS = {"events": REQUIRED, "items": ("item_id",), "users": ("user_id",)}
SERVER_LOG = "events-????-??-??.jsonl"  # the files in which `serve` keeps posted events
BATCH = 1 << 20  # rows
_LINE_BITS = 40
_UNREAD = {".xlsx", ".xls", ".ods", ".zip", ".tar", ".xz", ".7z", ".pkl", ".npy", ".feather"}


class Reader:
    def __init__(self, options: Options, report: Report) -> None:
        self.options, self.report = options, report
        self.sources: list[Source] = []
        self.headers: set[str] = set()  # every column name met, before and after mapping
        self.unread: set[str] = set()  # ignored, no part of the format, or displaced by --column
        self.origins: dict[str, str] = {}  # role -> another name that the files had for it

    def place(self, row: int) -> str:
        return self.sources[row >> _LINE_BITS].place(row & ((1 << _LINE_BITS) - 1))

    def note(self, what: str, rows: pl.DataFrame) -> None:
        """Report the rows, if there are any."""
        if len(rows):
            self.report.note(what, len(rows), self.place(int(rows[ROW].to_numpy().min())))

    def columns(self, sources: Sequence[Source]) -> list[str]:
        """The columns that any of the sources has. This refuses a bad header before long work."""
        names: dict[str, None] = {}
        for source in sources:
            with _explained(source := self._configured(source)):
                for frame in self._frames(source, Report(), names_only=True):
                    names |= dict.fromkeys(frame.drop(LINE).columns)
        return list(names)

    def check_names_were_found(self, inherited: Mapping[str, Any]) -> None:
        """Every column that an option names must be in some file."""
        options = self.options
        named: dict[str, Iterable[str]] = {
            "columns": options.columns.values(),
            "ignore": options.ignore,
        }
        layout = format_named(options.format)
        named["categorical"] = set(options.categorical) - set(layout.categorical)
        named["lists"] = options.lists.keys() - layout.lists.keys()
        for option, names in named.items():
            earlier = inherited.get(option, {})
            for name in (
                set(names)
                - self.headers
                - set(earlier.values() if option == "columns" else earlier)
            ):
                hint = suggest(name, self.headers - {""})
                raise UserError(f"{flag(option)}: no file has a column {name!r}; {hint}")

    def _configured(self, source: Source) -> Source:
        options, table = self.options, source.table
        roles = {role: name for role, name in options.columns.items() if "." not in role}
        if own := options.columns.get(f"{table.kind}.{KEYS[table.kind][0]}"):
            roles[KEYS[table.kind][0]] = own
        labels = [Label.parse(rule) for rule in options.labels]
        needed = [name for label in labels for name in (label.name, label.column)]
        table = replace(
            table,
            columns={**table.columns, **roles},
            keep=table.keep and (*table.keep, *needed),
            separator=options.separator or table.separator,
            encoding=options.encoding or table.encoding,
            header=options.header if table.kind == "events" and options.header else table.header,
        )
        return replace(source, table=table)

    def batches(self, source: Source, report: Report | None = None) -> Iterator[pl.DataFrame]:
        """Frames with ROW. Lines that are not rows are counted in `report`, or else our own."""
        source, report = self._configured(source), report or self.report
        row = (pl.col(LINE).cast(pl.Int64) + (len(self.sources) << _LINE_BITS)).alias(ROW)
        self.sources.append(source)
        with _explained(source):
            for frame in self._frames(source, report):
                report.rows_read += len(frame)
                frame = frame.with_columns(row, **source.table.derive).drop(LINE)
                yield _with_decimal_points(frame, self.options)

    def _frames(
        self, source: Source, report: Report, names_only: bool = False
    ) -> Iterator[pl.DataFrame]:
        if source.suffix in _UNREAD:
            raise UserError(f"{source.name}: unpack it, or save it as CSV, Parquet or JSON Lines")
        if source.is_delimited:
            keys = set(KEYS[source.table.kind])
            file = Delimited(source, lambda row: len(keys & set(self._names(source, row))))
            chosen = self._choose(source, file.names)
            if names_only:
                yield pl.DataFrame(schema=[LINE, *chosen])
                return
            for frame in file.batches(report, patient="malformed" in self.options.allow):
                yield frame.select(LINE, *(pl.nth(i).alias(name) for name, i in chosen.items()))
        elif source.suffix in JSON:
            yield from self._json_frames(source, report, names_only)
        else:
            lazy = source.scan()
            chosen = self._choose(source, lazy.collect_schema().names())
            lazy = lazy.select(pl.nth(i).alias(name) for name, i in chosen.items())
            lazy = _with_plain_types(lazy, source).with_row_index(LINE, 1)
            yield from (
                [lazy.clear().collect()] if names_only else lazy.collect_batches(chunk_size=BATCH)
            )

    def _json_frames(
        self, source: Source, report: Report, names_only: bool
    ) -> Iterator[pl.DataFrame]:
        with text_lines(source) as file:
            numbered = ((n, line) for n, line in zip(count(1), file) if not line.isspace())
            while lines := list(islice(numbered, BATCH // 16)):
                numbers, records = [], []
                for number, line in lines:
                    try:  # faster parsers refuse half an emoji, even in a column that is not read
                        record = json.loads(line)
                    except (ValueError, RecursionError):
                        record = None
                    if isinstance(record, dict):
                        numbers.append(number)
                        records.append(record)
                    elif number == 1 and line.lstrip().startswith("["):
                        raise UserError(
                            f"{source.name} is a JSON array. Save it as JSON Lines, with one "
                            "object on each line"
                        )
                    else:
                        report.rows_read += 1
                        why = f"not one JSON object on one line: {line.strip()[:80]!r}"
                        report.found("malformed", 1, f"{source.place(number)}: {why}")
                if records:
                    keys = list(dict.fromkeys(chain.from_iterable(records)))
                    if names_only:
                        numbers, records = [], []
                    columns = {
                        name: _json_column([record.get(keys[i]) for record in records])
                        for name, i in self._choose(source, keys).items()
                    }
                    yield pl.DataFrame({**columns, LINE: numbers})

    def _names(self, source: Source, header: Sequence[str]) -> list[str]:
        """Each column's name after mapping; empty for one that is not read."""
        table, names = source.table, [column_name(cell) for cell in header]
        roles = {name: role for role, name in table.columns.items() if name in names}
        wanted = {*ROLES, *table.columns, *(table.keep or names)}
        ignored = set(self.options.ignore)
        if fnmatch(source.name, f"*{SERVER_LOG}"):  # by its ids a bundle knows what it holds
            ignored.discard("event_id")
        wanted -= ignored
        mapped = [roles.get(name, "" if name in roles.values() else name) for name in names]
        return [
            role if role in wanted and name not in ignored else ""
            for name, role in zip(names, mapped, strict=True)
        ]

    def _choose(self, source: Source, header: Sequence[str]) -> dict[str, int]:
        """The index of each column to read, by its name after mapping."""
        names, plain = self._names(source, header), [column_name(cell) for cell in header]
        for key in KEYS[source.table.kind]:
            if key not in names and key not in source.table.derive:
                raise UserError(_no_column(source, key, header))
        chosen: dict[str, int] = {}
        for index, name in enumerate(names):
            if name in chosen:
                both = f"{header[chosen[name]]!r} and {header[index]!r}"
                raise UserError(f"{source.name} has two columns for {name}: {both}. Rename one")
            # A frame's saved index would make every row distinct.
            if name and name not in ("unnamed_0", "index_level_0"):
                chosen[name] = index
                if name != plain[index]:
                    self.origins.setdefault(name, header[index].strip())
            elif header[index].strip():
                self.unread.add(header[index].strip())
        self.headers |= {*names, *plain}
        return chosen


def read_events(events: Any, options: Options | None = None) -> tuple[pl.DataFrame, Reader]:
    """Whole files or frames, as they are but for their column names. No line may be lost.

    `reader.place(frame[ROW][i])` says where row `i` is from.
    """
    reader = Reader(options or Options(), Report())
    sources = find_sources({"events": events}, format_named(reader.options.format), reader.report)
    frames = [frame for source in sources["events"] for frame in reader.batches(source)]
    for finding in reader.report.dirt.values():
        raise UserError(finding.example)
    if not frames:
        raise UserError(f"{sources['events'][0].name} has no rows")
    return pl.concat(frames, how="diagonal_relaxed"), reader


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, OSError, pa.ArrowException, pl.exceptions.PolarsError) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UserError(
                f"{source.name} is not {source.table.encoding} text. Name its encoding: --encoding "
                "cp1252 for a Western spreadsheet's CSV, or --encoding utf-16 for 'Unicode text'"
            ) from None
        if "invalid utf8" in str(error):
            raise UserError(
                f"{source.name} has a binary column: save it as text, or pass --ignore NAME"
            ) from None
        raise UserError(f"{source.name} cannot be read: {str(error).splitlines()[0]}") from None


def _with_plain_types(lazy: pl.LazyFrame, source: Source) -> pl.LazyFrame:
    for name, dtype in lazy.collect_schema().items():
        is_span = dtype == pl.Duration and name.endswith(("_id", "timestamp", "outcome_time"))
        if is_span or isinstance(dtype, (pl.Object, pl.BaseExtension)):
            raise UserError(
                f"{source.name}: {name} is of type {dtype}; convert it, or pass --ignore {name}"
            )
    # Old writers save text as binary.
    return lazy.cast({pl.Binary: pl.String, pl.Int128: pl.String})


def _no_column(source: Source, role: str, header: Sequence[str]) -> str:
    name = source.table.columns.get(role, role)
    shown = ", ".join(repr(cell[:40]) for cell in header[:30])
    message = f"{source.name} has no column {name!r}; its columns are {shown}. "
    if name != role:
        return message + f"For {role}, {suggest(name, map(column_name, header))}"
    # A bare role would also take a column of that name, such as `id`, from the events.
    only = "" if source.table.kind == "events" else f"{source.table.kind}."
    message += f"Name the one to use with --column {only}{role}=NAME"
    if source.is_delimited and len(header) == 1:
        message += ", or the separator with --separator"
    elif source.is_delimited and source.table.kind == "events":
        message += ", or, if the file has no header, all of them with --header A,B,C"
    return message


def _json_column(cells: list[object]) -> pl.Series:
    """Typed if the cells have one type, and else each as JSON would write it."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {int, float} and all(abs(c) < 2**53 for c in cells if type(c) is int):
        return pl.Series(cells, dtype=pl.Float64, strict=False)  # JSON has one type of number
    if len(kinds) == 1 and kinds <= {str, int, float, bool}:
        try:
            return pl.Series(cells)
        except (OverflowError, TypeError):
            pass
    texts = (c if c is None or type(c) is str else json.dumps(c, ensure_ascii=False) for c in cells)
    return pl.Series(texts, dtype=pl.String)


def _with_decimal_points(frame: pl.DataFrame, options: Options) -> pl.DataFrame:
    if not options.decimal_comma:
        return frame
    names = pl.selectors.by_name(
        "category", *options.lists, *options.categorical, require_all=False
    )
    cells = pl.selectors.string() - pl.selectors.ends_with("_id") - names
    is_number = cells.as_expr().str.contains(r"^[-+]?(\d+|\d{1,3}([.\s]\d{3})+)(,\d+)?$")
    number = cells.as_expr().str.replace_all(r"[.\s]", "").str.replace(",", ".", literal=True)
    return frame.with_columns(pl.when(is_number).then(number).otherwise(cells.as_expr()))
