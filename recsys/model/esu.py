"""SIM's Exact Search Unit: time-aware multi-head attention of the candidate over chosen events."""

import torch
from torch import Tensor, nn

from recsys.model.context import Context, History
from recsys.model.layers import near_identity
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.indexed import dot, masked_softmax, pool


class ExactSearch(nn.Module):
    """z_j = [e_j ; age_j + outcome_j]; s_j = (W_b z_j)·(W_a e_a); a head is Σ softmax(s)_j z_j."""

    def __init__(self, shapes: Shapes, heads: int) -> None:
        super().__init__()
        self.parts = [shapes.item, shapes.time]
        self.w_a = near_identity(heads, shapes.item, shapes.item)
        self.w_b = near_identity(heads, shapes.item, sum(self.parts))
        self.width = heads * sum(self.parts)

    def forward(self, history: History, positions: Tensor) -> Interest:
        context, real = history.context, positions >= 0  # [R, K]
        slots = history.slots_at(positions)
        # Ages and outcomes are few: one small table holds the sum of every pair.
        crosses = (context.outcomes[:, None] + context.ages).flatten(0, 1)  # [O * B, E]
        cross = history.outcomes_at(positions) * len(context.ages) + history.ages_at(positions)
        cross.clamp_(min=-1)

        # Both projections fold into the query, so that no event is ever projected.
        query = torch.einsum("rd,hdz->rhz", context.candidate, self.w_a.mT @ self.w_b)
        for_item, for_cross = query.split(self.parts, -1)
        scores = dot(for_item, context.items, slots) + dot(for_cross, crosses, cross)
        weights = masked_softmax(scores, real[:, None])  # [R, H, K]
        items = pool(weights, context.items, slots)  # [R, H, D]
        return Interest(
            vector=torch.cat([items, pool(weights, crosses, cross)], -1).flatten(1),
            found=real.sum(1),
            pooled=items.mean(1),
            attention=Attention(history, positions, weights),
        )


class SearchTower(Tower):
    """A search, and then the exact unit. Unless it overrides `forward`, its source searches."""

    def attend_with(self, shapes: Shapes, heads: int) -> None:
        self.esu = ExactSearch(shapes, heads)
        self.width = self.esu.width

    def forward(self, context: Context) -> Interest:
        with context.timed("esu"):
            return self.opened(context.history(*self.sources))

    def opened(self, history: History) -> Interest:
        return self.esu(history, history.positions())
