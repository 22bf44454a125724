"""Cells as files hold them, to ids, texts, numbers and flags. What cannot be read becomes null."""

import re

import polars as pl

ROLES = (
    *("user_id", "item_id", "timestamp", "label", "action", "play_time", "duration"),
    *("event_id", "outcome_time", "category", "author_id"),
)
_SPELLINGS = {role.replace("_", ""): role for role in ROLES}
LIST_JOINER = "\x1f"  # between the members of a list that is held as one text

# "NA" and "None" are absent numbers, but as texts they may be Namibia and a real choice.
_NO_TEXT = ["", "NULL", "null", "\\N", "NaN", "nan", "<NA>", "#N/A", "NaT"]
_NO_VALUE = [*_NO_TEXT, "NA", "N/A", "n/a", "None", "-"]
_FLAGS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
}


def column_name(header: str) -> str:
    """`User ID` and ` user-id` are both `user_id`; as it is a role, so is `userId`."""
    name = re.sub(r"\W+", "_", header.lower()).strip("_")
    return _SPELLINGS.get(name.replace("_", ""), name)


def as_ids(cells: pl.Series) -> pl.Series:
    """Exactly as written. A float, which pandas makes of integers with gaps, must be exact."""
    if cells.dtype.is_float():
        exact = 2**24 if cells.dtype == pl.Float32 else 2**53
        cells = cells.set(~(cells.abs() < exact).fill_null(False), None)
        return cells.cast(pl.String).str.strip_suffix(".0")
    if cells.dtype.is_nested():
        return pl.Series(cells.name, dtype=pl.String).extend_constant(None, len(cells))
    text = cells.cast(pl.String)
    return text if cells.dtype.is_integer() else text.replace("", None)


def as_texts(cells: pl.Series) -> pl.Series:
    """The value of a category, the same whether it was saved as 720, 720.0 or " 720"."""
    if isinstance(cells.dtype, pl.List | pl.Array):
        lists = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
        while isinstance(lists.dtype.inner, pl.List):  # type: ignore[attr-defined]
            lists = lists.list.eval(pl.element().explode())
        members = lists.list.eval(pl.element().cast(pl.String))
        return members.list.join(LIST_JOINER).replace("", None)
    if isinstance(cells.dtype, pl.Struct):
        return cells.struct.json_encode()
    if isinstance(cells.dtype, pl.Duration):
        cells = as_numbers(cells)
    text = cells.cast(pl.String)
    if cells.dtype.is_integer():
        return text
    text = text.str.normalize("NFKC").str.strip_chars().str.replace(r"^(-?\d+)\.0+$", "${1}")
    text = text.replace({"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"})
    return text.set(text.is_in(_NO_TEXT).fill_null(False), None)


def as_lists(cells: pl.Series, separator: str = "|") -> pl.Series:
    """Lists of texts, from lists, from `a|b`, or from `["a", "b"]` as JSON or Python writes it."""
    text = as_texts(cells)
    if cells.dtype.is_nested():
        return text.str.split(LIST_JOINER)
    cell, member = pl.first(), pl.element()
    written = cell.str.extract_all(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s,\[\]][^,\[\]]*""")
    quoted = member.str.starts_with("'")
    unquoted = (
        pl.when(quoted)
        .then(member.str.slice(1).str.strip_suffix("'").str.replace_all(r"\\(.)", "${1}"))
        .when(member.str.starts_with('"'))
        .then(member.str.json_path_match("$"))
        .otherwise(member)
    )
    lists = cell.str.replace_all(separator, LIST_JOINER, literal=True).str.split(LIST_JOINER)
    bracketed = text.str.starts_with("[") & text.str.ends_with("]")
    if bracketed.any():
        lists = pl.when(bracketed).then(written.list.eval(unquoted)).otherwise(lists)
    return text.to_frame().select(lists).to_series().alias(cells.name)


def is_given(cells: pl.Series) -> pl.Series:
    """Whether each cell holds anything but a way of writing "no value"."""
    if cells.dtype == pl.String:
        return ~cells.str.strip_chars().is_in(_NO_VALUE).fill_null(True)
    return (cells.fill_nan(None) if cells.dtype.is_float() else cells).is_not_null()


def as_numbers(cells: pl.Series) -> pl.Series:
    """Finite float64 values; a span of time is its seconds."""
    if isinstance(cells.dtype, pl.Duration):
        return cells.dt.total_microseconds() / 1e6
    if cells.dtype == pl.Float32 or not (cells.dtype.is_numeric() or cells.dtype == pl.Boolean):
        cells = cells.str.strip_chars() if cells.dtype == pl.String else as_texts(cells)
    numbers = cells.cast(pl.Float64, strict=False)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def as_flags(cells: pl.Series) -> pl.Series:
    """Booleans, from 0 and 1, true and false, or yes and no."""
    if cells.dtype == pl.Boolean:
        return cells
    if cells.dtype.is_numeric():
        return (cells == 1).set(((cells != 0) & (cells != 1)).fill_null(False), None)
    if cells.dtype == pl.String and cells.is_in(["0", "1"]).all():
        return cells == "1"
    text = as_texts(cells).str.to_lowercase().str.replace(r",0{1,2}$", "")
    return text.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
