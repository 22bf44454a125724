"""One query for everyone: under the softmax, an item's score learns the log of its count."""

import torch

from recsys.config import Settings
from recsys.model.context import Context
from recsys.model.tower import Interest, Shapes, Tower


class Popularity(Tower):
    sees_candidate = False

    def __init__(self, config: Settings, shapes: Shapes) -> None:
        super().__init__()
        self.width = shapes.item

    def forward(self, context: Context) -> Interest:
        ones = torch.ones_like(context.candidate)
        return Interest(ones, torch.zeros_like(context.batch.seen), ones)
