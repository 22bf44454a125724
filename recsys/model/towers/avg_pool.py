"""The mean of a window's events."""

import torch
from torch import Tensor

from recsys.config.towers import AveragePoolConfig
from recsys.model.context import Context
from recsys.model.sharing import embed_once
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.windows import window_sums

_LEAST_READS = 5  # of an event on average, padding included, for embedding it first to pay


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

        def weights() -> Tensor:
            return ((history.positions() >= 0).to(context.items.dtype) / counts)[:, None]

        attention = Attention(history, history.positions, weights)
        if len(counts) * history.longest < _LEAST_READS * len(history.slots):
            mean = history.pool(attention.weights, attention.positions)[:, 0]
        else:
            sums = [window_sums(events, windows) for *_, events, windows in embed_once(history)]
            mean = torch.cat(sums) / counts
        return Interest(mean, history.lengths, mean, attention=attention)
