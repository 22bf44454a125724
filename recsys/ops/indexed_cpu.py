"""The compiled kernels of `indexed`. Widths are multiples of `LANES`."""

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.simd import (
    LANES,
    kernel,
    load,
    parallel_kernel,
    prefetch,
    scale_add,
    splat,
    store,
    total,
)

_AHEAD = 8  # table rows fetched ahead of their use


@kernel
def fetch(table: Array, row: int) -> None:
    width = table.shape[1]
    for column in range(0, width, LANES):
        prefetch(table, row * width + column)


@parallel_kernel
def dot(queries: Array, table: Array, index: Array, out: Array) -> None:
    rows, heads, width = queries.shape
    count = index.shape[1]
    for r in prange(rows):
        for k in range(count):
            if k + _AHEAD < count:
                fetch(table, max(index[r, k + _AHEAD], 0))
            at = index[r, k] * width
            for h in range(heads):
                sums = splat(0)
                if at >= 0:
                    query = (np.int64(r) * heads + h) * width
                    for c in range(0, width, LANES):
                        sums = sums + load(queries, query + c) * load(table, at + c)
                out[r, h, k] = total(sums)


@parallel_kernel
def pool(weights: Array, table: Array, index: Array, out: Array) -> None:
    rows, heads, width = out.shape
    count = index.shape[1]
    for r in prange(rows):
        for k in range(count):
            fetch(table, max(index[r, k], 0))
        for h in range(heads):
            head = np.int64(r) * heads + h
            for c in range(0, width, LANES):
                sums = splat(0)
                for k in range(count):
                    at = index[r, k] * width
                    if at >= 0:
                        sums = scale_add(weights, head * count + k, load(table, at + c), sums)
                store(out, head * width + c, sums)


@kernel
def _spread_part(
    weights: Array, vectors: Array, index: Array, table: Array, part: int, parts: int
) -> None:
    rows, heads, width = vectors.shape
    count = index.shape[1]
    mine = np.empty(count + 1, np.int64)
    for r in range(rows):
        found = 0
        for k in range(count):  # without branches: ownership is unpredictable
            mine[found] = k
            owner = ((index[r, k] * 40503) & 0xFFFF) * parts >> 16
            found += (index[r, k] >= 0) & (owner == part)
        for i in range(found):
            fetch(table, index[r, mine[i]])
        for i in range(found):
            k = mine[i]
            at = index[r, k] * width
            for c in range(0, width, LANES):
                sums = load(table, at + c)
                for head in range(r * heads, (r + 1) * heads):
                    vector = load(vectors, head * width + c)
                    sums = scale_add(weights, head * count + k, vector, sums)
                store(table, at + c, sums)


@parallel_kernel
def spread(weights: Array, vectors: Array, index: Array, table: Array, parts: int) -> None:
    """Each thread owns some table rows, so the sums do not depend on the number of threads."""
    for part in prange(parts):
        _spread_part(weights, vectors, index, table, np.int64(part), parts)


@parallel_kernel
def nonzero_rows(table: Array, out: Array) -> None:
    for row in prange(len(table)):
        found = False
        for column in range(table.shape[1]):
            found |= table[row, column] != 0
        out[row] = found
