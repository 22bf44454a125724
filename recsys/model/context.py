"""What a tower is given: the batch, embedded."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from recsys.data.batch import Batch
from recsys.data.inputs import AGE_BUCKETS
from recsys.data.sources import Source
from recsys.data.store import SECOND
from recsys.ops import Array
from recsys.ops.indexed import at, gather, pool
from recsys.ops.kernels import send
from recsys.ops.search import Bias, top_k, window_positions


@cache
def age_edges(device: torch.device) -> Tensor:
    """[B - 1] the age at which each bucket but the first begins."""
    return ((2 ** torch.arange(1, AGE_BUCKETS) - 1) * SECOND).to(device)


@dataclass(frozen=True)
class Context:
    batch: Batch
    items: Tensor  # [U, D] item, author and category parts joined; read it through `ops.indexed`
    candidate: Tensor  # [R, D]
    profile: Tensor  # [R, P] user, candidate and context features
    user: Tensor  # [R, user width] the user's part of `profile`
    ages: Tensor  # [B, E]
    outcomes: Tensor  # [O, E]
    outcomes_as_items: Tensor  # [O, D]
    seconds: dict[str, float] = field(default_factory=dict)  # by stage, for monitoring

    def history(self, source: Source) -> "History":
        batch, key = self.batch, source.key
        start, stop = batch.windows[key]
        slots, times, outcomes = (
            jagged.values().split(jagged.length_per_key())[jagged.keys().index(key)]
            for jagged in (batch.slots, batch.times, batch.outcomes)
        )
        sizes = batch.sizes.get(key)
        return History(self, slots, times, outcomes, sizes, start, stop, batch.host_windows[key])

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - began


@dataclass(frozen=True)
class History:
    """One source's events, shared between rows. Row r may read `start[r]:stop[r]`, oldest first.

    *Positions* index those N events, and -1 is padding.
    """

    context: Context
    slots: Tensor  # [N] int32 rows of `context.items`
    times: Tensor  # [N] int64
    outcomes: Tensor  # [N] int32 rows of `context.outcomes`
    sizes: Tensor | None  # [N] if the entries are clusters
    start: Tensor  # [R]
    stop: Tensor  # [R]
    host_windows: Array  # [2, R] those two, for planning without waiting for a GPU

    @cached_property
    def lengths(self) -> Tensor:
        return self.stop - self.start

    @cached_property
    def longest(self) -> int:
        start, stop = self.host_windows
        return int((stop - start).max())

    def starting_at(self, start: Array) -> "History":
        windows = np.stack([start, self.host_windows[1]])
        return replace(self, start=self.send(start), host_windows=windows)

    def send(self, array: Array) -> Tensor:
        """To the history's device, without waiting for it."""
        return send(array, self.start.device)

    def search(self, queries: Tensor, keys: Tensor, k: int, bias: Bias | None = None) -> Tensor:
        """[R, H, D], [U, D] -> [R, at most k] positions: see `top_k`."""
        return top_k(queries, keys, self.slots, self.start, self.stop, k, bias, self.host_windows)

    def positions(self) -> Tensor:
        """[R, longest]: every window whole. For short windows only."""
        return window_positions(self.start, self.stop, max(1, self.longest))

    def sample(self, count: int) -> Tensor:
        """[R, at most count]: evenly spaced events from a random phase, or a short window whole.

        The phase is tied to the history and not to the window, so that rows that share a history
        mostly share their sample, and few table rows get a gradient.
        """
        if self.longest <= count:
            return self.positions()
        batch, lengths = self.context.batch, self.lengths[:, None].clamp(min=1)
        turn = torch.arange(count, device=lengths.device)
        phase = (batch.noise - batch.seen)[:, None] % lengths
        places = turn * lengths.clamp(min=count) // count + phase
        places -= lengths * (places >= lengths)
        return (self.start[:, None] + places).masked_fill_(turn >= self.lengths[:, None], -1)

    def slots_at(self, positions: Tensor) -> Tensor:
        return at(self.slots, positions, -1)

    def outcomes_at(self, positions: Tensor) -> Tensor:
        return at(self.outcomes, positions, -1)

    def ages_at(self, positions: Tensor) -> Tensor:
        """[R, K] -> [R, K] rows of `context.ages`."""
        age = self.context.batch.now[:, None] - at(self.times, positions, 0)
        buckets = torch.bucketize(age, age_edges(age.device), right=True)
        return buckets.masked_fill_(positions < 0, -1)

    def embed(self, positions: Tensor) -> Tensor:
        """[...] -> [..., D]: each event's item plus its outcome; zero at padding."""
        items = gather(self.context.items, self.slots_at(positions))
        return items + gather(self.context.outcomes_as_items, self.outcomes_at(positions))

    def pool(self, weights: Tensor, positions: Tensor) -> Tensor:
        """[R, H, K], [R, K] -> [R, H, D]: `weights @ embed(positions)`, without the embedding."""
        items = pool(weights, self.context.items, self.slots_at(positions))
        return items + pool(weights, self.context.outcomes_as_items, self.outcomes_at(positions))
