"""DIEN (Zhou et al., AAAI 2019): a GRU extracts interests, and a second tracks relevant ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config.towers import DienConfig
from recsys.data.negatives import Negatives
from recsys.model.context import Context
from recsys.model.layers import near_identity
from recsys.model.sharing import Prefixes, recur
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.indexed import dot, gather, masked_softmax


class InterestEvolution(Tower):
    """h = GRU(e); a = softmax_t(h_t W e_a); the interest is the last state of AUGRU(h, a)."""

    Config = DienConfig
    loss_names = ("next_event",)

    def __init__(self, config: DienConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config, self.source = config, shapes.recent(config.length)
        self.negatives = Negatives("negatives", self.source.length)
        self.sources = (self.source, self.negatives)
        self.width = item = shapes.item
        self.extractor = nn.GRU(item, item, batch_first=True)
        self.w = near_identity(1, item, item)
        self.w_x = nn.Linear(item, 3 * item, bias=False)  # of the update, the reset and the input
        self.w_h = nn.Linear(item, 3 * item, bias=False)
        self.bias = nn.Parameter(torch.zeros(3 * item))

    def forward(self, context: Context) -> Interest:
        prefixes = Prefixes.of(context, self.source, self.config.block)
        history, steps = prefixes.history, prefixes.steps
        states = recur(self.extractor, prefixes.events())  # [G, T, D]
        scores = dot((context.candidate @ self.w[0].T)[:, None], states.flatten(0, 1), steps)
        weights = masked_softmax(scores, steps[:, None] >= 0)  # [R, 1, T]
        interest = self._evolve(prefixes, states, weights[:, 0])
        losses = {"next_event": self._auxiliary_loss(prefixes, states)} if self.training else {}
        attention = Attention(history, history.positions(), weights)
        return Interest(interest, history.lengths, interest, losses, attention)

    def _evolve(self, prefixes: Prefixes, states: Tensor, weights: Tensor) -> Tensor:
        """[G, T, D], [R, T] -> [R, D]. Rows go longest first, and each leaves at its end."""
        kind, order = self.config.evolution, prefixes.history.lengths.argsort(descending=True)
        run, going = prefixes.run[order], (prefixes.steps >= 0).sum(0).tolist()
        inputs = self.w_x(states.transpose(0, 1))  # [T, G, 3 D], projected once for all rows
        if kind != "aigru":
            inputs = inputs + self.bias
        h, ended = states.new_zeros(len(order), self.width), []
        for shared, attention, rows in zip(inputs, weights[order].T, going, strict=True):
            if rows < len(h):
                h, last = h.split([rows, len(h) - rows])
                ended.append(last)
            x, a = shared.index_select(0, run[:rows]), attention[:rows, None]
            if kind == "aigru":
                x = torch.addcmul(self.bias, a, x)
            (x_u, x_r, x_n), (h_u, h_r, h_n) = x.chunk(3, 1), self.w_h(h).chunk(3, 1)
            new = torch.addcmul(x_n, (x_r + h_r).sigmoid(), h_n).tanh()
            update = a if kind == "agru" else (x_u + h_u).sigmoid()
            h = torch.addcmul(h, a * update if kind == "augru" else update, new - h)
        return torch.cat([h, *reversed(ended)]).index_select(0, order.argsort())

    def _auxiliary_loss(self, prefixes: Prefixes, states: Tensor) -> Tensor:
        """The window's mean of -log σ(h_t·e_{t+1}) - log(1 - σ(h_t·ê_{t+1})), ê drawn at random."""
        context, following = prefixes.history.context, prefixes.positions[:, 1:]
        true, drawn = (
            (states[:, :-1] * gather(context.items, each.slots_at(following))).sum(2)
            for each in (prefixes.history, context.history(self.negatives))
        )
        totals = F.pad(F.softplus(-true) + F.softplus(drawn), (1, 0)).cumsum(1)  # [G, T]
        pairs = (prefixes.history.lengths - 1).clamp(min=0)
        return totals[prefixes.run, pairs] / pairs.clamp(min=1)
