"""Where each row's item stands among others, and HR, NDCG and MRR of that.

Items that tie share their places evenly, so a constant scorer gets exactly chance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from recsys.data.draws import Pairs
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.evaluation.bands import by_history_length
from recsys.ops.dense import linear
from recsys.ops.indexed import dot
from recsys.ops.kernels import parallel_kernel, threads
from recsys.ops.paths import path_of

CUTOFFS = (1, 5, 10, 20)
METRICS = dict.fromkeys([*(f"{m}@{k}" for k in CUTOFFS for m in ("hr", "ndcg")), "mrr"], 1)
del METRICS["ndcg@1"]  # it equals hr@1
_ITEMS, _ROWS = 4096, 256  # the scores held at a time
_ROUNDING = 1e-6  # of a float32 inner product, as a share of its terms' sizes

Keys = Callable[[Array], Tensor]  # [n] item ids -> [n, D]


@dataclass(frozen=True)
class Places:
    above: Array  # [R] how many items beat the row's own
    tied: Array  # [R] how many equal it, itself included

    @property
    def rank(self) -> Array:
        return self.above + (self.tied + 1) / 2


def among_all(queries: Tensor, own: Array, keys: Keys, items: int, barred: Pairs) -> Places:
    """Against items 1 to `items - 1`. It calls `keys` equally often whatever the rows are."""
    low, high = _margins(queries, _finite(keys(own)))
    counts = queries.new_zeros(2, len(own), dtype=torch.int64)
    for first in range(1, items, _ITEMS):
        block = _finite(keys(np.arange(first, min(first + _ITEMS, items))))
        inside = (barred.item >= first) & (barred.item < first + _ITEMS)
        row, column = barred.row[inside], barred.item[inside] - first
        for top in range(0, len(own), _ROWS):
            rows, pairs = slice(top, top + _ROWS), slice(*row.searchsorted([top, top + _ROWS]))
            scores = linear(queries[rows], block)
            scores[row[pairs] - top, column[pairs]] = -torch.inf
            counts[:, rows] += _count(scores, low[rows], high[rows])
    above, at_least = counts.cpu().numpy()
    return Places(above, np.maximum(at_least - above, 1))


def among(queries: Tensor, own: Array, keys: Keys, rivals: Array) -> Places:
    """Against each row's `rivals` [R, n]. It calls `keys` once."""
    ids, index = np.unique(np.column_stack([own, rivals]), return_inverse=True)
    table = _finite(keys(ids))
    slots = torch.from_numpy(index).to(table.device).view(len(own), 1 + rivals.shape[1])
    scores = dot(queries[:, None], table, slots[:, 1:])[:, 0]
    above, at_least = _count(scores, *_margins(queries, table[slots[:, 0]])).cpu().numpy()
    return Places(above, at_least - above + 1)


def _finite(values: Tensor) -> Tensor:
    if (values * 0).sum().isnan():  # several times as fast as `isfinite`
        raise UserError("some scores are not finite: the model has diverged")
    return values


def _margins(queries: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """[R, 1] each: the scores between them equal that of the row's item, but for rounding."""
    terms = _finite(queries * own)
    score, margin = terms.sum(1, keepdim=True), _ROUNDING * terms.abs().sum(1, keepdim=True)
    return score - margin, score + margin


def _count(scores: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """[2, R]: how many of each row's scores are above `high`, and how many at least `low`."""
    if path_of(scores) == "numba":
        threads()
        return torch.from_numpy(_count_rows(*(x.contiguous().numpy() for x in (scores, low, high))))
    flags = torch.empty_like(scores)  # torch adds floats up far faster than booleans
    above = torch.gt(scores, high, out=flags).sum(1)
    return torch.stack([above, torch.ge(scores, low, out=flags).sum(1)]).long()


@parallel_kernel
def _count_rows(scores: Array, low: Array, high: Array) -> Array:
    counts = np.empty((2, len(scores)), np.int64)
    for r in prange(len(scores)):
        row, least, most = scores[r], low[r, 0], high[r, 0]
        above = at_least = 0
        for j in range(len(row)):
            above += row[j] > most
            at_least += row[j] >= least
        counts[0, r], counts[1, r] = above, at_least
    return counts


def report(places: Places, lengths: Array) -> dict[str, Any]:
    """All metrics, overall and by the length of the history behind the row."""
    values = by_row(places.above, places.tied)

    def means(rows: Array) -> dict[str, Any]:
        count = int(rows.sum())
        found = {name: float(values[name][rows].mean()) if count else None for name in METRICS}
        return {"rows": count} | found

    return means(np.ones(len(lengths), bool)) | by_history_length(lengths, means)


def by_row(above: Array, tied: Array) -> dict[str, Array]:
    """Each metric's mean over the places `above + 1` to `above + tied`."""
    gains = np.r_[0, np.cumsum(1 / np.log2(2 + np.arange(max(CUTOFFS))))]
    harmonic = torch.tensor(np.stack([above, above + tied]) + 1.0).digamma().numpy()
    values = {"mrr": (harmonic[1] - harmonic[0]) / tied}
    for k in CUTOFFS:
        first, last = np.minimum(above, k), np.minimum(above + tied, k)
        values[f"hr@{k}"] = (last - first) / tied
        values[f"ndcg@{k}"] = (gains[last] - gains[first]) / tied
    return values
