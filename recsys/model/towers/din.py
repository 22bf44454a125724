"""DIN (Zhou et al., KDD 2018): an MLP weighs each event against the candidate."""

from recsys.config.towers import DinConfig
from recsys.model.context import Context
from recsys.model.layers import ActivationUnit
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.indexed import masked_softmax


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
        positions = history.positions()
        events, real = history.embed(positions), positions >= 0  # [R, T, D], [R, T]
        scores = self.unit(events, context.candidate)
        weights = (masked_softmax(scores, real) if self.config.softmax else scores * real)[:, None]
        interest = (weights @ events)[:, 0]
        attention = Attention(history, positions, weights)
        return Interest(interest, history.lengths, interest, attention=attention)
