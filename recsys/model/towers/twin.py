"""TWIN (Chang et al., KDD 2023): one attention score serves both the search and the pooling."""

import torch
from torch import Tensor, nn

from recsys.config.towers import TwinConfig
from recsys.data.sources import Source
from recsys.model.context import Context, History, age_edges, at
from recsys.model.layers import near_identity
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.indexed import dot, masked_softmax, pool
from recsys.ops.search import Bias


class Twin(Tower):
    """Per head, α = (K_h W^h)(q W^q)ᵀ / √d_k + (K_c W^c) β, and the head is softmax(α)ᵀ K W^v.

    The inherent features K_h are the item's vector; the cross features K_c are age and outcome.
    """

    Config = TwinConfig

    def __init__(self, config: TwinConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config = config
        self.searched: Source = shapes.recent(config.length)
        self.sources = (self.searched,)
        heads, item, event = config.heads, shapes.item, shapes.item + 2 * shapes.time
        self.w_h = near_identity(heads, item, item)
        self.w_q = near_identity(heads, item, item)
        with torch.no_grad():  # start where 1 / √d_k leaves the plain inner product
            self.w_h.mul_(item**0.25)
            self.w_q.mul_(item**0.25)
        self.w_c = nn.Parameter(torch.randn(2, shapes.time, heads) / shapes.time**0.5)
        self.beta = nn.Parameter(torch.ones(2, 1, heads))
        self.w_v = near_identity(heads, event, event)
        self.w_o = nn.Linear(heads * event, 2 * event, bias=False)
        self.width = self.w_o.out_features

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        with context.timed("gsu"):
            query, bias = self._query(context), self._bias(history)
            found = history.search(query, context.items, self.config.k, bias)
        with context.timed("esu"):
            return self._attend(history, found, query, bias)

    def opened(self, history: History) -> Interest:
        query, bias = self._query(history.context), self._bias(history)
        return self._attend(history, history.positions(), query, bias)

    def event_bias(self, history: History) -> Tensor | None:
        """[N] a further term of α for each entry of the history."""
        return None

    def _query(self, context: Context) -> Tensor:
        """[R, H, D]. W^h folds into it, so that no event is projected."""
        folded = self.w_q @ self.w_h.mT / self.w_h.shape[2] ** 0.5
        return torch.einsum("rd,hde->rhe", context.candidate, folded)

    def _bias(self, history: History) -> Bias:
        context = history.context
        for_age, for_outcome = self.w_c * self.beta * self.config.cross_bias  # [E, H]
        return Bias(
            now=context.batch.now,
            times=history.times,
            edges=age_edges(history.times.device),
            by_age=context.ages @ for_age,
            outcomes=history.outcomes,
            by_outcome=context.outcomes @ for_outcome,
            by_event=self.event_bias(history),
        )

    def _attend(self, history: History, found: Tensor, query: Tensor, bias: Bias) -> Interest:
        context, real = history.context, found >= 0  # [R, K]
        slots, ages = history.slots_at(found), history.ages_at(found)
        outcomes = history.outcomes_at(found)
        by_pair = (bias.by_outcome[:, None] + bias.by_age).flatten(0, 1)  # [O * B, H]
        pair = (outcomes * len(context.ages) + ages).clamp_(min=-1)
        heads = torch.eye(query.shape[1], dtype=query.dtype, device=query.device)
        heads = heads.expand(len(query), -1, -1)
        scores = dot(query, context.items, slots) + dot(heads, by_pair, pair)  # [R, H, K]
        if bias.by_event is not None:
            scores = scores + at(bias.by_event, found, 0)[:, None]
        weights = masked_softmax(scores, real[:, None])

        # Pool first and project after: W^v and W^o then act on one vector a head, not on K.
        items = pool(weights, context.items, slots)
        cross = pool(weights, context.ages, ages), pool(weights, context.outcomes, outcomes)
        w_o = self.w_o.weight.T.unflatten(0, self.w_v.shape[:2])  # [H, event, width]
        vector = torch.cat([items, *cross], -1).flatten(1) @ (self.w_v @ w_o).flatten(0, 1)
        attention = Attention(history, found, weights)
        return Interest(vector, real.sum(1), items.mean(1), attention=attention)
