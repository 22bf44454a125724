"""CSV and its relatives, read by Arrow with every cell as text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from recsys.data.ingest.report import DIRT, Report
from recsys.data.ingest.sources import Source
from recsys.errors import UserError

LINE = "@line"
_SEPARATORS = (",", "\t", ";", "|")
_HEADER_WITHIN = 30  # lines
_BLOCK = 1 << 24  # bytes


def text_lines(source: Source) -> io.TextIOWrapper:
    encoding = source.table.encoding
    stream = pa.input_stream(str(source.data))  # it decompresses by the suffix
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)


def _cells(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        return line.rstrip("\n").split(separator)
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


class Delimited:
    """`score` says how many of the needed columns a row of names has: the header has the most."""

    def __init__(self, source: Source, score: Callable[[Sequence[str]], int]) -> None:
        self.source, table = source, source.table
        with text_lines(source) as file:
            lines = list(islice(file, _HEADER_WITHIN))
        if "\0" in "".join(lines[:1]):  # UTF-16 with no byte-order mark
            raise UnicodeError
        rows = [
            (number, separator, _cells(line, separator))
            for number, line in enumerate(lines, 1)
            for separator in ([table.separator] if table.separator else _SEPARATORS)
            if line.strip()
        ]
        if not rows:
            raise UserError(f"{source.name} is empty")
        best = max(rows, key=lambda row: (score(row[2]), len(row[2]), -row[0]))
        self.skip, self.separator, self.names = best
        if table.header and not score(self.names):
            self.skip, self.names = 0, list(table.header)
        self.header_is_last = self.skip == len(lines)

    def batches(self, report: Report, patient: bool) -> Iterator[pl.DataFrame]:
        """Columns named by their index, and LINE. Empty rows are skipped.

        Unless `patient`, it gives up early on a file in which hardly a line is a whole row.
        """
        try:
            yield from self._batches(report, patient)
        except pa.ArrowInvalid:
            report.check(allowed=DIRT.keys() - {"malformed"}, share=0.9)
            raise

    def _batches(self, report: Report, patient: bool) -> Iterator[pl.DataFrame]:
        if self.header_is_last:
            return
        skipped: list[int] = []

        def malformed(line: int, text: str, fields: int) -> str:
            skipped.append(line)
            if text.strip(f' \t\r\n"\x1a{self.separator}'):
                count = len(text.splitlines())  # an unclosed quote swallows many
                report.rows_read += count
                expected = f"{fields} field{'s' * (fields != 1)}, not {len(self.names)}"
                report.found("malformed", count, f"{place(line)}: {expected}: {text[:80]!r}")
                if not patient and report.dirt["malformed"].count > max(10_000, 0.95 * line):
                    return "error"
            return "skip"

        place, whole_lines = self.source.place, len(self.separator) > 1
        names = [str(i) for i in range(1 if whole_lines else len(self.names))]
        reader = arrow_csv.open_csv(
            pa.input_stream(str(self.source.data)),
            arrow_csv.ReadOptions(
                use_threads=False,  # or else it does not number the rows
                block_size=_BLOCK,
                skip_rows=self.skip,
                column_names=names,
                encoding=self.source.table.encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter="\x1f" if whole_lines else self.separator,
                quote_char=False if whole_lines else '"',
                newlines_in_values=not whole_lines,
                ignore_empty_lines=False,
                invalid_row_handler=lambda row: malformed(row.number, row.text, row.actual_columns),
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        first = self.skip + 1
        with reader:
            for batch in reader:
                lines = np.arange(first, first := first + len(batch))
                gaps = np.array(skipped, np.int64) - np.arange(len(skipped))
                frame = pl.DataFrame(batch).with_columns(
                    pl.Series(LINE, lines + np.searchsorted(gaps, lines, side="right"))
                )
                if whole_lines:
                    frame = self._split(frame, malformed)
                    skipped.clear()
                yield self._tidy(frame)

    def _split(self, lines: pl.DataFrame, malformed: Callable[..., str]) -> pl.DataFrame:
        fields = pl.col("0").str.split(self.separator)
        whole = fields.list.len() == len(self.names)
        for row in lines.filter(~whole).select(LINE, "0", n=fields.list.len()).iter_rows():
            malformed(*row)
        columns = (fields.list.get(i).alias(str(i)) for i in range(len(self.names)))
        return lines.filter(whole).select(*columns, LINE)

    @cached_property
    def _bad_quote(self) -> int | None:
        """The line of the first row with faulty quotes. Arrow has no strict mode."""
        with text_lines(self.source) as file:
            rows = csv.reader(islice(file, self.skip, None), delimiter=self.separator, strict=True)
            whole = 0
            try:
                for _ in rows:
                    whole = rows.line_num
            except csv.Error:
                return self.skip + whole + 1
        return None

    def _tidy(self, frame: pl.DataFrame) -> pl.DataFrame:
        cells = pl.exclude(LINE)
        # A quote that is never closed takes the rows after it into one cell. Prose can look so too.
        field = f"[^{re.escape(self.separator)}\n]*"
        row = f"\n{field}(?:{re.escape(self.separator)}{field}){{{len(self.names) - 1}}}(?:\n|$)"
        broken = frame.filter(pl.any_horizontal(cells.str.contains("\n", literal=True)))
        if len(broken.filter(pl.any_horizontal(cells.str.contains(row)))) and self._bad_quote:
            raise UserError(f"{self.source.place(self._bad_quote)}: a quote is not closed")
        # Spaces after a separator are padding, and hide a field's quotes from the parser.
        padded = [column.name for column in frame.drop(LINE) if column.str.starts_with(" ").any()]
        frame = frame.with_columns(pl.col(padded).str.replace(r'^ +"([^"]*)" *$', "${1}"))
        frame = frame.with_columns(cells.str.strip_chars().replace("", None))
        return frame.filter(pl.any_horizontal(cells.is_not_null()))
