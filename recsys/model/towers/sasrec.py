"""Causal self-attention: SASRec (Kang and McAuley, ICDM 2018).

With `intervals` it is TiSASRec (Li, Wang and McAuley, WSDM 2020), and TCAN's short-term branch.
"""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config.towers import SasRecConfig
from recsys.errors import UserError
from recsys.model.causal import CausalTower, Sequences
from recsys.model.layers import mlp
from recsys.model.tower import Shapes
from recsys.ops.dense import Linear
from recsys.ops.dropout import Dropout
from recsys.ops.indexed import dot, gather, pool


class Reach(NamedTuple):
    """What each head of n events attends to, by steps back. Each is [n * H, longest]."""

    events: Tensor  # rows of the [N * H, d] keys and values; -1 before the sequence's first
    intervals: Tensor | None  # rows of the [H * I, d] tables of intervals
    bias: Tensor


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.before_attention, self.before_feed = nn.LayerNorm(width), nn.LayerNorm(width)
        self.w_qkv = Linear(width, 3 * width, bias=False)
        self.w_o = Linear(width, width)
        self.feed = mlp(width, [hidden], width)
        # Values pass unchanged at first, so a state starts out as a blend of recent items.
        nn.init.eye_(self.w_qkv.weight[2 * width :])
        nn.init.eye_(self.w_o.weight)


class SelfAttention(CausalTower):
    Config = SasRecConfig

    def __init__(self, config: SasRecConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.config, width, heads = config, self.width, config.heads
        if width % heads:
            raise UserError(f"heads must divide an item's width, {width}; {heads} does not")
        places = width * (1 if config.positions == "input" else 2)
        self.places = nn.Parameter(torch.zeros(self.length, places))
        # The paper counts places back from the last event. One pass cannot, so this stands in.
        self.recency = nn.Parameter(-torch.arange(1.0, self.length + 1).log().repeat(heads, 1))
        if config.intervals:
            shape = heads, config.max_interval + 1, width // heads
            self.interval_keys = nn.Parameter(torch.zeros(shape))
            self.interval_values = nn.Parameter(torch.zeros(shape))
        self.blocks = nn.ModuleList(Block(width, config.hidden) for _ in range(config.layers))
        self.dropout, self.norm = Dropout(config.dropout), nn.LayerNorm(width)

    def encode(self, events: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor | None]:
        at_input, places = self.config.positions == "input", gather(self.places, sequences.place)
        x = self.dropout(events + places if at_input else events)
        reach = self._reach(sequences, sequences.every) if len(self.blocks) > 1 else None
        for block in cast(list[Block], self.blocks):
            qkv = block.w_qkv(block.before_attention(x))
            if not at_input:
                qkv = qkv + F.pad(places, (self.width, 0)).to(qkv.dtype)
            queries, keys, values = qkv.chunk(3, 1)
            if reach is None or block is self.blocks[-1]:  # in scoring, one event a window is read
                x, queries = (each.index_select(0, sequences.read) for each in (x, queries))
                reach = self._reach(sequences, sequences.read)
            attended, weights = self._attend(queries, keys, values, reach)
            x = x + self.dropout(block.w_o(attended))
            x = x + self.dropout(block.feed(block.before_feed(x)))
        return self.norm(x), None if self.training else weights.view(len(x), self.config.heads, -1)

    def _reach(self, sequences: Sequences, events: Tensor) -> Reach:
        heads, most = self.config.heads, self.config.max_interval
        earlier = sequences.earlier(events, range(sequences.longest))
        head, absent = torch.arange(heads, device=events.device)[:, None], earlier[:, None] < 0
        rows, intervals = (earlier[:, None] * heads + head).masked_fill_(absent, -1), None
        if self.config.intervals:
            intervals = sequences.intervals(events, earlier, most)[:, None] + head * (most + 1)
            intervals = intervals.masked_fill_(absent, -1).flatten(0, 1)
        bias = torch.where(absent, -torch.inf, self.recency[:, : sequences.longest])
        return Reach(rows.flatten(0, 1), intervals, bias.flatten(0, 1))

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, reach: Reach
    ) -> tuple[Tensor, Tensor]:
        """z_i = Σ_j α_ij (v_j + r^v_ij), α_ij = softmax_j(q_i·(k_j + r^k_ij) / √d + b_{i-j}).

        [n, D], [N, D], [N, D] -> z [n, D], and α [n * H, 1, longest].
        """
        width = self.width // self.config.heads
        queries = queries.reshape(-1, 1, width) * width**-0.5
        scores = dot(queries, keys.reshape(-1, width), reach.events) + reach.bias[:, None]
        if reach.intervals is not None:
            scores = scores + dot(queries, self.interval_keys.flatten(0, 1), reach.intervals)
        weights = scores.softmax(2)
        out = pool(weights, values.reshape(-1, width), reach.events)
        if reach.intervals is not None:
            out = out + pool(weights, self.interval_values.flatten(0, 1), reach.intervals)
        return out.reshape(-1, self.width), weights
