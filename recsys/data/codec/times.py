"""Times as logs write them, to int64 nanoseconds since the epoch, and back."""

import re
from typing import Literal

import numpy as np
import polars as pl
from pydantic import BaseModel

from recsys.data.store import SECOND, Array
from recsys.errors import UserError

Unit = Literal["s", "ms", "us", "ns"]
UNITS: dict[Unit, int] = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
YEAR = 31_556_952 * SECOND
GAP_YEARS = 10  # a time farther than this from the rest of a log is a mistake
EARLIEST, LATEST = -2_208_988_800 * SECOND, 7_258_118_400 * SECOND  # the years 1900 to 2199

# A number is in the coarsest unit that keeps it before LATEST.
_BOUNDS = np.array([LATEST // scale for scale in UNITS.values()][:-1])
_SCALES = np.array(list(UNITS.values()))
_NUMERIC_DATE = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d{2})\b"
_DATES = ["%Y-%m-%d", "%d %B %Y", "%d-%b-%Y", "%B %d, %Y", "%B %d %Y", "%a, %d %b %Y"]
_CLOCKS = [" %H:%M:%S%.f", " %H:%M", "", " %I:%M:%S%.f %p", " %I:%M %p"]


class Clock(BaseModel, frozen=True):
    """What a log's times leave unsaid."""

    unit: Unit | None = None  # of numbers; by default each one's size tells
    format: str | None = None  # strftime
    date_order: Literal["dmy", "mdy"] | None = None
    zone: str = "UTC"  # of date-times that name none

    def read(self, cells: pl.Series) -> pl.Series:
        """Int64 nanoseconds, null where a cell is not a time."""
        if cells.dtype.is_temporal() and cells.dtype not in (pl.Time, pl.Duration):
            return self._instants(cells)
        if cells.dtype.is_nested():
            return _nulls(cells)
        if cells.dtype.is_integer() and not self.format:
            return self._epochs(cells.cast(pl.Int64, strict=False))
        text = _written_out(cells) if cells.dtype.is_float() else cells.cast(pl.String)
        text = text.str.strip_chars()
        times = self._parse(text, self.format) if self.format else _nulls(cells)
        for reader in (self._integers, self._decimals, self._dates):
            unread = (times.is_null() & text.is_not_null()).arg_true()
            if len(unread):
                times = times.scatter(unread, reader(text.gather(unread)))
        return times

    def read_one(self, value: object, what: str = "timestamp") -> int:
        if type(value) is int and not self.format and not self.unit and 0 <= value < LATEST:
            return value * int(_SCALES[np.searchsorted(_BOUNDS, value, side="right")])
        time = self.read(pl.Series([str(value)]))[0]
        if time is None:
            raise UserError(f"{what} {value!r} is not a time: {self.hint(str(value))}")
        return int(time)

    def hint(self, cell: str) -> str:
        """What to do about a cell that could not be read."""
        if re.match(_NUMERIC_DATE, cell) and not self.date_order:
            return "the day or the month may come first; say --date-order dmy or --date-order mdy"
        if re.fullmatch(r"[\d.,]+[eE]\+?\d+", cell):
            return "a spreadsheet has rounded it; save the column with all of its digits"
        if self.unit and re.fullmatch(r"[\d.]+", cell):
            return f"this log counts time in the unit '{self.unit}'"
        return (
            "use epoch seconds or milliseconds, or a date-time like 2024-03-01 12:00:00 in the "
            "years 1900 to 2199, or describe the form with --time-format"
        )

    def _integers(self, text: pl.Series) -> pl.Series:
        return self._epochs(text.cast(pl.Int64, strict=False))

    def _decimals(self, text: pl.Series) -> pl.Series:
        # By digits, as float64 cannot hold nanoseconds. A short mantissa is a rounded time.
        if (precise := text.str.contains(r"^\d\.\d{9,}[eE]\+?\d+$")).any():
            text = _written_out(text.cast(pl.Float64, strict=False)).zip_with(precise, text)
        parts = text.str.extract_groups(r"^(\d+)(?:\.(\d{0,9})\d*|,(\d{1,2}|\d{4,9}))$").struct
        digits = parts[1].fill_null(parts[2]).str.pad_end(9, "0")
        return self._epochs(parts[0].cast(pl.Int64, strict=False), digits.cast(pl.Int64))

    def _epochs(self, whole: pl.Series, billionths: pl.Series | None = None) -> pl.Series:
        values = whole.fill_null(0).to_numpy()
        scale = self.scale_of(values)
        times = values * scale
        if billionths is not None:
            times += billionths.fill_null(0).to_numpy() * scale // SECOND
        wrong = whole.is_null().to_numpy() | (values >= LATEST // scale)
        wrong |= values < EARLIEST // scale
        return pl.Series(whole.name, times).scatter(np.flatnonzero(wrong), None)

    def scale_of(self, values: Array) -> Array:
        """The nanoseconds in each number's unit: [n], or [1] if they all have the same."""
        if self.unit or len(values) == 0:
            return np.array([UNITS[self.unit or "s"]])
        low, high = np.searchsorted(_BOUNDS, [values.min(), values.max()], side="right")
        return _SCALES[[low] if low == high else np.searchsorted(_BOUNDS, values, side="right")]

    def _dates(self, text: pl.Series) -> pl.Series:
        if not self.date_order:  # with dots, the day comes first
            text = text.str.replace(r"^(\d{1,2})\.(\d{1,2})\.(\d{4})", "${3}-${2}-${1}")
        else:
            order = "${3}-${2}-${1}" if self.date_order == "dmy" else "${3}-${1}-${2}"
            text = text.str.replace(_NUMERIC_DATE, order + "\0")
            text = text.str.replace(r"^([0-6]\d-.*\x00)", "20${1}")
            text = text.str.replace(r"^([7-9]\d-.*\x00)", "19${1}").str.replace("\0", "")
        text = text.str.replace(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:T|,? +)", "${1}-${2}-${3} ")
        text = text.str.replace(r"^(\d{4})[/.](\d\d?)[/.](\d\d?)$", "${1}-${2}-${3}")
        text = text.str.replace(r" ?(Z|UTC|GMT)$", "+00:00").str.replace(r" ([+-]\d)", "${1}")
        text = text.set(~text.str.contains(r"\b\d{4}\b"), None)  # or 03-04-05 were the year 3
        times = _nulls(text)
        for layout in (d + c + z for d in _DATES for c in _CLOCKS for z in ("", "%#z")):
            unread = (times.is_null() & text.is_not_null()).arg_true()
            if len(unread) == 0:
                break
            times = times.scatter(unread, self._parse(text.gather(unread), layout))
        return times

    def _parse(self, text: pl.Series, layout: str) -> pl.Series:
        try:
            coarse = self._instants(text.str.to_datetime(layout, time_unit="us", strict=False))
        except pl.exceptions.PolarsError as error:
            raise UserError(f"the time format {layout!r} cannot be used: {error}") from None
        if "%.f" not in layout:
            return coarse
        # Parsing straight to nanoseconds would wrap a year like 9999 around.
        finest = text.str.extract(r":\d\d\.\d{6}(\d{1,3})").str.pad_end(3, "0").cast(pl.Int64)
        return coarse + finest.fill_null(0)

    def _instants(self, cells: pl.Series) -> pl.Series:
        if cells.dtype == pl.Date:
            cells = cells.cast(pl.Datetime("ms"))
        assert isinstance(cells.dtype, pl.Datetime)
        unit = cells.dtype.time_unit
        if cells.dtype.time_zone is None:
            cells = cells.dt.replace_time_zone(self.zone, ambiguous="earliest", non_existent="null")
        return Clock(unit=unit)._epochs(cells.to_physical())


def _written_out(floats: pl.Series) -> pl.Series:
    """As text with no exponent."""
    large = floats.cast(pl.Int64, strict=False).cast(pl.String) + ".0"
    return large.zip_with(floats.abs() >= 1e15, floats.cast(pl.String))


def _nulls(like: pl.Series) -> pl.Series:
    return pl.Series(like.name, dtype=pl.Int64).extend_constant(None, len(like))


class TimeStyle(BaseModel, frozen=True):
    """How a log wrote its times, so that results can show them the same way."""

    kind: Literal["integer", "float", "date", "datetime", "text"] = "integer"
    unit: Unit = "s"
    dtype: str = "Int64"  # the Polars type of a column of whole numbers
    zone: str | None = None  # of a datetime column
    format: str = ""  # of text
    offset: int | None = None  # of text that names one, in minutes east of UTC

    @classmethod
    def of(cls, cells: pl.Series, clock: Clock, typed: bool) -> "TimeStyle":
        """The style of some readable cells; `typed` is false for a file that has only text."""
        if isinstance(cells.dtype, pl.Datetime):
            return cls(kind="datetime", unit=cells.dtype.time_unit, zone=cells.dtype.time_zone)
        if cells.dtype == pl.Date:
            return cls(kind="date")
        if clock.format:
            return cls(kind="text", format=clock.format)
        text = cells.head(1000).cast(pl.String).str.strip_chars()
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() > len(text) // 2:
            return cls._of_text(max(text, key=len))
        scale = clock.scale_of(np.array([numbers.median()]))[0]
        unit = next(name for name, size in UNITS.items() if size == scale)
        if cells.dtype.is_float() or text.str.contains(".", literal=True).any():
            return cls(kind="float", unit=unit)
        if cells.dtype.is_integer():
            return cls(unit=unit, dtype=str(cells.dtype))
        return cls(unit=unit, dtype="String" if typed else "Int64")

    @classmethod
    def _of_text(cls, example: str) -> "TimeStyle":
        iso = r"\d{4}([-/])\d\d.\d\d(?:(.)\d\d:\d\d(:\d\d)?(\.\d+)?(.*?(?:([+-]\d\d):?(\d\d)?)?))?"
        if not (match := re.fullmatch(iso, example)) or "M" in example.replace("GMT", ""):
            return cls(kind="text", format="%Y-%m-%d %H:%M:%S%.f")
        dash, gap, seconds, fraction, suffix, hours, minutes = match.groups()
        layout = f"%Y{dash}%m{dash}%d"
        if gap:
            digits = len(fraction or ".") - 1
            layout += f"{gap}%H:%M" + (":%S" if seconds else "")
            layout += (f"%.{digits}f" if digits in (3, 6, 9) else "%.f" if seconds else "") + suffix
        offset = int(hours) * 60 + int(hours[0] + (minutes or "0")) if hours else 0
        return cls(kind="text", format=layout, offset=offset if suffix else None)

    def write(self, times: Array, clock: Clock) -> pl.Series:
        if self.kind in ("integer", "float"):
            scale = UNITS[self.unit]
            whole, rest = np.divmod(times, scale)
            if self.kind == "float" or rest.any():
                digits = pl.Series(rest * (SECOND // scale)).cast(pl.String).str.zfill(9)
                return (pl.Series(whole).cast(pl.String) + "." + digits).cast(pl.Float64)
            typed = pl.Series(whole).cast(getattr(pl, self.dtype), strict=False)
            return pl.Series(whole) if typed.has_nulls() else typed  # an append may outgrow it
        instants = pl.Series(times + (self.offset or 0) * 60 * SECOND).cast(
            pl.Datetime("ns", "UTC")
        )
        if self.offset is None:
            instants = instants.dt.convert_time_zone(self.zone or clock.zone)
        if self.kind == "text":
            return instants.dt.strftime(self.format)
        if self.zone is None:
            instants = instants.dt.replace_time_zone(None)
        if self.kind == "date":
            return instants.cast(pl.Date)
        return instants.dt.cast_time_unit("ms" if self.unit == "s" else self.unit)


def show_time(time: int) -> str:
    """For reports: UTC, to the second."""
    return str(np.datetime64(time // SECOND, "s")).replace("T", " ")
