"""The kernels of `indexed` in torch, for a GPU. Rows are gathered a bounded part at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_GATHERED = 1 << 26  # numbers


def take(table: Tensor, index: Tensor) -> Tensor:
    """[U, D], [...] -> [..., D], zero at padding."""
    return F.embedding(index.clamp(min=0), table).masked_fill_(index[..., None] < 0, 0)


def add(rows: Tensor, index: Tensor, table: Tensor) -> None:
    """`table[index] += rows`, but for padding."""
    rows = rows.masked_fill(index[..., None] < 0, 0).reshape(-1, table.shape[1])
    table.index_add_(0, index.flatten().clamp(min=0), rows)


# A product with `out=` is exempt from autocast, so these stay in float32 like the other paths.
def dot(queries: Tensor, table: Tensor, index: Tensor, out: Tensor) -> None:
    for part in _parts(index, table):
        torch.bmm(queries[part], take(table, index[part]).mT, out=out[part])


def pool(weights: Tensor, table: Tensor, index: Tensor, out: Tensor) -> None:
    for part in _parts(index, table):
        torch.bmm(weights[part], take(table, index[part]), out=out[part])


def spread(weights: Tensor, vectors: Tensor, index: Tensor, table: Tensor) -> None:
    for part in _parts(index, table):
        rows = table.new_empty(*index[part].shape, table.shape[1])
        add(torch.bmm(weights[part].mT, vectors[part], out=rows), index[part], table)


def _parts(index: Tensor, table: Tensor) -> Iterator[slice]:
    step = max(1, _MOST_GATHERED // max(1, index.shape[1] * table.shape[1]))
    return (slice(first, first + step) for first in range(0, len(index), step))
