"""Feature values to codes: numbers by buckets, everything else by a vocabulary."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from recsys.data.codec.values import as_numbers, as_texts, is_given
from recsys.data.codec.vocabulary import Vocabulary
from recsys.data.store import Array

BUCKETS = 32
FEW_VALUES = 64  # a column with no more whole numbers than this has a code for each


@dataclass(frozen=True)
class Buckets:
    """Code `i` is from `edges[i - 1]` up, or if `exact` that value alone. Any scale will do."""

    edges: Array  # ascending float64
    exact: bool

    @classmethod
    def fit(cls, numbers: Array, ordered: bool = False) -> "Buckets":
        """Quantiles of finite numbers; `ordered` ones are amounts, however few they are."""
        distinct = np.unique(numbers)
        if len(distinct) <= FEW_VALUES:
            return cls(distinct, exact=not ordered and bool(np.all(distinct % 1 == 0)))
        edges = np.quantile(numbers, np.arange(BUCKETS) / BUCKETS, method="lower")
        # A value that fills several quantiles (usually zero) gets a bucket to itself.
        after_heavy = np.searchsorted(distinct, edges[1:][edges[1:] == edges[:-1]], side="right")
        return cls(np.union1d(edges, distinct[after_heavy[after_heavy < len(distinct)]]), False)

    def __len__(self) -> int:
        return len(self.edges) + 1

    def encode(self, numbers: Array) -> Array:
        if len(self.edges) == 0:
            return np.zeros(len(numbers), np.int32)
        codes = np.maximum(np.searchsorted(self.edges, numbers, side="right"), 1)
        known = self.edges[codes - 1] == numbers if self.exact else ~np.isnan(numbers)
        return (codes * known).astype(np.int32)


Encoder = Buckets | Vocabulary


def encode(encoder: Encoder, cells: pl.Series) -> Array:
    """[n] int32 codes of one column."""
    if isinstance(encoder, Buckets):
        return encoder.encode(as_numbers(cells).to_numpy())
    return encoder.encode(as_texts(cells))


def unreadable(encoder: Encoder, cells: pl.Series) -> pl.Series:
    """Whether each cell holds something that its encoder must take as missing."""
    if not isinstance(encoder, Buckets) or cells.dtype.is_integer():
        return pl.repeat(False, len(cells), eager=True)
    return is_given(cells) & as_numbers(cells).is_null()
