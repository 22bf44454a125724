"""The mean of a window's events."""

from recsys.config.towers import AveragePoolConfig
from recsys.model.context import Context
from recsys.model.tower import Attention, Interest, Shapes, Tower


class AveragePool(Tower):
    Config = AveragePoolConfig
    sees_candidate = False

    def __init__(self, config: AveragePoolConfig, shapes: Shapes) -> None:
        super().__init__()
        self.sources = (shapes.recent(config.length),)
        self.width = shapes.item

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        positions = history.positions()
        real = (positions >= 0).to(context.items.dtype)
        weights = (real / history.lengths.clamp(min=1)[:, None])[:, None]  # [R, 1, T]
        mean = history.pool(weights, positions)[:, 0]
        return Interest(
            mean, history.lengths, mean, attention=Attention(history, positions, weights)
        )
