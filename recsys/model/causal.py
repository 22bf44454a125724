"""Causal towers: the state after an event depends on that event and earlier ones alone.

So rows whose windows begin at the same event share one pass, and each reads the state after its
own last event. Shapes: S sequences, N events of them all, of which Q are read.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.config.towers import CausalConfig
from recsys.data.rows import runs_of
from recsys.data.store import offsets_of, ranges
from recsys.model.context import Context, History
from recsys.model.sharing import Prefixes
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops import Array
from recsys.ops.indexed import at, gather
from recsys.ops.windows import Windows

_EVENTS_A_PASS = 1 << 14  # bounds the memory of scoring
_ROUND = 64
_NO_GAP = torch.iinfo(torch.int64).max


class Sequences:
    """Runs of a history's events, end to end. Each is a row's whole window."""

    def __init__(self, history: History, rows: Array, read: Array) -> None:
        start, stop = history.host_windows[:, rows]
        spare = 0, _spare(int((stop - start).sum()))  # runs of one event, which nobody reads
        lengths = np.pad(stop - start, spare, constant_values=1)
        start, rows = (np.pad(each, spare, "edge") for each in (start, rows))
        read, ends = np.pad(read, (0, _spare(len(read))), "edge"), offsets_of(lengths)
        self.history, self.runs = history, Windows(ends[:-1], ends[1:])
        self.longest = self.runs.width
        self.every = torch.arange(int(ends[-1]), device=history.start.device)
        self.read = history.send(read)  # [Q] the events whose states some row reads
        self.place = history.send(ranges(np.zeros_like(start), lengths))  # [N] in its sequence
        self.positions = history.send(ranges(start, lengths))  # [N] in the history
        self.rows = history.send(rows.repeat(lengths))  # [N] that row

    def earlier(self, events: Tensor, steps: range) -> Tensor:
        """[n] -> [n, len(steps)]: the events so many steps back; -1 before the first."""
        back = torch.arange(steps.start, steps.stop, steps.step, device=events.device)
        return (events[:, None] - back).masked_fill_(self.place[events, None] < back, -1)

    def intervals(self, events: Tensor, earlier: Tensor, most: int) -> Tensor:
        """[n], [n, K] -> [n, K]: TiSASRec's, in the later event's unit and at most `most`."""
        times, units = self._clock
        spans = (times[events, None] - at(times, earlier, 0)).abs_()
        spans.div_(units[events, None], rounding_mode="trunc")
        return spans.clamp_(max=most).masked_fill_(earlier < 0, -1)

    @cached_property
    def _clock(self) -> tuple[Tensor, Tensor]:
        """[N] each: an event's time, and the smallest non-zero gap up to it, as its unit.

        The smallest of the whole sequence would tell of the future.
        """
        times = self.history.times[self.positions]
        gaps = times.diff(prepend=times[:1]).abs_()
        units = gaps.masked_fill_((gaps == 0) | (self.place == 0), _NO_GAP)
        for power in range((self.longest - 1).bit_length()):  # each turn looks twice as far back
            back = 1 << power
            units = torch.where(self.place < back, units, units.minimum(units.roll(back)))
        return times, units


def _spare(count: int) -> int:
    """Sizes are rounded up, since oneDNN compiles a product anew for each size that it meets."""
    return -count % _ROUND if count > 8 * _ROUND else 0


class CausalTower(Tower):
    """A subclass gives `encode`."""

    Config: ClassVar[Any] = CausalConfig
    sees_candidate = False

    def __init__(self, config: CausalConfig, shapes: Shapes) -> None:
        super().__init__()
        self._window = source = shapes.recent(config.length)
        self.sources, self.length, self.width = (source,), source.length, shapes.item
        self.pretrain_epochs = config.pretrain_epochs

    def encode(self, events: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor | None]:
        """[N, D] -> the states [Q, D] of the events that are read, and maybe their attention.

        That is [Q, H, longest], by steps back.
        """
        raise NotImplementedError

    def forward(self, context: Context) -> Interest:
        # A window that slid by one event would need a pass a row, so in training it jumps.
        prefixes = Prefixes.of(context, self._window, self.length if self.training else 1)
        history, shown = prefixes.history, []
        states = gather(context.items, torch.full_like(history.start, -1))  # zero, and in the graph
        for sequences, rows, last in _passes(prefixes):
            events = history.embed(sequences.positions) * self.width**0.5
            encoded, attended = self.encode(events, sequences)
            states = states.index_copy(0, rows, encoded.index_select(0, last).to(states.dtype))
            if attended is not None:
                shown.append((rows, last, attended))
        attention = None
        if shown:
            attention = Attention(history, history.positions, partial(_weights, history, shown))
        return Interest(states, history.lengths, states, attention=attention)


def _weights(history: History, shown: list[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """[R, H, longest], oldest first, from each pass's attention by steps back."""
    positions, first = history.positions(), shown[0][2]
    weights = first.new_zeros(len(positions), first.shape[1], positions.shape[1])
    for rows, last, attended in shown:
        weights[rows] = F.pad(attended[last], (0, weights.shape[2] - attended.shape[2]))
    back = (history.stop[:, None] - 1 - positions).masked_fill_(positions < 0, 0)
    return weights.gather(2, back[:, None].expand_as(weights)) * (positions >= 0)[:, None]


def _passes(prefixes: Prefixes) -> Iterator[tuple[Sequences, Tensor, Tensor]]:
    """The runs in bounded parts, each with the rows that read it, and their places in `read`.

    Longest first, since a part's attention is as wide as its longest run.
    """
    history, lengths = prefixes.history, prefixes.windows.lengths
    filled = np.flatnonzero(lengths)
    filled = filled[np.argsort(-lengths[filled], kind="stable")]
    starts = prefixes.windows.start[filled]
    _, longest, run = np.unique(starts, return_index=True, return_inverse=True)
    run, longest = longest.argsort().argsort()[run], filled[np.sort(longest)]
    first = offsets_of(lengths[longest])[:-1]
    for low, high in pairwise(runs_of(first // _EVENTS_A_PASS).tolist()):
        inside = (run >= low) & (run < high)
        rows = filled[inside]
        ends = first[run[inside]] - first[low] + lengths[rows] - 1
        read, last = np.unique(ends, return_inverse=True)
        yield Sequences(history, longest[low:high], read), history.send(rows), history.send(last)
