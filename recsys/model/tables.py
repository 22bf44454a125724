"""Embedding tables as plain tensors, for scoring in one process."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.data.batch import Batch, KeyedJaggedTensor
from recsys.data.inputs import Inputs
from recsys.model.ranker import Embedded


@dataclass(frozen=True)
class PlainTables:
    inputs: Inputs
    weights: Mapping[str, Tensor]  # by `Feature.key`: [size, width]

    def embed(self, batch: Batch) -> Embedded:
        embedded = {"items": self.look_up(batch.items), "time": self.weights[self.inputs.age.key]}
        if self.inputs.profile:
            embedded["profile"] = self.look_up(batch.profile)
        return embedded

    def look_up(self, bags: KeyedJaggedTensor) -> Tensor:
        """[bags, joined width]: the sum of each bag, as an EmbeddingBagCollection gives it."""
        keys = bags.keys()
        values, lengths = (
            bags.values().split(bags.length_per_key()),
            bags.lengths().chunk(len(keys)),
        )
        sums = [
            F.embedding_bag(ids, self.weights[key], counts.cumsum(0) - counts, mode="sum")
            for key, ids, counts in zip(keys, values, lengths, strict=True)
        ]
        return torch.cat(sums, 1)
