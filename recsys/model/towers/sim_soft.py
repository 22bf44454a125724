"""SIM with soft search (Pi et al., CIKM 2020): the top K events by a learned inner product."""

from dataclasses import replace

import torch
from torch import Tensor

from recsys.config.towers import SimSoftConfig
from recsys.model.context import Context, History
from recsys.model.esu import SearchTower
from recsys.model.head import click_losses
from recsys.model.layers import mlp, near_identity
from recsys.model.tower import Interest, Shapes
from recsys.ops.indexed import dot, pool


class SoftSearch(SearchTower):
    Config = SimSoftConfig
    loss_names = ("gsu",)

    def __init__(self, config: SimSoftConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config = config
        self.searched = shapes.recent(config.length)
        self.sources = (self.searched,)
        self.w_a = near_identity(1, shapes.item, shapes.item)
        self.w_b = near_identity(1, shapes.item, shapes.item)
        self.auxiliary = mlp(2 * shapes.item, config.hidden, 1)
        self.attend_with(shapes, config.heads)

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        with context.timed("gsu"):
            # r_i = (W_b e_i)·(W_a e_a) = e_i·query
            query = (context.candidate @ (self.w_a.mT @ self.w_b)[0])[:, None]  # [R, 1, D]
            found = history.search(query, context.items, self.config.k)
        with context.timed("esu"):
            interest = self.esu(history, found)
        if not self.training:
            return interest
        return replace(interest, losses={"gsu": self._auxiliary_loss(history, query)})

    def _auxiliary_loss(self, history: History, query: Tensor) -> Tensor:
        """A click head on [U_r ; e_a]. U_r is the mean of r_i e_i, which length cannot blow up."""
        context = history.context
        slots = history.slots_at(history.sample(self.config.sample))  # [R, sample]
        relevance = dot(query, context.items, slots)
        count = history.lengths.clamp(1, self.config.sample)[:, None]
        interest = pool(relevance, context.items, slots)[:, 0] / count
        logits = self.auxiliary(torch.cat([interest, context.candidate], 1))
        return click_losses(logits, context.batch.labels[:, :1])[:, 0]
