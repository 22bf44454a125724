"""What ignores the candidate is computed once: for equal windows, or for those that begin alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from recsys.data.rows import runs_of
from recsys.data.sources import Recent
from recsys.data.store import Array, offsets_of, ranges
from recsys.model.context import Context, History
from recsys.ops.indexed import gather
from recsys.ops.windows import Windows

_EVENTS_A_PART = 1 << 15  # their vectors then stay in the last cache


def one_of_each(keys: Tensor) -> tuple[Tensor, Tensor]:
    """[n] keys -> the first place [G] of each distinct key, and each key's group [n]."""
    distinct, group = keys.unique(return_inverse=True)
    places = torch.arange(len(keys), device=keys.device)
    return distinct.scatter_reduce(0, group, places, "amin", include_self=False), group


def distinct_windows(history: History) -> tuple[Array, Tensor]:
    """A row [W] for each distinct window, on the host, and each row's window [R]."""
    start, stop = history.host_windows
    keys = start * (len(history.slots) + 1) + stop
    _, rows, window = np.unique(keys, return_index=True, return_inverse=True)
    return rows, history.send(window)


def embed_once(history: History) -> Iterator[tuple[slice, Tensor, Tensor, Windows]]:
    """Some rows at a time: they, their events' positions [M] and vectors [M, D], and their windows.

    An event is embedded once however many of those rows read it.
    """
    start, stop = history.host_windows
    for first, last in pairwise(runs_of(np.maximum.accumulate(start) // _EVENTS_A_PART)):
        rows = slice(first, last)
        low, high = int(start[rows].min()), int(stop[rows].max())
        positions = torch.arange(low, high, device=history.slots.device)
        yield (
            rows,
            positions,
            history.embed(positions),
            Windows(start[rows] - low, stop[rows] - low),
        )


@dataclass(frozen=True)
class Prefixes:
    """Windows as prefixes of a few runs of events, so that one causal pass serves many rows.

    A full window slides with every event, and no two would begin alike. So its start moves up to
    the next multiple of `block` events in the user's history, which depends on that request alone.
    A block is cut down to a third of the window's length.

    The G runs lie end to end, M events in all.
    """

    history: History  # with the starts moved
    run: Tensor  # [R] the run that each window is a prefix of
    longest: Tensor  # [G] a row whose window is the whole run
    runs: Windows  # [G] among the M events
    windows: Windows  # [R] likewise
    origins: Array  # [G] the position in the history at which each run starts

    @classmethod
    def of(cls, context: Context, source: Recent, block: int) -> "Prefixes":
        history = context.history(source)
        start, stop = history.host_windows
        skipped = (stop - start - context.batch.host_seen) % max(1, min(block, source.length // 3))
        start = start + skipped
        lengths, order = stop - start, np.argsort(start - stop, kind="stable")
        origins, first = np.unique(start[order], return_index=True)
        run, longest = origins.searchsorted(start), order[first]
        ends = offsets_of(lengths[longest])
        return cls(
            history=history.starting_at(start),
            run=history.send(run),
            longest=history.send(longest),
            runs=Windows(ends[:-1], ends[1:]),
            windows=Windows(ends[run], ends[run] + lengths),
            origins=origins,
        )

    @cached_property
    def positions(self) -> Tensor:
        """[M] in the history."""
        return self.history.send(ranges(self.origins, self.runs.lengths))

    @cached_property
    def steps(self) -> Tensor:
        """[R, T] each window's events among the M, then padding."""
        return self.windows.index(self.run.device)

    def events(self) -> Tensor:
        """[M, D]"""
        return self.history.embed(self.positions)

    def last(self, states: Tensor) -> Tensor:
        """[M, H] -> [R, H]: the state after each row's last event; zero if it has none."""
        last = np.where(self.windows.lengths, self.windows.stop - 1, -1)
        return gather(states, self.history.send(last))
