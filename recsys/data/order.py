"""The canonical order of one user's events: by time, then item, then each code by column name.

It uses only what a `Histories` holds, so a server orders posted events as `prepare` would.
"""

from collections.abc import Sequence

import numpy as np

from recsys.data.store import Array, Histories


def sort_keys(events: Histories) -> list[Array]:
    """The most significant first."""
    return [events.time, events.item, *(events.codes[name] for name in sorted(events.codes))]


def in_order(events: Histories) -> Histories:
    """One user's events, sorted."""
    order = np.lexsort(sort_keys(events)[::-1])
    codes = {name: column[order] for name, column in events.codes.items()}
    return Histories(events.offsets, events.item[order], events.time[order], codes)


def insertion_points(held: Sequence[Array], new: Sequence[Array], low: Array, high: Array) -> Array:
    """For each new event, the first position in its `low:high` that sorts after it."""
    low, high = low.copy(), high.copy()
    while len(open_ := np.flatnonzero(low < high)):
        middle = (low[open_] + high[open_]) // 2
        before = np.zeros(len(open_), bool)
        for ours, theirs in zip(reversed(new), reversed(held), strict=True):
            a, b = ours[open_], theirs[middle]
            before = np.where(a == b, before, a < b)
        high[open_[before]] = middle[before]
        low[open_[~before]] = middle[~before] + 1
    return low


def merge(held: Histories, new: Histories) -> Histories:
    """Two sorted histories of one user as one. `held` is copied, but not sorted again."""
    low, high = (np.searchsorted(held.time, new.time, side=side) for side in ("left", "right"))
    at = insertion_points(sort_keys(held), sort_keys(new), low, high)
    return Histories(
        np.array([0, len(held.item) + len(new.item)]),
        np.insert(held.item, at, new.item),
        np.insert(held.time, at, new.time),
        {name: np.insert(column, at, new.codes[name]) for name, column in held.codes.items()},
    )


def supersedes(new_time: Array, held_time: Array) -> Array:
    """Whether an event replaces the one held under its `event_id`, given their `Histories.time`.

    The one that became known last stands, whole; at equal times, the one that arrived last.
    """
    return new_time >= held_time
