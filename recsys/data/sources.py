"""Sources: which of a user's events a tower wants in the batch. They run on the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from recsys.data.rows import Rows
from recsys.data.store import Array, Catalog, Histories, offsets_of

Learned = Mapping[str, Array]
Vectors = Callable[[Array], Array]  # [n] item ids -> [n, D] float32, as the model has them now


@dataclass(frozen=True)
class Spans:
    """A span of events for each group of rows, joined, and each row's window into them.

    Times ascend within a window, and along windows that overlap.
    """

    item: Array  # [N]
    time: Array  # [N] int64
    codes: Mapping[str, Array]  # event column -> [N]
    lengths: Array  # [G]
    start: Array  # [R] int64
    stop: Array  # [R] int64
    size: Array | None = None  # [N] how many events each entry stands for, if not one
    measures: Array | None = None  # [R, ...] float32, if it also sums up each row's history

    @classmethod
    def at(
        cls,
        histories: Histories,
        positions: Array | list[slice],
        lengths: Array,
        start: Array,
        stop: Array,
    ) -> "Spans":
        def take(column: Array) -> Array:
            if isinstance(positions, list):
                return np.concatenate([column[piece] for piece in positions])
            return column.take(positions)

        codes = {name: take(column) for name, column in histories.codes.items()}
        item, time = take(histories.item), take(histories.time)
        return cls(item, time, codes, lengths, start, stop)


Reader = Callable[[Rows], Spans]  # one that holds an index also has `nbytes`


@dataclass(frozen=True)
class Source(ABC):
    """A hashable description. Towers that ask for equal sources share one sequence."""

    draws_items: ClassVar[bool] = False  # if so, training rows bring `shared` items to draw from

    @property
    @abstractmethod
    def key(self) -> str:
        """Its key in the batch's KeyedJaggedTensors."""

    @abstractmethod
    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        """Build whatever index it needs. No row may be given an event at or after its cut."""

    def reopen(
        self,
        earlier: Reader,
        histories: Histories,
        catalog: Catalog,
        learned: Learned,
        unchanged: int,
    ) -> Reader:
        """`open` for one user's history, whose first `unchanged` events `earlier` also read."""
        return self.open(histories, catalog, learned)

    @abstractmethod
    def cost(self, lengths: Array) -> Array:
        """About how many entries it gives rows with histories of these lengths."""

    def learn(
        self, histories: Histories, catalog: Catalog, vectors: Vectors, part: int, parts: int
    ) -> Learned:
        """One part of what `open` needs to know from the embeddings; most sources need nothing.

        The parts' arrays are concatenated in order. `vectors` may be a collective call: every
        part must call it equally often.
        """
        return {}

    def by_user(self, learned: Learned) -> Callable[[int], Learned]:
        """Index what was learned, to give what concerns one user without copying it."""
        return lambda user: learned

    def extend(
        self, learned: Learned, histories: Histories, unchanged: int, vectors: Vectors
    ) -> Learned:
        """What `learn` would give for one user's `histories`, from `by_user` or an earlier call.

        The first `unchanged` events are those that `learned` was learned from.
        """
        return learned


def learned_by_user(
    sources: Iterable[Source], learned: Mapping[str, Learned]
) -> Callable[[int], dict[str, Learned]]:
    """For `Batcher.extend`: each user's share of what all sources learned. User 0 has no past."""
    indexes = {s.key: s.by_user(learned[s.key]) for s in sources if s.key in learned}
    return lambda user: {key: index(user) for key, index in indexes.items()}


@dataclass(frozen=True)
class Recent(Source):
    """The last `length` events. Rows of a group share the union of their windows."""

    name: str
    length: int

    @property
    def key(self) -> str:
        return f"{self.name}_{self.length}"

    def cost(self, lengths: Array) -> Array:
        return np.minimum(lengths, self.length)

    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        def read(rows: Rows) -> Spans:
            oldest = np.maximum(histories.offsets[rows.user], rows.cut - self.length)
            # Rows far apart (sparse labels, late outcomes) must not drag in all that lies between.
            apart = np.ones(len(rows), bool)
            apart[1:] = (oldest[1:] > rows.cut[:-1]) | (rows.cut[1:] < oldest[:-1])
            apart[rows.groups[:-1]] = True
            firsts, piece = np.flatnonzero(apart), np.cumsum(apart) - 1
            low = np.minimum.reduceat(oldest, firsts)
            lengths = np.maximum.reduceat(rows.cut, firsts) - low
            shift = (offsets_of(lengths)[:-1] - low)[piece]
            by_group = np.add.reduceat(lengths, piece[rows.groups[:-1]])
            pieces = list(map(slice, low.tolist(), (low + lengths).tolist()))
            return Spans.at(histories, pieces, by_group, oldest + shift, rows.cut + shift)

        return read
