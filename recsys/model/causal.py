"""Causal towers: the state after an event depends on that event and earlier ones alone.

So rows whose windows begin at the same event share one pass, and each reads the state after its
own last event. Shapes: S sequences, T the longest of a bucket, N events of all the sequences, of
which Q are read.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.config.towers import CausalConfig
from recsys.data.rows import runs_of
from recsys.model.context import Context, History, at
from recsys.model.sharing import Prefixes
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.indexed import gather
from recsys.ops.search import window_positions

_EVENTS_A_PASS = 1 << 14  # bounds the memory of scoring
_PADDING_A_BUCKET = 256  # costs about as much as the calls for one more bucket
_NO_GAP = torch.iinfo(torch.int64).max


class Sequences:
    """The windows of some rows, longest first, end to end with no padding."""

    def __init__(self, history: History, rows: Tensor, read: Tensor) -> None:
        start, lengths = history.start[rows], history.lengths[rows]
        self.history, self.lengths, self.longest = history, lengths, int(lengths[0])
        self.read = read  # [Q] the events whose states some row reads
        self._first = lengths.cumsum(0) - lengths  # [S]
        sequence = torch.repeat_interleave(lengths)
        self.every = torch.arange(len(sequence), device=lengths.device)
        self.place = self.every - self._first[sequence]
        self.positions = start[sequence] + self.place  # [N] in the history
        self.rows = rows[sequence]  # [N] a row of the batch that reads the event's sequence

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
        gaps.masked_fill_((gaps == 0) | (self.place == 0), _NO_GAP)
        return times, self.padded(lambda each: each.cummin(1).values, gaps)

    def padded(self, apply: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Run a causal function of [S, T, ...] over [N, ...], in buckets by length."""
        shapes, pad, unpad = self._buckets
        parts = values.index_select(0, pad).split([count * longest for count, longest in shapes])
        results = [
            apply(part.unflatten(0, shape)).flatten(0, 1)
            for shape, part in zip(shapes, parts, strict=True)
        ]
        return torch.cat(results).index_select(0, unpad)

    @cached_property
    def _buckets(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        shapes: list[tuple[int, int]] = []
        padding = 0
        for length in self.lengths.tolist():
            if shapes and (padding := padding + shapes[-1][1] - length) <= _PADDING_A_BUCKET:
                shapes[-1] = shapes[-1][0] + 1, shapes[-1][1]
            else:
                shapes.append((1, length))
                padding = 0
        firsts, stops = (
            ends.split([count for count, _ in shapes])
            for ends in (self._first, self._first + self.lengths)
        )
        pad = torch.cat(
            [
                window_positions(first, stop, longest).flatten()
                for first, stop, (_, longest) in zip(firsts, stops, shapes, strict=True)
            ]
        )
        # Padding comes last, where nothing causal can see it, so it may hold any event.
        return shapes, pad.clamp(min=0), (pad >= 0).nonzero()[:, 0]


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
        history, longest = prefixes.history, prefixes.steps.shape[1]
        states = gather(context.items, torch.full_like(history.start, -1))  # zero, and in the graph
        weights = None
        for sequences, rows, last in _passes(prefixes):
            events = history.embed(sequences.positions) * self.width**0.5
            encoded, attended = self.encode(events, sequences)
            states = states.index_copy(0, rows, encoded.index_select(0, last).to(states.dtype))
            if attended is not None:
                if weights is None:
                    weights = attended.new_zeros(len(states), attended.shape[1], longest)
                weights[rows] = F.pad(attended[last], (0, longest - attended.shape[2]))
        attention = None if weights is None else _oldest_first(history, weights)
        return Interest(states, history.lengths, states, attention=attention)


def _oldest_first(history: History, weights: Tensor) -> Attention:
    positions = history.positions()
    back = (history.stop[:, None] - 1 - positions).masked_fill_(positions < 0, 0)
    weights = weights.gather(2, back[:, None].expand_as(weights)) * (positions >= 0)[:, None]
    return Attention(history, positions, weights)


def _passes(prefixes: Prefixes) -> Iterator[tuple[Sequences, Tensor, Tensor]]:
    """The runs in bounded parts, each with the rows that read it and which of its states they read."""
    history = prefixes.history
    lengths, order = history.lengths[prefixes.longest].sort(descending=True, stable=True)
    run, first = order.argsort()[prefixes.run], lengths.cumsum(0) - lengths
    parts = (first // _EVENTS_A_PASS)[lengths > 0]
    for low, high in pairwise(runs_of(parts.cpu().numpy()).tolist()):
        rows = ((run >= low) & (run < high) & (history.lengths > 0)).nonzero()[:, 0]
        last = first[run[rows]] - first[low] + history.lengths[rows] - 1
        read, last = last.unique(return_inverse=True)
        yield Sequences(history, prefixes.longest[order[low:high]], read), rows, last
