"""Causal self-attention: SASRec (Kang and McAuley, ICDM 2018).

With `intervals` it is TiSASRec (Li, Wang and McAuley, WSDM 2020), and TCAN's short-term branch.
"""

from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config.towers import SasRecConfig
from recsys.errors import UserError
from recsys.model.causal import CausalTower, Dropout, Sequences
from recsys.model.intervals import scaled_intervals
from recsys.model.layers import mlp
from recsys.model.tower import Shapes
from recsys.ops.indexed import gather


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.before_attention, self.before_feed = nn.LayerNorm(width), nn.LayerNorm(width)
        self.w_qkv = nn.Linear(width, 3 * width, bias=False)
        self.w_o = nn.Linear(width, width)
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
        times = sequences.history.times[sequences.positions]
        for block in cast(list[Block], self.blocks):
            qkv = block.w_qkv(block.before_attention(x))
            if not at_input:
                qkv = qkv + F.pad(places, (self.width, 0)).to(qkv.dtype)
            x = x + self.dropout(block.w_o(sequences.padded(self._attend, qkv, times)))
            x = x + self.dropout(block.feed(block.before_feed(x)))
        if self.training:
            return self.norm(x), None
        show = partial(self._show, int(sequences.lengths[0]))
        return self.norm(x), sequences.padded(show, qkv, times)

    def _attend(self, qkv: Tensor, times: Tensor) -> Tensor:
        """z_i = Σ_j α_ij (v_j + r^v_ij): [S, T, 3D], [S, T] -> [S, T, D]."""
        weights, values, intervals = self._weigh(qkv, times)
        out = weights @ values
        if intervals is not None:
            # Weights add up by interval first, so no [T, T, d] tensor is ever built.
            summed = weights.new_zeros(*weights.shape[:3], self.config.max_interval + 1)
            summed.scatter_add_(3, intervals, weights)
            out = out + torch.einsum("shti,hid->shtd", summed, self.interval_values)
        return out.transpose(1, 2).flatten(2)

    def _weigh(self, qkv: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """α_ij = softmax_{j ≤ i}(q_i·(k_j + r^k_ij) / √d + b_{i-j}) [S, H, T, T]; v; r."""
        queries, keys, values = qkv.unflatten(2, (3, self.config.heads, -1)).permute(2, 0, 3, 1, 4)
        scores, intervals = queries @ keys.mT, None
        if self.config.intervals:
            intervals = scaled_intervals(times, self.config.max_interval)[:, None].expand_as(scores)
            by_interval = torch.einsum("shtd,hid->shti", queries, self.interval_keys)
            scores = scores + by_interval.gather(3, intervals)
        place = torch.arange(scores.shape[2], device=scores.device)
        back = place[:, None] - place
        bias = self.recency[:, back.clamp(min=0)].masked_fill(back < 0, -torch.inf)
        return (
            bias.to(scores.dtype).add(scores, alpha=keys.shape[3] ** -0.5).softmax(3),
            values,
            intervals,
        )

    def _show(self, longest: int, qkv: Tensor, times: Tensor) -> Tensor:
        weights = self._weigh(qkv, times)[0].transpose(1, 2)
        return F.pad(weights, (0, longest - weights.shape[3]))
