"""What kind of feature each column is, judged on the training period."""

from collections.abc import Collection

import polars as pl

from recsys.data.codec import values
from recsys.data.codec.features import Buckets, Encoder, unreadable
from recsys.data.codec.rules import AMOUNTS, ITEM_ROLES
from recsys.data.codec.vocabulary import Vocabulary
from recsys.data.ingest.reading import ROW, Reader
from recsys.errors import UserError

_FEW = 16  # distinct values, too few to judge a column by
_MOSTLY_DISTINCT = 0.8
_FEW_NON_NUMBERS = 0.1  # of a numeric column's distinct values, such as "unknown"


class UselessError(Exception):
    """A column that would teach a model nothing. The message says why."""


def fit(cells: pl.Series, categorical: Collection[str], members: pl.Series | None) -> Encoder:
    """Buckets for numbers, or else a vocabulary to fill. `members` are those of a list column."""
    name = cells.name
    if name in AMOUNTS:
        return Buckets.fit(values.as_numbers(cells).drop_nulls().to_numpy(), ordered=True)
    if name in (*categorical, *ITEM_ROLES, "action"):
        return Vocabulary.empty()
    given = cells.filter(values.is_given(cells))
    if len(given) == 0:
        raise UselessError("it has no values in the training period")
    if not name.endswith("_id") and _is_numeric(given):
        return Buckets.fit(values.as_numbers(given).drop_nulls().to_numpy())
    texts = values.as_texts(given if members is None else members).drop_nulls()
    if texts.n_unique() > max(_FEW, _MOSTLY_DISTINCT * len(texts)):
        raise UselessError(f"nearly every value is different (--categorical {name} keeps it)")
    return Vocabulary.empty()


def _is_numeric(given: pl.Series) -> bool:
    if given.dtype != pl.String:
        return given.dtype.is_numeric() or given.dtype == pl.Duration
    distinct = given.unique(maintain_order=True).str.strip_chars()
    if distinct.str.contains(r"^0\d+$").any():  # a code, such as a postal one
        return False
    readable = values.as_numbers(distinct).is_not_null()
    others = distinct.filter(~readable)
    if len(others) and others.str.contains(r"^-?[\d.\s]*\d,[\d,.]*\d$").all():
        raise UserError(
            f"column {given.name} has values like {others[0]!r}. If they are decimals, pass "
            f"--decimal-comma; if lists, --list {given.name}=, and if names, --categorical "
            f"{given.name}. If the comma only groups digits, save the file without it"
        )
    return len(others) < _FEW_NON_NUMBERS * len(distinct)


def refuse_unsplit_lists(cells: pl.Series) -> None:
    """`a,b` beside `a` and `b` is probably a list, and `Arts, Music` probably not."""
    distinct = cells.drop_nulls().unique(maintain_order=True)
    for separator in ",;":
        joined = distinct.filter(distinct.str.contains(separator, literal=True))
        members = joined.str.split(separator).list.eval(pl.element().str.strip_chars())
        stands_alone = members.list.eval(pl.element().is_in(distinct.implode())).list.any()
        if stands_alone.sum() > len(joined) / 2:
            raise UserError(
                f"column {cells.name} has values like {joined.filter(stands_alone)[0]!r}. If they "
                f"are lists, pass --list '{cells.name}={separator}'; if each is one name, "
                f"--categorical {cells.name}"
            )


def note_lost(encoder: Encoder, table: pl.DataFrame, name: str, reader: Reader) -> None:
    """Report the values that get no code. Refuse a column that has stopped being numbers."""
    if not isinstance(encoder, Buckets):
        return
    cells = table[name]
    if len(rows := table.filter(unreadable(encoder, cells))):
        example = f"{reader.place(rows[ROW][0])}: {rows[name][0]!r}"
        if rows[name].n_unique() > max(_FEW, _FEW_NON_NUMBERS * cells.n_unique()):
            raise UserError(
                f"{example}: {name} was numbers in the training period, but many later values are "
                f"not. Mend that, or pass --ignore {name}"
            )
        what = f"values of {name} that are not numbers, taken as missing"
        reader.report.note(what, len(rows), example)
    if encoder.exact:
        new = ~values.as_numbers(cells).is_in(encoder.edges.tolist())
        what = f"values of {name} that the training period lacks, taken as missing"
        reader.note(what, table.select(ROW).filter(new))


def describe(encoder: Encoder) -> str:
    unit = "bucket" if isinstance(encoder, Buckets) and not encoder.exact else "value"
    return f"{len(encoder) - 1:,} {unit}{'s' * (len(encoder) != 2)}"
