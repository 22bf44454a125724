"""One user's history, with its indexes and clusters, and the cache that keeps them."""

from collections import OrderedDict
from collections.abc import Mapping

import numpy as np

from recsys.data.batch import Batcher
from recsys.data.order import in_order, merge, sort_keys
from recsys.data.sources import Learned
from recsys.data.store import Array, Histories, ranges
from recsys.serving.bundle import Bundle
from recsys.serving.posted import ADDED, Posted

_OVERHEAD = 8192  # bytes of Python objects for a user


class User:
    def __init__(
        self,
        bundle: Bundle,
        code: int,
        events: Histories,
        learned: Mapping[str, Learned],
        unchanged: int,
    ) -> None:
        """`learned` is from a history that began with the same `unchanged` events."""
        self._bundle, self.code, self.events = bundle, code, events
        self._room: Histories | None = None  # what `events` is the start of, once it has changed
        self.changes = 0  # of those posted, how many it has taken
        self.batcher = self._read(learned, unchanged)

    @property
    def nbytes(self) -> int:
        arrays = [a for learned in self.batcher.learned.values() for a in learned.values()]
        arrays += sort_keys(self._room) if self._room else []
        own = sum(array.nbytes for array in arrays if not self._bundle.maps(array))
        return _OVERHEAD + own + self.batcher.nbytes

    def change(self, added: Histories, removed: Histories) -> None:
        """Only the events from the oldest change on are moved, so an append costs what it adds."""
        since = np.concatenate([added.time, removed.time]).min()
        first, end = int(self.events.time.searchsorted(since)), len(self.events.time)
        tail = _without(merge(part_of(self.events, first, end), in_order(added)), removed)
        end = first + len(tail.time)
        if self._room is None or end > len(self._room.time):
            self._room = _grown(self.events, first, end + end // 8 + 16)
        for column, values in zip(sort_keys(self._room), sort_keys(tail), strict=True):
            column[first:end] = values
        self.events = part_of(self._room, 0, end)
        self.batcher = self._read(self.batcher.learned, first, self.batcher)

    def _read(
        self, learned: Mapping[str, Learned], unchanged: int, earlier: Batcher | None = None
    ) -> Batcher:
        bundle = self._bundle
        batcher = Batcher(bundle.model.inputs, self.events, bundle.dataset.catalog, learned)
        look_up = bundle.tables.look_up
        batcher.extend(unchanged, lambda ids: look_up(batcher.item_bags(ids)).numpy(), earlier)
        return batcher


class Users:
    """The most recently asked for, within `budget` bytes. They belong to one bundle."""

    def __init__(self, bundle: Bundle, posted: Posted, budget: int) -> None:
        self._bundle, self._posted, self.budget = bundle, posted, budget
        self._cached: OrderedDict[str, tuple[User, int]] = OrderedDict()
        self.nbytes = 0

    def __contains__(self, user_id: str) -> bool:
        return user_id in self._cached

    def supplied(self, user_id: str | None, events: Histories) -> User:
        return User(self._bundle, self._code(user_id or ""), events, self._bundle.learned_of(0), 0)

    def take(self, user_id: str) -> User:
        """Out of the cache and up to date. Whatever fails before `keep` leaves nothing stale."""
        user, size = self._cached.pop(user_id) if user_id in self else (self._stored(user_id), 0)
        self.nbytes -= size
        if len(changes := self._posted.changes(user_id, user.changes)):
            added, rows = changes[:, 0] == ADDED, changes[:, 1:]
            user.change(self._posted.histories(rows[added]), self._posted.histories(rows[~added]))
            user.changes += len(changes)
        return user

    def keep(self, user_id: str, user: User) -> None:
        if (size := user.nbytes) > self.budget or not len(user.events.time):
            return
        self._cached[user_id] = user, size
        self.nbytes += size
        while self.nbytes > self.budget:
            self.nbytes -= self._cached.popitem(last=False)[1][1]

    def _code(self, user_id: str) -> int:
        return int(self._bundle.dataset.codec.users.encode([user_id])[0])

    def _stored(self, user_id: str) -> User:
        code, stored = self._code(user_id), self._bundle.dataset.histories
        events = part_of(stored, *stored.offsets[code : code + 2])
        return User(self._bundle, code, events, self._bundle.learned_of(code), len(events.time))


def part_of(events: Histories, first: int, end: int) -> Histories:
    codes = {name: column[first:end] for name, column in events.codes.items()}
    item, time = events.item[first:end], events.time[first:end]
    return Histories(np.array([0, end - first]), item, time, codes)


def _grown(events: Histories, kept: int, size: int) -> Histories:
    def grow(column: Array) -> Array:
        grown = np.empty(size, column.dtype)
        grown[:kept] = column[:kept]
        return grown

    codes = {name: grow(column) for name, column in events.codes.items()}
    return Histories(events.offsets, grow(events.item), grow(events.time), codes)


def _without(events: Histories, removed: Histories) -> Histories:
    """Less one equal event for each removed one."""
    if not len(removed.time):
        return events
    low, high = (events.time.searchsorted(np.unique(removed.time), s) for s in ("left", "right"))
    ties = ranges(low, high - low)  # not searched further: leave-one-out keeps them in file order
    pairs = zip(sort_keys(events), sort_keys(removed), strict=True)
    rows = np.column_stack([np.concatenate([ours[ties], theirs]) for ours, theirs in pairs])
    held, gone = np.split(np.unique(rows, axis=0, return_inverse=True)[1].ravel(), [len(ties)])
    order, (kinds, counts) = held.argsort(kind="stable"), np.unique(gone, return_counts=True)
    kept = np.ones(len(events.time), bool)
    kept[ties[order[ranges(held[order].searchsorted(kinds), counts)]]] = False
    codes = {name: column[kept] for name, column in events.codes.items()}
    return Histories(np.array([0, kept.sum()]), events.item[kept], events.time[kept], codes)
