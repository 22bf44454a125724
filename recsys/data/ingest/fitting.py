"""What kind of feature each column is, judged on the training period."""

from collections.abc import Collection

import polars as pl

from recsys.data.codec import values
from recsys.data.codec.features import FEW_VALUES, Buckets, Encoder
from recsys.data.codec.rules import AMOUNTS, ITEM_ROLES
from recsys.data.codec.vocabulary import Vocabulary
from recsys.errors import UserError

_MOSTLY_DISTINCT = 0.8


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
    texts = (values.as_texts(given) if members is None else members).drop_nulls()
    if texts.n_unique() > max(16, _MOSTLY_DISTINCT * len(texts)):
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
    if len(others) and others.str.contains(r"^-?[\d.]*\d,[\d,.]*\d$").all():
        raise UserError(
            f"column {given.name} has values like {others[0]!r}. If they are decimals, pass "
            f"--decimal-comma; if lists, --list-separator ','; if names, --categorical {given.name}"
            "; if the comma only groups digits, save the file without it"
        )
    return len(others) == 0 or (len(distinct) > FEW_VALUES and len(others) < 0.1 * len(distinct))


def unreadable(encoder: Encoder, cells: pl.Series) -> pl.Series:
    """Whether each cell holds something that its encoder must take as missing."""
    if not isinstance(encoder, Buckets) or cells.dtype.is_integer():
        return pl.repeat(False, len(cells), eager=True)
    return values.is_given(cells) & values.as_numbers(cells).is_null()


def describe(encoder: Encoder) -> str:
    unit = "buckets" if isinstance(encoder, Buckets) and not encoder.exact else "values"
    return f"{len(encoder) - 1:,} {unit}"
