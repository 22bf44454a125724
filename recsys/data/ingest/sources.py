"""From the files, folders, globs and frames that a user names to the tables to read."""

import glob
import os
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import polars as pl

from recsys.data.ingest.formats import Format, Kind, Table
from recsys.data.ingest.report import Report
from recsys.errors import UserError

PARQUET, JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv", ".tab", ".dat")
_LOOSE = (".json", ".txt")  # beside other tables, these are settings and read-mes
_COMPRESSED = (".gz", ".bz2", ".zst")


@dataclass(frozen=True)
class Source:
    data: Path | pl.LazyFrame
    table: Table

    @property
    def name(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else f"the {self.table.kind} frame"

    @property
    def suffix(self) -> str:
        return suffix_of(self.data) if isinstance(self.data, Path) else ""

    @property
    def is_delimited(self) -> bool:
        return isinstance(self.data, Path) and self.suffix not in (*PARQUET, *JSON)

    def scan(self) -> pl.LazyFrame:
        """A frame or a Parquet file; of events, with the columns that its folders stand for."""
        if not isinstance(self.data, Path):
            return self.data
        names = [folder.partition("=")[0] for folder in self.data.parent.parts if "=" in folder]
        plain = pl.scan_parquet(self.data, glob=False)
        if not names or self.table.kind != "events":
            return plain
        # As text, or `item_id=007` would be 7.
        types = dict.fromkeys(names, pl.String()) | plain.collect_schema()
        hive = {name: types[name] for name in names}
        return pl.scan_parquet(self.data, glob=False, hive_partitioning=True, hive_schema=hive)

    def place(self, line: int) -> str:
        typed = not self.is_delimited and self.suffix not in JSON
        return f"{self.name}, {'row' if typed else 'line'} {line}"


def suffix_of(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def find_sources(
    given: dict[Kind, Any], layout: Format, report: Report
) -> dict[Kind, list[Source]]:
    """Items and users that are not named are taken from beside the events in a folder or glob."""
    found: dict[Kind, list[Source]] = {kind: [] for kind in given}
    seen: set[tuple[Kind, Path]] = set()
    for asked in reversed(given):  # the events last: a file named as metadata is not one of them
        entries = given[asked] if isinstance(given[asked], list | tuple) else [given[asked]]
        for entry in (entry for entry in entries if entry is not None):
            if not isinstance(entry, str | os.PathLike):
                found[asked].append(Source(_lazy(entry, asked), layout.table(asked, "")))
                continue
            for path, named in _expand(Path(entry).expanduser(), report):
                kind = _kind_by_name(path, layout) if asked == "events" else asked
                if named and (kind is None or len(entries) == 1):
                    kind = asked
                taken = {other for other, earlier in seen if earlier == path.resolve()}
                if kind is None:
                    report.note("files that are no part of the format, not read", 1, str(path))
                elif kind in taken or (taken and not named):
                    continue
                elif kind == asked or given.get(kind, ()) is None:
                    seen.add((kind, path.resolve()))
                    found[kind].append(Source(path, layout.table(kind, path.name)))
    if found.get("events") == []:
        wanted = " or ".join(t.pattern for t in layout.tables if t.kind == "events")
        raise UserError("found no file of events" + (f" named {wanted}" if wanted != "*" else ""))
    return found


def _kind_by_name(path: Path, layout: Format) -> Kind | None:
    kinds = {table.kind for table in layout.tables if fnmatch(path.name.lower(), table.pattern)}
    if path.suffix == ".jsonl":  # what a server logs, whatever the format of the first files
        kinds.add("events")
    return max(kinds, default=None)  # "events" only if it is nothing else


def _expand(path: Path, report: Report) -> list[tuple[Path, bool]]:
    """Each file, and whether the user named it."""
    if path.is_file():
        return [(path, True)]
    if path.is_dir():
        inside = (file for file in sorted(path.rglob("*")) if file.is_file())
        files = [f for f in inside if not any(p[0] in "._" for p in f.relative_to(path).parts)]
        tables = [f for f in files if suffix_of(f) in (*PARQUET, *JSON, *DELIMITED, *_LOOSE)]
        tables = [f for f in tables if suffix_of(f) not in _LOOSE] or tables
        if not tables:
            raise UserError(f"{path} holds no CSV, TSV, Parquet or JSON Lines file")
        for file in sorted(set(files) - set(tables)):
            report.note("files in a folder that are not tables, not read", 1, str(file))
        return [(file, False) for file in tables]
    if path.exists():
        raise UserError(f"{path} is a pipe or a device; save it to a file first")
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not matches:
        raise UserError(f"{path}: no such file")
    paths = [Path(match) for match in matches if Path(match).name != "_SUCCESS"]  # Spark's marker
    return [(file, False) for match in paths for file, _ in _expand(match, report)]


def _lazy(frame: Any, kind: Kind) -> pl.LazyFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy()
    if not type(frame).__module__.startswith("pandas") or not hasattr(frame, "columns"):
        raise UserError(f"{kind} must be a path or a frame, not a {type(frame).__name__}")
    frame = frame.reset_index([n for n in frame.index.names if n and n not in frame.columns])
    return pl.LazyFrame([_series(str(name), column) for name, column in frame.items()])


def _series(name: str, column: Any) -> pl.Series:
    """Of a pandas column. Objects that are not all texts, numbers, dates or lists become text."""
    with suppress(TypeError, ValueError, OverflowError):
        series = pl.Series(name, column, nan_to_null=True)
        if not isinstance(series.dtype, (pl.Binary, pl.Object, pl.BaseExtension)):
            return series
    return pl.Series(name, column.astype("string"))
