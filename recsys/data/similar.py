"""Hard search whose key is an item's cluster in one k-means of the training period's items."""

from dataclasses import dataclass

import numpy as np

from recsys.data.clusters import LOOKUP
from recsys.data.matching import Matching
from recsys.data.sources import Learned, Vectors
from recsys.data.store import Array, Bags, Catalog, Histories
from recsys.ops.cluster import assign, k_means


@dataclass(frozen=True)
class Similar(Matching):
    """It learns `key` [items]: 1 + each item's cluster, or 0 where nothing is known of it."""

    items: int  # the size of the catalogue
    clusters: int

    @property
    def key(self) -> str:
        return f"{super().key}_{self.clusters}"

    def keys_of(self, column: str, catalog: Catalog, learned: Learned, items: Array) -> Bags:
        return Bags.of(learned["key"][items])

    def learn(
        self, histories: Histories, catalog: Catalog, vectors: Vectors, part: int, parts: int
    ) -> Learned:
        """Every part fits the same centres to the same sample, then assigns its own items."""
        assert catalog.training_items is not None
        fitted = catalog.training_items()
        count = min(len(fitted), LOOKUP)
        sample = vectors(fitted[np.arange(count) * len(fitted) // count].astype(np.int64))
        known = sample.any(1)
        centres = k_means(sample[known] if known.any() else sample, self.clusters)
        turns, keys = -(-self.items // (parts * LOOKUP)), []
        for turn in range(part * turns, (part + 1) * turns):
            ids = np.arange(*(self.items * t // (parts * turns) for t in (turn, turn + 1)))
            points = vectors(ids)
            keys.append((1 + assign(points, centres)) * (points.any(1) & (ids > 0)))
        return {"key": np.concatenate(keys).astype(np.int32)}
