"""Tables that are split by rows: id `i` is row `i // N` of stripe `i % N`, which is on that rank.

Each stripe is a table-wise table to TorchRec, and is sent only its own ids, each once. A rank's
traffic is then the same in any cluster. Under TorchRec's row-wise sharding every rank answers for
every bag of every rank, which with bags of one grows with the cluster.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from recsys.data.inputs import Feature


def stripe_name(table: str, stripe: int) -> str:
    return f"s{stripe}_{table}"


class Stripes:
    """Looks up several tables in one exchange."""

    def __init__(self, features: Sequence[Feature], count: int, collection: nn.Module) -> None:
        self._features, self._count, self._collection = features, count, collection
        self._keys = [stripe_name(f.key, stripe) for stripe in range(count) for f in features]
        self._span = max(feature.size for feature in features) // count + 1  # above any row

    def __call__(self, bags: KeyedJaggedTensor) -> dict[str, Tensor]:
        """[bags, width] by table."""
        count, span, tables = self._count, self._span, len(self._features)
        by_key = bags.to_dict()
        asked = [by_key[feature.key] for feature in self._features]
        # Ascending codes run through the keys in order, so one sort both dedupes and deals them.
        codes = [
            (ids % count * tables + table) * span + ids // count
            for table, ids in enumerate(jagged.values() for jagged in asked)
        ]
        distinct, inverse = torch.cat(codes).unique(return_inverse=True)
        key, device = distinct // span, distinct.device
        counts = key.bincount(minlength=len(self._keys))
        per_key = counts.tolist()
        turns = max(*per_key, 1)  # keys with fewer ids are padded with empty bags
        lengths = torch.arange(turns, device=device) < counts[:, None]
        request = KeyedJaggedTensor(
            self._keys, distinct % span, lengths=lengths.flatten().long(), length_per_key=per_key
        )
        answer = self._collection(request).wait()

        # TorchRec joins the ranks' answers in order, and every rank lays its own out alike.
        vectors = answer.values().view(turns * count, -1)
        starts = dict(zip(answer.keys(), answer.offset_per_key(), strict=False))
        turn = torch.arange(len(key), device=device) - (counts.cumsum(0) - counts)[key]
        places = (turn * count + key // tables)[inverse].split([len(code) for code in codes])
        pooled = {}
        for feature, jagged, place in zip(self._features, asked, places, strict=True):
            part = vectors.narrow(1, starts[stripe_name(feature.key, 0)], feature.width)
            pooled[feature.key] = F.embedding_bag(
                place, part.contiguous(), jagged.offsets(), mode="sum", include_last_offset=True
            )
        return pooled
