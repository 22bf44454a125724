"""What ignores the candidate is computed once: for equal windows, or for those that begin alike."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from recsys.data.sources import Recent
from recsys.model.context import Context, History
from recsys.ops.indexed import gather
from recsys.ops.search import window_positions


def one_of_each(keys: Tensor) -> tuple[Tensor, Tensor]:
    """[n] keys -> the first place [G] of each distinct key, and each key's group [n]."""
    distinct, group = keys.unique(return_inverse=True)
    places = torch.arange(len(keys), device=keys.device)
    return distinct.scatter_reduce(0, group, places, "amin", include_self=False), group


def distinct_windows(history: History) -> tuple[Tensor, Tensor]:
    """A row [W] for each distinct window, and each row's window [R]."""
    start, stop = history.host_windows
    keys = start * (len(history.slots) + 1) + stop
    _, rows, window = np.unique(keys, return_index=True, return_inverse=True)
    return history.send(rows), history.send(window)


@dataclass(frozen=True)
class Prefixes:
    """Windows as prefixes of a few runs of events, so that one causal pass serves many rows.

    A full window slides with every event, and no two would begin alike. So its start moves up to
    the next multiple of `block` events in the user's history, which depends on that request alone.
    A block is cut down to a third of the window's length.
    """

    history: History  # with the starts moved
    run: Tensor  # [R] the run that each window is a prefix of
    longest: Tensor  # [G] a row whose window is the whole run
    positions: Tensor  # [G, T]
    steps: Tensor  # [R, T] each window's places in the flattened [G * T], then padding

    @classmethod
    def of(cls, context: Context, source: Recent, block: int) -> "Prefixes":
        history = context.history(source)
        start, stop = history.host_windows
        skipped = (stop - start - context.batch.host_seen) % max(1, min(block, source.length // 3))
        start = start + skipped
        history, order = history.starting_at(start), np.argsort(start - stop, kind="stable")
        starts, first = np.unique(start[order], return_index=True)
        run, longest = history.send(starts.searchsorted(start)), history.send(order[first])
        width = max(1, history.longest)
        positions = window_positions(history.start[longest], history.stop[longest], width)
        steps = window_positions(run * width, run * width + history.lengths, width)
        return cls(history, run, longest, positions, steps)

    def events(self) -> Tensor:
        """[G, T, D]"""
        return self.history.embed(self.positions)

    def last(self, states: Tensor) -> Tensor:
        """[G, T, H] -> [R, H]: the state after each row's last event; zero if it has none."""
        return gather(states.flatten(0, 1), self.steps.amax(1))


def recur(net: nn.RNNBase, events: Tensor) -> Tensor:
    """[G, T, D] -> [G, T, H], in full precision: rounding would add up from step to step."""
    with torch.autocast(events.device.type, enabled=False):
        return net(events.to(next(net.parameters()).dtype))[0]
