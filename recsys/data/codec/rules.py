"""What the columns of an event mean: the same rules for a log, an append and a request."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from pydantic import BaseModel

from recsys.data.codec import values
from recsys.data.codec.features import Encoder, encode
from recsys.data.codec.times import Clock
from recsys.data.store import COMPLETION, COMPLETION_LEVELS, NEGATIVE, Array
from recsys.errors import UserError

REQUIRED = ("user_id", "item_id", "timestamp")
ITEM_ROLES = ("category", "author_id")
AMOUNTS = ("play_time", "duration")
KNOWN_AT = "@known_at"  # the column of `Histories.time`; no header can be given this name

_NUMBER = "write a number with no unit or thousands marks; if 1,5 is a half, pass --decimal-comma"
_COMPARISONS = {
    ">=": (operator.ge, "at_least"),
    "<=": (operator.le, "at_most"),
    ">": (operator.gt, "over"),
    "<": (operator.lt, "under"),
}


class Label(BaseModel, frozen=True):
    """A 0/1 column, or a test of another: `rating>=4`, `action=buy,cart`, `liked:stars>3`."""

    name: str
    column: str
    test: str = ""
    operand: str = ""

    @classmethod
    def parse(cls, rule: str) -> "Label":
        pattern = r"(?:([^:<>=!]+):)?([^:<>=!]+)(?:(>=|<=|!=|==?|>|<)\s*([^<>=\s].*))?"
        if not (match := re.fullmatch(pattern, rule.strip())):
            raise UserError(f"--label {rule!r}: write a 0/1 column, 'rating>=4' or 'action=buy'")
        name, column, test, operand = match.groups("")
        if test in _COMPARISONS and values.as_numbers(pl.Series([operand]))[0] is None:
            raise UserError(f"--label {rule!r}: {operand!r} is not a number")
        word = _COMPARISONS[test][1] if test in _COMPARISONS else "not" if test == "!=" else ""
        return cls(
            name=values.column_name(name or f"{column} {word} {operand}"),
            column=values.column_name(column),
            test=test.replace("==", "="),
            operand=operand,
        )

    def __str__(self) -> str:
        return f"{self.column}{self.test}{self.operand}"

    def read(self, cells: pl.Series) -> pl.Series:
        if not self.test:
            return values.as_flags(cells)
        if self.test in _COMPARISONS:
            compare = _COMPARISONS[self.test][0]
            return pl.Series(compare(values.as_numbers(cells), float(self.operand)))
        wanted = pl.Series(self.operand.split(",")).str.strip_chars(" '\"")
        found = _comparable(cells).is_in(_comparable(wanted).to_list())
        return found if self.test == "=" else ~found


def _comparable(cells: pl.Series) -> pl.Series:
    return values.as_texts(cells).str.to_lowercase().replace({"true": "1", "false": "0"})


@dataclass(frozen=True)
class Fault:
    """Rows that cannot be used because of one column."""

    kind: str  # "missing" or "unreadable"
    rows: pl.Series  # Boolean
    first: int
    message: str  # about the first


class Rules(BaseModel, frozen=True):
    clock: Clock = Clock()
    labels: tuple[Label, ...] = ()  # the first is named `label`

    def clean(self, raw: pl.DataFrame) -> tuple[pl.DataFrame, list[Fault]]:
        """Each role's column in its one type; other columns stay as they are."""
        read: dict[str, pl.Series] = {}
        faults: list[Fault] = []

        def take(name: str, cells: pl.Series, result: pl.Series, hint: str) -> None:
            read[name] = result
            if not result.has_nulls():
                return
            given = values.is_given(cells)
            if (rows := result.is_null() & given).any():
                cell = cells[first := rows.arg_true()[0]]
                message = f"{cells.name} {cell!r} cannot be read: "
                message += hint or self.clock.hint(str(cell).strip())
                faults.append(Fault("unreadable", rows, first, message))
            if name in REQUIRED and (rows := result.is_null() & ~given).any():
                faults.append(Fault("missing", rows, rows.arg_true()[0], f"{name} is missing"))

        for name, cells in raw.to_dict().items():
            if name in ("user_id", "item_id", "event_id"):
                take(name, cells, values.as_ids(cells), "an id is a text or an exact integer")
            elif name in ("timestamp", "outcome_time"):
                take(name, cells, self.clock.read(cells), "")
            elif name in AMOUNTS:
                take(name, cells, values.as_numbers(cells), _NUMBER)
        for label in self.labels:
            if label.column in raw:
                hint = _NUMBER
                if not label.test:
                    hint = f"a label is 0 or 1; or give a rule, like --label '{label.column}>=4'"
                take(label.name, raw[label.column], label.read(raw[label.column]), hint)
            if label.name in raw and label.name != label.column:  # stated, rather than derived
                stated = values.as_flags(raw[label.name])
                if label.name in read:
                    stated = read[label.name].fill_null(stated)
                take(label.name, raw[label.name], stated, "a label is 0 or 1")
        read[KNOWN_AT] = read["timestamp"]
        if "outcome_time" in read:
            times = pl.DataFrame([read["timestamp"], read["outcome_time"]])
            read[KNOWN_AT] = times.max_horizontal()
        return raw.with_columns(**read), faults

    def codes(
        self, events: pl.DataFrame, encoders: Mapping[str, Encoder], sizes: Mapping[str, int]
    ) -> dict[str, Array]:
        """The event features named in `sizes`, of cleaned events. An absent column is all 0."""
        labels = {label.name for label in self.labels}
        codes = {}
        for name, size in sizes.items():
            if name in labels and name in events:
                column = (events[name].cast(pl.Int8) + NEGATIVE).fill_null(0).to_numpy()
            elif name in encoders and name in events:
                column = encode(encoders[name], events[name])
            elif name == COMPLETION and all(amount in events for amount in AMOUNTS):
                column = _completion(events["play_time"].to_numpy(), events["duration"].to_numpy())
            else:
                column = np.zeros(len(events), np.int8)
            codes[name] = column.astype(np.int8 if size <= 128 else np.int32)
        return codes


def _completion(play_time: Array, duration: Array) -> Array:
    known = (duration > 0) & (play_time >= 0)
    # Rounded first, so that a ratio on a level's edge is the same in seconds and milliseconds.
    level = np.floor(np.round(play_time[known] * COMPLETION_LEVELS / duration[known], 9))
    codes = np.zeros(len(known), np.int8)
    codes[known] = 1 + np.minimum(level, COMPLETION_LEVELS - 1)
    return codes
