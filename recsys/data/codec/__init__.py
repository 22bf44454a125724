"""A dataset's way from the values of a log or a request to its codes, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from recsys.data.codec import values as cells
from recsys.data.codec.features import Buckets, Encoder, encode
from recsys.data.codec.rules import KNOWN_AT, ROLES, Rules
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

    def time(self, value: object) -> int:
        """Nanoseconds, from any form that a log may use."""
        return self.rules.clock.read_one(value)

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
        return Histories(
            np.array([0, len(events)]),
            self.items.encode(events["item_id"]),
            events[KNOWN_AT].to_numpy(),
            self.rules.codes(events, self.encoders, self.sizes),
        )

    def context(self, values: Mapping[str, Any]) -> dict[str, int]:
        """The code of each event feature that a request gives."""
        codes = {}
        for name, value in values.items():
            if name not in self.encoders:
                raise UserError(f"unknown context feature {name!r}; {suggest(name, self.encoders)}")
            encoder, cell = self.encoders[name], _column(name, [value])
            if isinstance(encoder, Buckets) and cells.is_given(cell)[0]:
                if cells.as_numbers(cell)[0] is None:
                    raise UserError(f"context feature {name!r} must be a number, not {value!r}")
            codes[name] = int(encode(encoder, cell)[0])
        return codes


def _column(name: str, given: list[Any]) -> pl.Series:
    """A field of some records as a column: as text, unless it is all integers."""
    kinds = set(map(type, given)) - {type(None)}
    if nested := kinds & {list, dict, tuple}:
        index = next(i for i, value in enumerate(given) if type(value) in nested)
        raise UserError(f"event {index}: {name} must be one value, not a list or an object")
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
