"""DIN (Zhou et al., KDD 2018): an MLP weighs each event against the candidate."""

import torch

from recsys.config.towers import DinConfig
from recsys.model.context import Context
from recsys.model.layers import ActivationUnit
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.indexed import masked_softmax, pool
from recsys.ops.windows import Windows


class DeepInterest(Tower):
    Config = DinConfig

    def __init__(self, config: DinConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config = config
        self.sources = (shapes.recent(config.length),)
        self.unit = ActivationUnit(shapes.item, config.hidden)
        self.width = shapes.item

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        events = history.embed(torch.arange(len(history.slots), device=history.slots.device))
        windows = Windows(*history.host_windows)
        positions = history.positions()  # [R, T]
        scores, real = self.unit(events, windows, context.candidate), positions >= 0
        weights = (masked_softmax(scores, real) if self.config.softmax else scores * real)[:, None]
        interest = pool(weights, events, positions)[:, 0]
        attention = Attention(history, positions, weights)
        return Interest(interest, history.lengths, interest, attention=attention)
