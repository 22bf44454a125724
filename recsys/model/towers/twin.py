"""TWIN (Chang et al., KDD 2023): one attention score serves both the search and the pooling."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from recsys.config.towers import TwinConfig
from recsys.data.sources import Source
from recsys.model.context import Context, History, age_edges
from recsys.model.esu import by_head, over_events
from recsys.model.layers import near_identity
from recsys.model.tower import Interest, Shapes, Tower
from recsys.ops.dense import matmul
from recsys.ops.indexed import at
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
            query = self._query(context)
            found = history.search(query, context.items, self.config.k, self._bias(history))
        with context.timed("esu"):
            return self._attend(history, found, query)

    def opened(self, history: History) -> Interest:
        return self._attend(history, history.positions(), self._query(history.context))

    def event_bias(self, history: History) -> Tensor | None:
        """[N] a further term of α for each entry of the history."""
        return None

    def _query(self, context: Context) -> Tensor:
        """[R, H, D]. W^h folds into it, so that no event is projected."""
        return by_head(context.candidate, self.w_q @ self.w_h.mT / self.w_h.shape[2] ** 0.5)

    def _for_cross(self) -> Tensor:
        """[(age, outcome), E, H]: W^c β."""
        return self.w_c * self.beta * self.config.cross_bias

    @torch.no_grad()
    def _bias(self, history: History) -> Bias:
        context = history.context
        for_age, for_outcome = self._for_cross()
        return Bias(
            now=context.batch.now,
            times=history.times,
            edges=age_edges(history.times.device),
            by_age=context.ages @ for_age,
            outcomes=history.outcomes,
            by_outcome=context.outcomes @ for_outcome,
            by_event=self.event_bias(history),
        )

    def _attend(self, history: History, found: Tensor, query: Tensor) -> Interest:
        context, by_event = history.context, self.event_bias(history)
        crosses = torch.cat(torch.broadcast_tensors(context.ages, context.outcomes[:, None]), -1)
        for_cross = self._for_cross().flatten(0, 1).T.expand(len(query), -1, -1)
        bias = None if by_event is None else at(by_event, found, 0)
        interest = over_events(history, found, torch.cat([query, for_cross], -1), crosses, bias)

        # Pool first and project after: W^v and W^o then act on one vector a head, not on K.
        w_o = self.w_o.weight.T.unflatten(0, self.w_v.shape[:2])  # [H, event, width]
        return replace(interest, vector=matmul(interest.vector, (self.w_v @ w_o).flatten(0, 1)))
