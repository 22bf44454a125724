"""Attention over rows of a table, without ever building the gathered [R, K, D] tensor.

`dot` scores and `pool` sums; each is the other's gradient. A table that is a leaf and already has
a `grad` gets its gradient added there in place, which spares a table-sized buffer for every use.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.ops import indexed_cpu
from recsys.ops.simd import LANES, compiled, threads


def gather(table: Tensor, index: Tensor) -> Tensor:
    """[U, D], [...] -> [..., D], zero at padding."""
    if not compiled(table):
        return table[index.clamp(min=0)] * (index >= 0).unsqueeze(-1)
    ones = table.new_ones(index.numel(), 1, 1)
    return pool(ones, table, index.reshape(-1, 1)).reshape(*index.shape, table.shape[1])


def dot(queries: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """[R, H, D], [U, D], [R, K] -> [R, H, K], zero at padding."""
    if not compiled(table):
        return queries @ gather(table, index).mT
    return _Dot.apply(_whole_lanes(queries.float()), _whole_lanes(table), index.long().contiguous())


def pool(weights: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """[R, H, K], [U, D], [R, K] -> [R, H, D]: the weighted sum, without padding."""
    if not compiled(table):
        return weights @ gather(table, index)
    weights = weights.float().contiguous()
    pooled = _Pool.apply(weights, _whole_lanes(table), index.long().contiguous())
    return pooled if pooled.shape[2] == table.shape[1] else pooled[..., : table.shape[1]]


def nonzero_rows(table: Tensor) -> Tensor:
    """[U, D] -> [U] bool."""
    if not compiled(table):
        return table.ne(0).any(1)
    out = torch.empty(len(table), dtype=torch.bool)
    threads()
    indexed_cpu.nonzero_rows(*_arrays(table, out))
    return out


def masked_softmax(scores: Tensor, real: Tensor) -> Tensor:
    """Softmax over the last axis where `real`, and zero elsewhere, also if nothing is real."""
    return scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(-1) * real


def _whole_lanes(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % LANES
    return F.pad(tensor, (0, missing)) if missing else tensor.contiguous()


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _dot(queries: Tensor, table: Tensor, index: Tensor) -> Tensor:
    out = table.new_empty(*queries.shape[:2], index.shape[1])
    threads()
    indexed_cpu.dot(*_arrays(queries, table, index, out))
    return out


def _pool(weights: Tensor, table: Tensor, index: Tensor) -> Tensor:
    out = table.new_empty(*weights.shape[:2], table.shape[1])
    threads()
    indexed_cpu.pool(*_arrays(weights, table, index, out))
    return out


def _spread(weights: Tensor, vectors: Tensor, index: Tensor, table: Tensor) -> Tensor | None:
    """The table's gradient, or None if it went straight into `table.grad`."""
    held = table.grad if table.is_leaf else None
    into = torch.zeros_like(table) if held is None else held
    indexed_cpu.spread(*_arrays(weights, vectors, index, into), threads())
    return into if held is None else None


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, table: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(queries, table, index)
        return _dot(queries, table, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, table, index = ctx.saved_tensors
        return (
            _pool(grad, table, index) if ctx.needs_input_grad[0] else None,
            _spread(grad, queries, index, table) if ctx.needs_input_grad[1] else None,
            None,
        )


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, table: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(weights, table, index)
        return _pool(weights, table, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, table, index = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            _dot(grad, table, index) if ctx.needs_input_grad[0] else None,
            _spread(weights, grad, index, table) if ctx.needs_input_grad[1] else None,
            None,
        )
