"""What is to be scored, before any history is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from recsys.data.store import Array, Histories, offsets_of
from recsys.ops.kernels import kernel


@dataclass(frozen=True)
class Rows:
    """Each row is a user, a moment in that user's history and a candidate."""

    user: Array  # [R] whose history it reads, in the `Histories` at hand
    user_id: Array  # [R] whose embedding and profile it gets
    cut: Array  # [R] the position just past the last event that it may see
    time: Array  # [R] int64
    item: Array  # [R]
    codes: Mapping[str, Array]  # event column -> [R]: its context, and its labels if known
    noise: Array  # [R] int64, the seed of what is sampled from its history
    groups: Array  # [G + 1] offsets of the runs of rows, each of one user, that share a history
    shared: Array = field(default_factory=lambda: np.zeros(0, np.int32))  # [M] items for all rows
    stage: str = "main"  # of training

    def __len__(self) -> int:
        return len(self.cut)

    def part(self, first: int, last: int) -> "Rows":
        """The rows of groups `first:last`."""
        rows = slice(self.groups[first], self.groups[last])
        return Rows(
            user=self.user[rows],
            user_id=self.user_id[rows],
            cut=self.cut[rows],
            time=self.time[rows],
            item=self.item[rows],
            codes={name: codes[rows] for name, codes in self.codes.items()},
            noise=self.noise[rows],
            groups=self.groups[first : last + 1] - rows.start,
            shared=self.shared,
            stage=self.stage,
        )


def runs_of(values: Array) -> Array:
    """The offsets of the runs of equal neighbours."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.concatenate([[0], changes, [len(values)]]) if len(values) else offsets_of(values)


def cuts(histories: Histories, users: Array, times: Array) -> Array:
    """For each user, the position just past the last event strictly before the time."""
    return search_ranges(
        histories.time, histories.offsets[users], histories.offsets[users + 1], times
    )


@kernel
def search_ranges(values: Array, lows: Array, highs: Array, wanted: Array) -> Array:
    """The first position in each sorted range `low:high` whose value is not below `wanted`."""
    out = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        low, high = lows[i], highs[i]
        while low < high:
            middle = (low + high) // 2
            if values[middle] < wanted[i]:
                low = middle + 1
            else:
                high = middle
        out[i] = low
    return out
