"""A dataset's way from the values of a log or a request to its codes, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from recsys.data.codec.features import Encoder, encode, unreadable
from recsys.data.codec.rules import KNOWN_AT, Rules
from recsys.data.codec.times import GAP_YEARS, YEAR
from recsys.data.codec.values import ROLES
from recsys.data.codec.vocabulary import Vocabulary
from recsys.data.order import in_order
from recsys.data.store import Array, Histories
from recsys.errors import UserError, suggest

__all__ = ["Codec", "Ids", "Vocabulary"]


@dataclass(frozen=True)
class Ids(Vocabulary):
    """A vocabulary that gives its ids back in the type that the log had."""

    dtype: str = "String"  # the name of a Polars type

    def column(self, codes: Array) -> pl.Series:
        """Null for the unknown code."""
        return self.texts(codes).replace("", None).cast(getattr(pl, self.dtype))

    def decode(self, codes: Sequence[int] | Array) -> list[Any]:
        return self.column(np.asarray(codes, np.int64)).to_list()


@dataclass(frozen=True)
class Codec:
    users: Ids
    items: Ids
    rules: Rules
    encoders: Mapping[str, Encoder]  # of the event features but for labels and completion
    sizes: Mapping[str, int]  # of all event features
    start: int  # of the log

    def time(self, value: object) -> int:
        """Nanoseconds, from any form that a log may use."""
        time = self.rules.clock.read_one(value)
        self._check_unit(time, f"timestamp {value!r}")
        return time

    def _check_unit(self, time: int, what: str) -> None:
        """Where the log's unit was stated, a number's size cannot correct a coarser one."""
        if (unit := self.rules.clock.unit) and 0 < time < self.start - GAP_YEARS * YEAR:
            raise UserError(f"{what} is long before the log, which counts time in '{unit}'")

    def events(self, records: Sequence[Mapping[str, Any]]) -> Histories:
        """One user's events, in canonical order."""
        return in_order(self.encode(records))

    def encode(self, records: Sequence[Mapping[str, Any]]) -> Histories:
        """Events in the given order, read as the log's were. Fields it did not use are ignored."""
        used = {*ROLES, *self.sizes, *(label.column for label in self.rules.labels)}
        names = {"item_id", "timestamp"} | (used & set().union(*records))
        names -= {"user_id", "category", "author_id"}
        raw = pl.DataFrame([_column(name, [r.get(name) for r in records]) for name in names])
        events, faults = self.rules.clean(raw)
        if faults:
            fault = min(faults, key=lambda fault: (fault.first, fault.message))
            raise UserError(f"event {fault.first}: {fault.message}")
        if (first := events["timestamp"].arg_min()) is not None:
            self._check_unit(events["timestamp"][first], f"event {first}: its timestamp")
        return Histories(
            np.array([0, len(events)]),
            self.items.encode(events["item_id"]),
            events[KNOWN_AT].to_numpy(),
            self.rules.codes(events, self.encoders, self.sizes),
        )

    def feature(self, name: str, cells: Sequence[Any] | pl.Series) -> Array:
        """[n] int32 codes of one event feature, such as each candidate's `duration`."""
        if name not in self.encoders:
            raise UserError(f"unknown context feature {name!r}; {suggest(name, self.encoders)}")
        column = cells if isinstance(cells, pl.Series) else _column(name, list(cells))
        codes = encode(self.encoders[name], column)
        if not codes.all() and len(wrong := column.filter(unreadable(self.encoders[name], column))):
            raise UserError(f"context feature {name!r} must be a number, not {wrong[0]!r}")
        return codes


def _column(name: str, given: list[Any]) -> pl.Series:
    """A field of some records as a column: as text, unless it is all integers."""
    kinds = set(map(type, given)) - {type(None)}
    if nested := kinds & {list, dict, tuple}:
        value = next(value for value in given if type(value) in nested)
        raise UserError(f"{name} must be one value, not {str(value)[:80]}")
    try:
        if kinds == {int} and all(v is None or abs(v) < 2**63 for v in given):
            return pl.Series(name, given, pl.Int64)
        return pl.Series(name, given if kinds == {str} else list(map(_text, given)), pl.String)
    except UnicodeError:
        raise UserError(f"{name} is not valid Unicode text") from None


def _text(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value)
