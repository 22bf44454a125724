"""DIEN (Zhou et al., AAAI 2019): a GRU extracts interests, and a second tracks relevant ones."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config.towers import DienConfig
from recsys.data.negatives import Negatives
from recsys.model.context import Context
from recsys.model.layers import near_identity
from recsys.model.sharing import Prefixes
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.dense import Linear
from recsys.ops.indexed import dot, masked_softmax
from recsys.ops.recurrent import evolve, recur
from recsys.ops.windows import Windows, window_sums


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
        self.w_x = Linear(item, 3 * item, bias=False)  # of the update, the reset and the input
        self.w_h = nn.Linear(item, 3 * item, bias=False)
        self.bias = nn.Parameter(torch.zeros(3 * item))

    def forward(self, context: Context) -> Interest:
        prefixes = Prefixes.of(context, self.source, self.config.block)
        history, steps = prefixes.history, prefixes.steps
        states = recur(self.extractor, prefixes.events(), prefixes.runs)  # [M, D]
        scores = dot((context.candidate @ self.w[0].T)[:, None], states, steps)
        weights = masked_softmax(scores, steps[:, None] >= 0)  # [R, 1, T]
        gru = self.w_x(states), self.bias, self.w_h.weight  # projected once for all rows
        interest = evolve(*gru, prefixes.windows, weights[:, 0], self.config.evolution)
        losses = {"next_event": self._auxiliary_loss(prefixes, states)} if self.training else {}
        attention = Attention(history, history.positions, weights)
        return Interest(interest, history.lengths, interest, losses, attention)

    def _auxiliary_loss(self, prefixes: Prefixes, states: Tensor) -> Tensor:
        """The window's mean of -log σ(h_t·e_{t+1}) - log(1 - σ(h_t·ê_{t+1})), ê drawn at random."""
        history, windows = prefixes.history, prefixes.windows
        both = history, history.context.history(self.negatives)
        slots = torch.stack([each.slots_at(prefixes.positions) for each in both], 1)
        # Each event against the state before it. That is another run's for a run's first event.
        true, drawn = dot(states.roll(1, 0)[:, None], history.context.items, slots).unbind(2)
        pairs = Windows(np.minimum(windows.start + 1, windows.stop), windows.stop)
        totals = window_sums(F.softplus(-true) + F.softplus(drawn), pairs)[:, 0]
        return totals / (history.lengths - 1).clamp(min=1)
