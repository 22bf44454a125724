"""CLSR's long-term encoder (Zheng et al., WWW 2022): the user attends over the history."""

import torch
from torch import nn

from recsys.config.towers import ClsrLongConfig
from recsys.model.context import Context
from recsys.model.layers import ActivationUnit
from recsys.model.sharing import Prefixes
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.dense import Linear
from recsys.ops.indexed import masked_softmax, pool


class LongTermEncoder(Tower):
    """v_j = W_l e_j; a = softmax_j MLP([v_j ; q_l ; v_j - q_l ; v_j * q_l]); u_l = Σ a_j e_j."""

    Config = ClsrLongConfig
    sees_candidate = False

    def __init__(self, config: ClsrLongConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config, self.source = config, shapes.recent(config.length)
        self.sources = (self.source,)
        query = shapes.user or shapes.item
        # q_l is the user's embedding; where users have none, they all share one learned query.
        self.anyone = None if shapes.user else nn.Parameter(torch.zeros(query))
        self.w_l = Linear(shapes.item, query, bias=False)
        self.unit = ActivationUnit(query, config.hidden)
        self.width = shapes.item

    def forward(self, context: Context) -> Interest:
        prefixes = Prefixes.of(context, self.source, self.config.block)
        history, events = prefixes.history, prefixes.events()  # [M, D]
        users = context.user if self.anyone is None else self.anyone.expand(len(context.user), -1)
        queries = users.index_select(0, prefixes.longest)
        scores = self.unit(self.w_l(events), prefixes.runs, queries)  # [G, T]
        weights = masked_softmax(scores.index_select(0, prefixes.run), prefixes.steps >= 0)[:, None]
        interest = pool(weights, events, prefixes.steps)[:, 0]
        attention = Attention(history, history.positions, weights)
        return Interest(interest, history.lengths, interest, attention=attention)
