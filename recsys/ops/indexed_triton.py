# mypy: allow-untyped-defs
"""The kernels of `indexed` in Triton. Tensors are contiguous; gathered rows stay in registers."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096  # numbers of the table that a program holds at once


@triton.jit
def _places(index, row, first, count, width: tl.constexpr, events: tl.constexpr, columns):
    """Of a row's events from `first` on: their k, their offsets in the table, and what is real."""
    k = first + tl.arange(0, events)
    slot = tl.load(index + row * count + k, k < count, other=-1)
    real = (slot[:, None] >= 0) & (columns[None, :] < width)
    return k, slot[:, None] * width + columns[None, :], real


@triton.jit(do_not_specialize=["count"])
def _dot(
    queries, table, index, out, count,
    heads: tl.constexpr, width: tl.constexpr, padded: tl.constexpr, events: tl.constexpr,
):  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    for first in range(tl.program_id(1) * events, count, tl.num_programs(1) * events):
        k, places, real = _places(index, row, first, count, width, events, d)
        rows = tl.load(table + places, real, other=0.0)
        for h in range(heads):
            query = tl.load(queries + (row * heads + h) * width + d, d < width, other=0.0)
            tl.store(out + (row * heads + h) * count + k, tl.sum(rows * query, 1), k < count)


@triton.jit(do_not_specialize=["count"])
def _pool(
    weights, table, index, out, count,
    heads: tl.constexpr, width: tl.constexpr, padded: tl.constexpr, events: tl.constexpr,
):  # fmt: skip
    head, d = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    sums = tl.zeros((events, padded), tl.float32)
    for first in range(0, count, events):
        k, places, real = _places(index, head // heads, first, count, width, events, d)
        weight = tl.load(weights + head * count + k, k < count, other=0.0)
        sums += weight[:, None] * tl.load(table + places, real, other=0.0)
    tl.store(out + head * width + d, tl.sum(sums, 0), d < width)


@triton.jit(do_not_specialize=["count"])
def _spread(
    weights, vectors, index, table, count,
    heads: tl.constexpr, width: tl.constexpr, padded: tl.constexpr, events: tl.constexpr,
):  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    for first in range(tl.program_id(1) * events, count, tl.num_programs(1) * events):
        k, places, real = _places(index, row, first, count, width, events, d)
        sums = tl.zeros((events, padded), tl.float32)
        for h in range(heads):
            weight = tl.load(weights + (row * heads + h) * count + k, k < count, other=0.0)
            vector = tl.load(vectors + (row * heads + h) * width + d, d < width, other=0.0)
            sums += weight[:, None] * vector[None, :]
        tl.atomic_add(table + places, sums, real, sem="relaxed")


def dot(queries: Tensor, table: Tensor, index: Tensor, out: Tensor) -> None:
    sizes = _sizes(queries, table, index)
    _dot[_grid(index, sizes)](queries, table, index, out, **sizes)


def pool(weights: Tensor, table: Tensor, index: Tensor, out: Tensor) -> None:
    sizes = _sizes(weights, table, index)
    _pool[(len(index) * sizes["heads"],)](weights, table, index, out, **sizes)


def spread(weights: Tensor, vectors: Tensor, index: Tensor, table: Tensor) -> None:
    sizes = _sizes(weights, table, index)
    _spread[_grid(index, sizes)](weights, vectors, index, table, **sizes)


def _sizes(by_head: Tensor, table: Tensor, index: Tensor) -> dict[str, int]:
    """All but `count` are compiled in, and none of those changes from batch to batch."""
    padded = triton.next_power_of_2(table.shape[1])
    return {
        "count": index.shape[1],
        "heads": by_head.shape[1],
        "width": table.shape[1],
        "padded": padded,
        "events": max(1, min(64, _TILE // padded)),
    }


def _grid(index: Tensor, sizes: dict[str, int]) -> tuple[int, int]:
    return len(index), min(triton.cdiv(sizes["count"], sizes["events"]), 65_535)  # CUDA's limit
