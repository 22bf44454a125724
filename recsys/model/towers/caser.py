"""Caser (Tang and Wang, WSDM 2018): the last few events as an image, convolved both ways."""

import torch
from torch import nn

from recsys.config.towers import CaserConfig
from recsys.model.context import Context
from recsys.model.tower import Interest, Shapes, Tower
from recsys.ops.dense import Linear
from recsys.ops.dropout import Dropout


class Caser(Tower):
    Config = CaserConfig
    sees_candidate = False

    def __init__(self, config: CaserConfig, shapes: Shapes) -> None:
        super().__init__()
        source = shapes.recent(config.length)
        self.sources, self.length, self.width = (source,), source.length, shapes.item
        heights = range(1, self.length + 1)
        self.horizontal = nn.ModuleList(
            Linear(height * self.width, config.horizontal) for height in heights
        )
        self.vertical = Linear(self.length, config.vertical, bias=False)
        features = self.length * config.horizontal + self.width * config.vertical
        self.join = Linear(features, self.width)
        self.out = Linear(self.width + shapes.user, self.width)
        self.dropout, self.norm = Dropout(config.dropout), nn.LayerNorm(self.width)

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        positions = history.stop[:, None] + torch.arange(
            -self.length, 0, device=history.stop.device
        )
        positions.masked_fill_(positions < history.start[:, None], -1)
        image = self.dropout(history.embed(positions) * self.width**0.5)  # [R, L, D]
        features, events = [self.vertical(image.mT).flatten(1)], image.unbind(1)
        for height, filters in enumerate(self.horizontal, 1):
            slides = range(self.length - height + 1)  # `unfold` has a slow backward
            patches = torch.cat([event for i in slides for event in events[i : i + height]], 1)
            patches = patches.unflatten(1, (len(slides), -1))
            features.append(filters(patches).amax(1).relu())
        z = self.join(self.dropout(torch.cat(features, 1))).relu()
        interest = self.norm(self.out(torch.cat([z, context.user], 1)))
        interest = interest * (history.lengths > 0)[:, None]
        return Interest(interest, history.lengths, interest)
