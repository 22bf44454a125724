"""Which rows of a dataset are scored together: a pure function of the seed and the step."""

import numpy as np

from recsys.config.towers import MOST_WEIGHED
from recsys.data.dataset import Dataset
from recsys.data.rows import Rows, cuts, runs_of
from recsys.data.store import Array, offsets_of, ranges
from recsys.ops.noise import keyed

_CHUNK_ROWS, _CHUNK_EVENTS = 2048, 1 << 23
_CLOSE = 1024  # events between the cuts of rows that read nearly the same history


def rows_at(
    dataset: Dataset, positions: Array, groups: Array | None = None, seed: tuple[int, ...] = ()
) -> Rows:
    """Logged events as rows to score. By default a user's neighbouring rows share a history."""
    histories = dataset.histories
    user = histories.offsets.searchsorted(positions, side="right") - 1
    time = dataset.request_time[positions]
    return Rows(
        user=user,
        user_id=user,
        cut=np.array(positions, np.int64) if dataset.leave_one_out else cuts(histories, user, time),
        time=time,
        item=histories.item[positions],
        codes={name: column[positions] for name, column in histories.codes.items()},
        noise=keyed(*seed, user),
        groups=runs_of(user) if groups is None else groups,
    )


class Runs:
    """Ascending positions, cut into runs of at most `most` rows of one user.

    Rows near in time have nearly the same history, which is what makes sharing it cheap.
    """

    def __init__(self, dataset: Dataset, positions: Array, most: int) -> None:
        self._positions = positions
        bounds = positions.searchsorted(dataset.histories.offsets.astype(positions.dtype))
        counts = -(-np.diff(bounds) // most)
        self._first = np.repeat(bounds[:-1], counts) + most * ranges(np.zeros_like(counts), counts)
        self.lengths = np.diff(self._first, append=len(positions))

    def shuffled(self, *seed: int) -> Array:
        return np.random.default_rng(seed).permutation(len(self.lengths))

    def positions(self, runs: Array) -> Array:
        return self._positions[ranges(self._first[runs], self.lengths[runs])]


class Sampler:
    """An epoch is every row once, in shuffled runs; each step takes the next `batch_size` rows."""

    def __init__(
        self, dataset: Dataset, positions: Array, batch_size: int, rows_per_history: int, seed: int
    ) -> None:
        self._dataset, self._batch_size, self._seed = dataset, batch_size, seed
        self._runs = Runs(dataset, positions, rows_per_history)
        self._epoch: tuple[int, Array, Array] | None = None
        self.steps_per_epoch = -(-len(positions) // batch_size)

    def rows(self, step: int) -> Rows:
        """The global batch of a step, counted from 0."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            order = self._runs.shuffled(self._seed, epoch)
            self._epoch = epoch, order, offsets_of(self._runs.lengths[order])
        _, order, ends = self._epoch
        low, high = index * self._batch_size, min((index + 1) * self._batch_size, ends[-1])
        first, last = ends.searchsorted(low, side="right") - 1, ends.searchsorted(high)
        positions = self._runs.positions(order[first:last])[low - ends[first] : high - ends[first]]
        groups = np.clip(ends[first : last + 1], low, high) - low
        return rows_at(self._dataset, positions, groups, (self._seed, step))


def fixed_sample(dataset: Dataset, positions: Array, most: int) -> Array:
    """At most `most` of the positions, the same every time, in runs that can share a history."""
    if len(positions) <= most:
        return positions
    runs = Runs(dataset, positions, 16)
    return np.sort(runs.positions(runs.shuffled(0)[:most])[:most])


def history_lengths(dataset: Dataset, positions: Array) -> Array:
    rows = rows_at(dataset, positions)
    return rows.cut - dataset.histories.offsets[rows.user]


def shared_costs(costs: Array, user: Array, cut: Array) -> Array:
    """A long history is read once for a run of rows whose cuts lie close together.

    Up to MOST_WEIGHED events a tower may hold something for each row and event, so those count.
    """
    repeats = np.zeros(len(costs), bool)
    repeats[1:] = (np.diff(user) == 0) & (np.diff(cut // _CLOSE) == 0)
    return np.where(repeats, np.minimum(costs, MOST_WEIGHED), costs)


def chunks(positions: Array, costs: Array, copies: int = 1) -> list[Array]:
    """Positions in order, in batches bounded both in rows and in the events that they read.

    Each will be scored as `copies` rows.
    """
    spent = copies * np.cumsum(costs + _CHUNK_EVENTS // _CHUNK_ROWS)
    return np.split(positions, runs_of(spent // _CHUNK_EVENTS)[1:-1])
