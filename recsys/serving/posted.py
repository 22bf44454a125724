"""Events that came after the bundle's own: each user's changes to the stored history."""

import json
import marshal
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recsys.data.dataset import Dataset
from recsys.data.order import sort_keys, supersedes
from recsys.data.store import POSITIVE, Array, Histories
from recsys.errors import UserError

ADDED, REMOVED = 1, -1
_REMEMBERED = 16  # earlier versions of an event, whose retries may still come
_canonical = json.JSONEncoder(sort_keys=True, default=str).encode
Events = Sequence[Mapping[str, Any]]


class _Version(NamedTuple):
    """What stands under an event id."""

    user: str
    item: str
    row: list[int]  # its `sort_keys`
    contents: tuple[int, ...]  # hashes of it and of the versions before; none of the bundle's


class Posted:
    """A change is ADDED or REMOVED, then an event's row. One thread may add while others read."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, names = dataset, sorted(dataset.histories.codes)
        self._labels = [2 + names.index(label) for label in dataset.schema.labels]
        self._width = 3 + len(names)
        self._changes: dict[str, array[int]] = {}  # by user, only ever appended to
        # Each `_Version` as bytes: half the memory, and nothing for the collector to pause over.
        self._latest: dict[str, bytes] = {}

    def __len__(self) -> int:
        return len(self._latest)

    def __contains__(self, user: str) -> bool:
        return user in self._changes

    def add(self, events: Events, record: Callable[[Events], None] | None = None) -> int:
        """Take all or none; the result is how many were news. Those go to `record` first."""
        encoded = np.column_stack(sort_keys(self._dataset.codec.encode(events))).tolist()
        stored, latest, news, changes = self._stored(events), dict[str, bytes](), [], []
        for i, (event, row) in enumerate(zip(events, encoded, strict=True)):
            key, content = event["event_id"], hash(_canonical(event))
            new = _Version(event["user_id"], event["item_id"], row, (content,))
            packed = latest.get(key) or self._latest.get(key)
            old = _Version(*marshal.loads(packed)) if packed else stored.get(key)
            if old and old[:2] != new[:2]:
                raise UserError(f"event {i}: event_id {key!r} belongs to another user or item")
            if old is None or self._replaces(new, old):
                before = old.contents[-_REMEMBERED:] if old else ()
                latest[key] = marshal.dumps((*new[:3], (*before, content)))
                news.append(event)
                removal = [REMOVED, *old.row] if old else []
                changes.append((new.user, array("q", [*removal, ADDED, *row])))
        if record and news:
            record(news)
        self._latest.update(latest)
        for user, change in changes:  # each in one step, so that a reader sees one version
            self._changes.setdefault(user, array("q")).extend(change)
        return len(news)

    def changes(self, user: str, after: int) -> Array:
        """[n, 1 + keys]: all but a user's first `after` changes."""
        later = self._changes[user][after * self._width :] if user in self else ()
        return np.array(later, np.int64).reshape(-1, self._width)

    def histories(self, rows: Array) -> Histories:
        """Rows of `sort_keys` as one user's events, in the stored types."""
        stored = self._dataset.histories
        time, item, *codes = (rows[:, i].astype(c.dtype) for i, c in enumerate(sort_keys(stored)))
        by_name = dict(zip(sorted(stored.codes), codes, strict=True))
        return Histories(np.array([0, len(rows)]), item, time, by_name)

    def _replaces(self, new: _Version, old: _Version) -> bool:
        if new.contents[0] in old.contents:
            return False
        if new.row == old.row:
            return bool(old.contents)
        # An impression may arrive after its click.
        undoes = any(old.row[i] == POSITIVE != new.row[i] for i in self._labels)
        if undoes and new.row[0] == old.row[0]:
            return False
        return bool(supersedes(np.array(new.row[0]), np.array(old.row[0])))

    def _stored(self, events: Events) -> dict[str, _Version]:
        """What the bundle holds under these events' ids."""
        dataset, keys = self._dataset, [event["event_id"] for event in events]
        positions = dataset.find_events(keys)
        if not len(held := np.flatnonzero(positions >= 0)):
            return {}
        at = positions[held]
        users = dataset.codec.users.texts(dataset.users_of(at))
        items = dataset.codec.items.texts(dataset.histories.item[at])
        rows = np.column_stack([column[at] for column in sort_keys(dataset.histories)]).tolist()
        return {
            keys[i]: _Version(user, item, row, ())
            for i, user, item, row in zip(held, users, items, rows, strict=True)
        }
