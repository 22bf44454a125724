"""Attention over rows of a table, without ever building the gathered [R, K, D] tensor.

`dot` scores and `pool` sums; each is the other's gradient. A table that is a leaf and already has
a `grad` gets its gradient added there in place, which spares a table-sized buffer for every use.
"""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.ops import indexed_cpu, indexed_torch
from recsys.ops.kernels import arrays, fixed, threads
from recsys.ops.paths import Path, path_of


def gather(table: Tensor, index: Tensor) -> Tensor:
    """[U, D], [...] -> [..., D], zero at padding."""
    path, table = path_of(table), _not_empty(table)
    if path == "reference":
        return table[index.clamp(min=0)] * (index >= 0).unsqueeze(-1)
    if path != "numba":
        return _Gather.apply(table.float(), index).to(table.dtype)
    ones = table.new_ones(index.numel(), 1, 1)
    return pool(ones, table, index.reshape(-1, 1)).reshape(*index.shape, table.shape[1])


def at(values: Tensor, positions: Tensor, padding: int) -> Tensor:
    """[N], [...] -> [...]: `values[positions]`, with `padding` at -1. Integers come as int64."""
    dtype = values.dtype if values.is_floating_point() else torch.int64
    if len(values) == 0:
        return torch.full_like(positions, padding, dtype=dtype)
    if dtype == torch.int64 and path_of(values) == "numba":
        out = torch.empty(positions.shape, dtype=dtype)
        indexed_cpu.at(*arrays(values, positions.flatten(), out.view(-1)), padding)
        return out
    picked = values.index_select(0, positions.flatten().clamp(min=0)).view_as(positions)
    return picked.masked_fill_(positions < 0, padding).to(dtype)


def dot(queries: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """[R, H, D], [U, D], [R, K] -> [R, H, K], zero at padding."""
    table = _not_empty(_not_halved(table))
    path = path_of(table)
    if path == "reference":
        return queries @ gather(table, index).mT
    _check(queries, table, index, table.shape[1])
    return _Dot.apply(_fit(queries), _fit(table), index.long().contiguous(), path)


def pool(weights: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """[R, H, K], [U, D], [R, K] -> [R, H, D]: the weighted sum, without padding."""
    table = _not_empty(_not_halved(table))
    path = path_of(table)
    if path == "reference":
        return weights @ gather(table, index)
    _check(weights, table, index, index.shape[1])
    return _Pool.apply(_fit(weights), _fit(table), index.long().contiguous(), path)


def nonzero_rows(table: Tensor) -> Tensor:
    """[U, D] -> [U] bool."""
    if path_of(table) != "numba":
        return table.ne(0).any(1)
    out = torch.empty(len(table), dtype=torch.bool)
    threads()
    indexed_cpu.nonzero_rows(*arrays(table, out))
    return out


def masked_softmax(scores: Tensor, real: Tensor) -> Tensor:
    """Softmax over the last axis where `real`, and zero elsewhere, also if nothing is real."""
    return scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(-1) * real


def check_rows(table: Tensor, index: Tensor) -> None:
    """The CPU's kernels check no bounds, and a tower's mistake must not reach other memory."""
    if index.is_cpu and index.numel() and (last := int(index.max())) >= len(table):
        raise IndexError(f"row {last} of a table of {len(table)}: positions in place of slots?")


def _check(values: Tensor, table: Tensor, index: Tensor, last: int) -> None:
    if (len(values), values.shape[2:], index.dim()) != (len(index), (last,), 2):
        given = ", ".join(str(list(tensor.shape)) for tensor in (values, table, index))
        raise ValueError(f"the shapes {given} do not fit")
    check_rows(table, index)


def _not_empty(table: Tensor) -> Tensor:
    """On torch's paths padding reads row 0, which a table of no events lacks."""
    return table if len(table) else F.pad(table, (0, 0, 0, 1))


def _not_halved(table: Tensor) -> Tensor:
    """The kernels take float32, and the reference would build the [R, K, D] tensor."""
    return table.float() if table.element_size() < 4 else table


def _fit(vectors: Tensor) -> Tensor:
    return vectors.float().contiguous()


def _run(name: str, path: Path, *tensors: Tensor) -> Tensor:
    """Call a kernel, which writes into the last tensor."""
    if path == "numba":
        parts = [threads()] * (name == "spread")
        width = fixed(tensors[1].shape[-1])
        getattr(indexed_cpu, name)(*arrays(*tensors), width, *parts)
    else:
        kernels = import_module(f"recsys.ops.indexed_{path}")  # Triton only on demand
        getattr(kernels, name)(*(tensor.detach().contiguous() for tensor in tensors))
    return tensors[-1]


def _dot(queries: Tensor, table: Tensor, index: Tensor, path: Path) -> Tensor:
    out = table.new_empty(*queries.shape[:2], index.shape[1])
    return _run("dot", path, queries, table, index, out)


def _pool(weights: Tensor, table: Tensor, index: Tensor, path: Path) -> Tensor:
    out = table.new_empty(*weights.shape[:2], table.shape[1])
    return _run("pool", path, weights, table, index, out)


def _gradient_of(table: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where to add it, and what autograd is then given: None if that is `table.grad` itself."""
    if table.is_leaf and table.grad is not None and table.grad.is_contiguous():
        return table.grad, None
    zeros = table.new_zeros(table.shape)  # a kernel would add to a copy of any other layout
    return zeros, zeros


def spread(
    weights: Tensor, vectors: Tensor, index: Tensor, table: Tensor, path: Path
) -> Tensor | None:
    """`table`'s gradient, if row `index[r, k]` gets Σ_h `weights[r, h, k] * vectors[r, h]`."""
    into, gradient = _gradient_of(table)
    _run("spread", path, weights, vectors, index, into)
    return gradient


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(table, index)
        return indexed_torch.take(table, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        table, index = ctx.saved_tensors
        into, gradient = _gradient_of(table)
        indexed_torch.add(grad, index, into)
        return gradient, None


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, table: Tensor, index: Tensor, path: Path) -> Tensor:
        ctx.save_for_backward(queries, table, index)
        ctx.path = path
        return _dot(queries, table, index, path)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, table, index = ctx.saved_tensors
        return (
            _pool(grad, table, index, ctx.path) if ctx.needs_input_grad[0] else None,
            spread(grad, queries, index, table, ctx.path) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, table: Tensor, index: Tensor, path: Path) -> Tensor:
        ctx.save_for_backward(weights, table, index)
        ctx.path = path
        return _pool(weights, table, index, path)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, table, index = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            _dot(grad, table, index, ctx.path) if ctx.needs_input_grad[0] else None,
            spread(weights, grad, index, table, ctx.path) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )
