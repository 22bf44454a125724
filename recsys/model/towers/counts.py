"""Counts, rates and recency of the events that share the candidate's item or one of its features.

Attention weights sum to one, so they lose how many events matched. These keep it.
"""

import torch

from recsys.config.towers import CountsConfig
from recsys.data.counting import BANDS, FADED, MEASURES, NEWEST, Counting
from recsys.model.context import Context
from recsys.model.layers import mlp
from recsys.model.tower import Interest, Shapes, Tower


class Counts(Tower):
    Config = CountsConfig

    def __init__(self, config: CountsConfig, shapes: Shapes) -> None:
        super().__init__()
        inputs, self.length = shapes.inputs, shapes.recent(config.length).length
        features = (*inputs.item_parts, *inputs.profile)
        columns = tuple(feature.column for feature in features if feature.owner == "item")
        self.sources = (Counting(columns, inputs.labels[0], self.length),)
        each = 2 * MEASURES + (1 + BANDS)  # both outcomes' measures, and the rates
        self.mlp = mlp((1 + len(columns)) * each + 1, config.hidden, shapes.item)
        self.width = shapes.item

    def forward(self, context: Context) -> Interest:
        measures = context.batch.measures[self.sources[0].key].to(context.items.dtype)
        counts = torch.cat([measures[..., FADED, None], measures[..., :BANDS].cumsum(-1)], -1)
        negatives, positives = counts.unbind(2)  # [R, columns, 1 + BANDS]
        rates = (positives - negatives) / (positives + negatives + 2)
        # Logarithms, scaled to about 0..2, where 0 is no match.
        gaps = measures[..., NEWEST:]
        recency = (gaps > 0) * (2.5 - gaps.log1p() / 8)
        length = context.batch.seen.clamp(max=self.length).to(measures.dtype).log1p() / 4
        parts = counts.log1p() / 2, 2 * rates, recency, length[:, None]
        vector = self.mlp(torch.cat([part.flatten(1) for part in parts], 1))
        return Interest(vector, counts[:, 1:, :, -1].sum(2).amax(1).long(), vector)
