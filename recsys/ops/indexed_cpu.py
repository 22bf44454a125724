"""The compiled kernels of `indexed`. A table's `width` is `fixed`."""

from typing import Any

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.kernels import constant, inlined, item, kernel, parallel_kernel
from recsys.ops.simd import (
    LANES,
    fetch,
    load,
    load_first,
    load_one,
    registers,
    splat,
    store,
    store_first,
    total,
)

_AHEAD = 16  # table rows fetched ahead of their use


@inlined
def read(source: Array, at: int, width: Any, held: Any) -> None:
    """Into `registers`."""
    for c in range(0, constant(width), LANES):
        store(held, c, load_first(source, at + c, constant(width) - c))


@inlined
def write(target: Array, at: int, width: Any, held: Any) -> None:
    for c in range(0, constant(width), LANES):
        store_first(target, at + c, constant(width) - c, load(held, c))


@inlined
def zero(sums: Any, width: Any) -> None:
    for c in range(0, constant(width), LANES):
        store(sums, c, splat(0))


@inlined
def add_dot(vector: Any, table: Array, row: int, width: Any, sums: Any) -> Any:
    """`sums`, with a total that is greater by `vector · table[row]`."""
    for c in range(0, constant(width), LANES):
        value = load_first(table, row * constant(width) + c, constant(width) - c)
        sums = sums + load(vector, c) * value
    return sums


@inlined
def add_scaled(factor: Any, source: Array, at: int, width: Any, sums: Any) -> None:
    for c in range(0, constant(width), LANES):
        store(sums, c, load(sums, c) + factor * load_first(source, at + c, constant(width) - c))


@inlined
def fetch_ahead(table: Array, index: Array, at: int, width: Any) -> None:
    """Fetch the row that `index`, read flat, names a little after `at`."""
    fetch(table, max(item(index, min(at + _AHEAD, index.size - 1)), 0), width)


@kernel
def _dot_row(queries: Array, table: Array, index: Array, out: Array, width: Any, r: int) -> None:
    _, heads, count = out.shape
    query = registers(width)
    for head in range(r * heads, (r + 1) * heads):
        read(queries, head * constant(width), width, query)
        for k in range(count):
            if head == r * heads:
                fetch_ahead(table, index, r * count + k, width)
            row = item(index, r * count + k)
            sums = add_dot(query, table, row, width, splat(0)) if row >= 0 else splat(0)
            out[np.uint64(r), np.uint64(head - r * heads), np.uint64(k)] = total(sums)


@parallel_kernel
def dot(queries: Array, table: Array, index: Array, out: Array, width: Any) -> None:
    for r in prange(len(index)):
        _dot_row(queries, table, index, out, width, np.int64(r))


@kernel
def _pool_row(weights: Array, table: Array, index: Array, out: Array, width: Any, r: int) -> None:
    _, heads, count = weights.shape
    for head in range(r * heads, (r + 1) * heads):
        sums = registers(width)
        zero(sums, width)
        for k in range(count):
            if head == r * heads:
                fetch_ahead(table, index, r * count + k, width)
            row = item(index, r * count + k)
            if row >= 0:
                weight = load_one(weights, head * count + k)
                add_scaled(weight, table, row * constant(width), width, sums)
        write(out, head * constant(width), width, sums)


@parallel_kernel
def pool(weights: Array, table: Array, index: Array, out: Array, width: Any) -> None:
    for r in prange(len(index)):
        _pool_row(weights, table, index, out, width, np.int64(r))


@kernel
def _spread_part(
    weights: Array, vectors: Array, index: Array, table: Array, width: Any, part: int, parts: int
) -> None:
    rows, heads, stride = weights.shape
    count, sums = index.shape[1], registers(width)
    mine = np.empty(count + 1, np.int64)
    for r in range(rows):
        found = 0
        for k in range(count):  # without branches: ownership is unpredictable
            mine[np.uint64(found)], row = k, item(index, r * count + k)
            found += (row >= 0) & (((row * 40503) & 0xFFFF) * parts >> 16 == part)
        for k in mine[:found]:
            fetch(table, item(index, r * count + k), width)
        for k in mine[:found]:
            at = item(index, r * count + k) * constant(width)
            read(table, at, width, sums)
            for head in range(r * heads, (r + 1) * heads):
                weight = load_one(weights, head * stride + k)
                add_scaled(weight, vectors, head * constant(width), width, sums)
            write(table, at, width, sums)


@parallel_kernel
def spread(
    weights: Array, vectors: Array, index: Array, table: Array, width: Any, parts: int
) -> None:
    """Each thread owns some table rows, so the sums do not depend on the number of threads."""
    for part in prange(parts):
        _spread_part(weights, vectors, index, table, width, np.int64(part), parts)


@parallel_kernel
def nonzero_rows(table: Array, out: Array) -> None:
    for row in prange(len(table)):
        found = False
        for column in range(table.shape[1]):
            found |= table[row, column] != 0
        out[row] = found


@kernel
def at(values: Array, positions: Array, out: Array, padding: int) -> None:
    for i, position in enumerate(positions):
        if position >= len(values):
            raise IndexError("a position is past the last event")
        out[i] = item(values, position) if position >= 0 else padding
