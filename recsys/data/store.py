"""An encoded log as plain arrays, whether memory-mapped from a dataset or made for one request.

Every id and code is a small integer, and 0 always means unknown or missing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from recsys.config.towers import COMPLETION_LEVELS as COMPLETION_LEVELS
from recsys.ops import Array as Array

SECOND = 1_000_000_000  # times are int64 nanoseconds since the epoch
NEGATIVE, POSITIVE = 1, 2  # the codes of a label column
COMPLETION = "completion"  # play_time / duration, as 1 + min(floor(it * levels), levels - 1)
_BLOCK = 1 << 22  # events read at a time


def offsets_of(lengths: Array) -> Array:
    """[n] lengths to [n + 1] offsets."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


@dataclass(frozen=True)
class Bags:
    """A feature of each item or user: none, one or several distinct codes, none of them 0."""

    offsets: Array  # [n + 1] int64
    values: Array  # [offsets[-1]] int32

    @classmethod
    def of(cls, codes: Array) -> "Bags":
        """A bag of one for each code, and an empty bag for each 0."""
        known = codes != 0
        return cls(offsets_of(known), codes[known].astype(np.int32))

    @cached_property
    def _codes(self) -> Array | None:
        """[n] what `of` would make these from, if it can: `take` then reads memory once an id."""
        lengths = np.diff(self.offsets)
        if lengths.max(initial=0) > 1:
            return None
        codes = np.zeros(len(lengths), np.int32)
        codes[lengths == 1] = self.values
        return codes

    def take(self, ids: Array) -> "Bags":
        if self._codes is not None:
            return Bags.of(self._codes.take(ids))
        starts = self.offsets[ids]
        lengths = self.offsets[ids + 1] - starts
        return Bags(offsets_of(lengths), self.values[ranges(starts, lengths)])


@dataclass(frozen=True)
class Histories:
    """Every user's events, once, ordered by user and then by `time`.

    A *position* is an index into these columns. Events of one user and time stand in a canonical
    order that does not depend on the files' order (under leave-one-out: in the files' order).
    """

    offsets: Array  # [users + 1] int64: user u owns positions offsets[u]:offsets[u + 1]
    item: Array  # [events] int32
    time: Array  # [events] int64: when it joined the history; its `outcome_time` if that is later
    codes: Mapping[str, Array] = field(default_factory=dict)  # column -> [events] integers


def items_at(histories: Histories, positions: Array, items: int) -> Array:
    """The distinct known items of those events, ascending."""
    present = np.zeros(items, bool)
    for first in range(0, len(positions), _BLOCK):
        present[histories.item[positions[first : first + _BLOCK]]] = True
    return 1 + np.flatnonzero(present[1:]).astype(np.int32)


@dataclass(frozen=True)
class Catalog:
    """What is known of items and users apart from their events. Row 0 has only empty bags.

    Where ids are hashed or rare ones dropped, the features `item_id` and `user_id` give their rows.
    """

    items: Mapping[str, Bags]  # `author_id` and `category` if there are any, and profile features
    users: Mapping[str, Bags]
    vectors: Array | None = None  # [items, width] float32, pretrained; zero where there is none
    training_items: Callable[[], Array] | None = None  # ascending; only they may shape a fit


@dataclass(frozen=True)
class Schema:
    """The sizes and roles that a model is built from. Each size counts the unknown code 0."""

    users: int
    items: int
    item_features: dict[str, int]  # the keys of `Catalog.items`
    user_features: dict[str, int]  # the keys of `Catalog.users`
    event_features: dict[str, int]  # the keys of `Histories.codes`
    labels: tuple[str, ...]  # the event features to predict, the main one first; maybe none
    outcomes: tuple[str, ...]  # event features that by their role are known only afterwards
    context: tuple[str, ...]  # event features that by their role are known at the request
