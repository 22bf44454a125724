"""Counts, rates and recency of the events that share the candidate's item or one of its features.

Attention weights sum to one, so they lose how many events matched. These keep it.
"""

import torch
from pydantic import PositiveInt

from recsys.data.counting import BANDS, FADED, NEWEST, Counting
from recsys.model.context import Context
from recsys.model.layers import mlp
from recsys.model.tower import Interest, Shapes, Tower, WindowConfig


class Counts(Tower):
    class Config(WindowConfig):
        hidden: tuple[PositiveInt, ...] = (128,)
        width: PositiveInt = 64

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        inputs = shapes.inputs
        columns = tuple(
            f.column for f in (*inputs.item_parts, *inputs.profile) if f.owner == "item"
        )
        self.sources = (Counting(columns, inputs.labels[0], shapes.recent(config.length).length),)
        self.mlp = mlp((1 + len(columns)) * (3 * (BANDS + 1) + 2), config.hidden, config.width)
        self.width = config.width

    def forward(self, context: Context) -> Interest:
        measures = context.batch.measures[self.sources[0].key].to(context.items.dtype)
        counts = torch.cat([measures[..., FADED, None], measures[..., :BANDS].cumsum(-1)], -1)
        negatives, positives = counts.unbind(2)  # [R, columns, 1 + BANDS]
        rates = (positives - negatives) / (positives + negatives + 2)
        recency = (counts[..., -1] > 0) * (
            2.5 - measures[..., NEWEST].log1p() / 8
        )  # [R, columns, 2]
        features = torch.cat([counts.log1p().flatten(2) / 2, 2 * rates, recency], -1)
        found = counts[:, 1:, :, -1].sum(2).amax(1).long()
        return Interest(self.mlp(features.flatten(1)), found, torch.zeros_like(context.candidate))
