"""Embedding tables as plain tensors, for scoring in one process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.data.batch import Batch, KeyedJaggedTensor
from recsys.data.inputs import Inputs
from recsys.model.ranker import Embedded


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[n, width] -> int8 [n, width] and each row's scale [n]. A zero row stays exactly zero."""
    scale = weight.abs().amax(1) / 127
    return (weight / scale[:, None]).nan_to_num_().round_().clamp_(-127, 127).char(), scale


@dataclass(frozen=True)
class PlainTables:
    inputs: Inputs
    weights: Mapping[str, Tensor]  # by `Feature.key`: [size, width]
    scales: Mapping[str, Tensor] = field(default_factory=dict)  # of the int8 ones: [size]

    def embed(self, batch: Batch) -> Embedded:
        embedded = {"item": self.look_up(batch.items), "time": self.weights[self.inputs.age.key]}
        if self.inputs.profile:
            embedded["profile"] = self.look_up(batch.profile)
        return embedded

    def look_up(self, bags: KeyedJaggedTensor) -> Tensor:
        """[bags, joined width]: the sum of each bag, as an EmbeddingBagCollection gives it."""
        keys = bags.keys()
        values = bags.values().split(bags.length_per_key())
        lengths = bags.lengths().view(len(keys), -1)
        starts = lengths.cumsum(1) - lengths
        return torch.cat([self.sums(*each) for each in zip(keys, values, starts, strict=True)], 1)

    def sums(self, key: str, ids: Tensor, starts: Tensor) -> Tensor:
        """[bags, width] of one table."""
        weight = self.weights[key]
        if key in self.scales:
            weight = weight.index_select(0, ids) * self.scales[key].index_select(0, ids)[:, None]
            ids = torch.arange(len(ids))
        return F.embedding_bag(ids, weight, starts, mode="sum")
