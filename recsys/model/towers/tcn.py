"""TCAN's long-term branch (Du et al., 2022): weigh events by the user, then convolve causally."""

import torch
from torch import Tensor, nn

from recsys.config.towers import TcnConfig
from recsys.model.causal import CausalTower, Sequences
from recsys.model.layers import mlp
from recsys.model.tower import Shapes
from recsys.ops.dense import Linear
from recsys.ops.dropout import Dropout
from recsys.ops.indexed import gather


class TemporalConvolution(CausalTower):
    Config = TcnConfig

    def __init__(self, config: TcnConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.config, width = config, self.width
        self.places = nn.Parameter(torch.zeros(self.length, width))
        if config.intervals:
            self.gaps = nn.Parameter(torch.zeros(config.max_interval + 1, width))
        self.weigh = mlp(width + shapes.user, [width], 1)  # hᵀ ReLU(W_b e_j + W_u u + b_1) + b_2
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in config.dilations)
        self.filters = nn.ModuleList(Linear(config.kernel * width, width) for _ in self.norms)
        self.dropout, self.norm = Dropout(config.dropout), nn.LayerNorm(width)

    def encode(self, events: Tensor, sequences: Sequences) -> tuple[Tensor, None]:
        config, history, every = self.config, sequences.history, sequences.every
        x = events + gather(self.places, sequences.place)
        if config.intervals:
            before = sequences.earlier(every, range(1, 2))
            gaps = sequences.intervals(every, before, config.max_interval)[:, 0]
            x = x + gather(self.gaps, gaps.clamp(min=0))
        x = self.dropout(x)
        # A sigmoid: a softmax over the sequence would let later events into an earlier state.
        user = history.context.user.index_select(0, sequences.rows)
        x = x * self.weigh(torch.cat([x, user], 1)).sigmoid()
        for dilation, norm, filters in zip(config.dilations, self.norms, self.filters, strict=True):
            events = sequences.read if norm is self.norms[-1] else every
            steps = range(0, config.kernel * dilation, dilation)
            taps = gather(norm(x), sequences.earlier(events, steps))
            x = x if events is every else x.index_select(0, events)
            x = x + self.dropout(filters(taps.flatten(1)).relu())
        return self.norm(x), None
