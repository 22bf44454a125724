"""The mean of a window's events."""

from recsys.config.towers import AveragePoolConfig
from recsys.model.context import Context
from recsys.model.sharing import embed_once
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.windows import window_sums


class AveragePool(Tower):
    Config = AveragePoolConfig
    sees_candidate = False

    def __init__(self, config: AveragePoolConfig, shapes: Shapes) -> None:
        super().__init__()
        self.sources = (shapes.recent(config.length),)
        self.width = shapes.item

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        counts = history.lengths.clamp(min=1)[:, None]
        mean = window_sums(*embed_once(history)) / counts
        attention = Attention(
            history, history.positions, lambda: ((history.positions() >= 0) / counts)[:, None]
        )
        return Interest(mean, history.lengths, mean, attention=attention)
