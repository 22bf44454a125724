"""Windows of consecutive rows of a table, and sums over them. No window is padded on the CPU.

Shapes: R windows, of which the longest has T of a table's M rows; S codes for each.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from recsys.ops import Array
from recsys.ops.indexed import pool
from recsys.ops.kernels import arrays, kernel, parallel_kernel, send, threads
from recsys.ops.paths import path_of
from recsys.ops.search import window_positions
from recsys.ops.simd import LANES, in_lanes, load, splat, store

_MOST_PARTS, _LEAST_WINDOWS = 32, 8


@dataclass(frozen=True)
class Windows:
    """Window r is `start[r]:stop[r]`. They may overlap, and are known on the host."""

    start: Array  # [R] int64
    stop: Array

    def __getitem__(self, rows: Array) -> "Windows":
        return Windows(self.start[rows], self.stop[rows])

    @cached_property
    def lengths(self) -> Array:
        return self.stop - self.start

    @cached_property
    def width(self) -> int:
        """T, which is at least 1."""
        return int(self.lengths.max(initial=1))

    def index(self, device: torch.device) -> Tensor:
        """[R, T] each window's rows, then padding."""
        return window_positions(send(self.start, device), send(self.stop, device), self.width)

    def plan(self, rows: int, apart: bool = False) -> tuple[Array, Array, Array, Array]:
        """For a kernel: start, lengths, the windows in parts of about equal work, and the bounds.

        A part has its longest window first. With `apart`, no row of the table is in two parts, so
        threads can add to the rows. No part depends on the number of threads, and so no sum does.
        """
        if self.start.min() < 0 or self.lengths.min() < 0 or self.stop.max() > rows:
            raise IndexError(f"a window lies outside a table of {rows}")
        order = np.argsort(self.start, kind="stable")
        lengths = self.lengths[order]
        before = lengths.cumsum() - lengths
        if apart:
            before[1:] *= self.start[order[1:]] >= np.maximum.accumulate(self.stop[order[:-1]])
        parts = min(_MOST_PARTS, 1 + len(order) // _LEAST_WINDOWS)
        part = np.maximum.accumulate(before) * parts // (lengths.sum() + 1)
        order = order[np.lexsort([-lengths, part])]
        return self.start, self.lengths, order, part.searchsorted(np.arange(parts + 1))


def in_whole_lanes(matrices: Tensor) -> Tensor:
    """`in_lanes` along both of the last two axes."""
    return in_lanes(in_lanes(matrices.mT).mT)


def launch(function: Any, plan: tuple[Array, ...], *tensors: Tensor) -> None:
    """The tensors that the kernel writes must be contiguous."""
    threads()
    function(plan, *arrays(*tensors))


def collisions(windows: Windows, codes: Tensor, wanted: Tensor) -> Tensor:
    """[M, S], [R, S] -> [R, S, T] bool: where a row of the window has the wanted code."""
    index = windows.index(codes.device)
    codes = F.pad(codes, (0, 0, 0, 1))  # for padding to read
    return ((codes[index] == wanted[:, None]) & (index >= 0)[..., None]).mT


def colliding_sums(
    table: Tensor, windows: Windows, codes: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    """[M, D], uint8 [M, S] and [R, S] -> the sums [R, S, D] of the rows that collide.

    Also how many rows [R] are in any of a window's sums.
    """
    if path_of(table) != "numba":
        collides = collisions(windows, codes, wanted)
        weights = collides.to(table.dtype, memory_format=torch.contiguous_format)
        return pool(weights, table, windows.index(table.device)), collides.any(1).sum(1)
    if codes.shape != (len(table), wanted.shape[1]) or len(wanted) != len(windows.start):
        raise ValueError(f"the codes {list(codes.shape)} and {list(wanted.shape)} do not fit")
    sums, found = _Sums.apply(in_lanes(table.float()), windows, codes.T.contiguous(), wanted)
    return sums[..., : table.shape[1]], found


def window_sums(table: Tensor, windows: Windows) -> Tensor:
    """[M, D] -> [R, D]."""
    alike = (table.new_zeros(len(each), 1, dtype=torch.uint8) for each in (table, windows.start))
    return colliding_sums(table, windows, *alike)[0][:, 0]


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, windows: Windows, codes: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.given = table.shape, windows, codes, wanted
        sums = table.new_empty(*wanted.shape, table.shape[1])
        found = torch.empty(len(wanted), dtype=torch.int64)
        launch(_sum, windows.plan(len(table)), codes, wanted, table, sums, found)
        return sums, found

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        shape, windows, codes, wanted = ctx.given
        of_table = grad.new_zeros(shape)
        launch(_spread, windows.plan(shape[0], apart=True), codes, wanted, grad, of_table)
        return of_table, None, None, None


@kernel
def _select(codes: Array, s: int, code: int, start: int, length: int, chosen: Array) -> int:
    count = np.uint64(0)  # unsigned indexes are not checked for being negative
    for j in range(np.uint64(start), np.uint64(start + length)):
        chosen[count] = j  # without a branch, which could not be predicted
        count += np.uint64(codes[s, j] == code)
    return np.int64(count)  # type: ignore[return-value]


@parallel_kernel
def _sum(plan: Any, codes: Array, wanted: Array, table: Array, sums: Array, found: Array) -> None:
    start, lengths, order, bounds = plan
    signatures, width = sums.shape[1:]
    for part in prange(len(bounds) - 1):
        chosen, hit = np.empty(lengths.max(), np.int64), np.empty(lengths.max(), np.uint8)
        for r in order[bounds[part] : bounds[part + 1]]:
            hit[: lengths[r]] = 0
            for s in range(signatures):
                count = _select(codes, s, wanted[r, s], start[r], lengths[r], chosen)
                for i in range(count):
                    hit[chosen[i] - start[r]] = 1
                for left in range(0, width, 2 * LANES):
                    right, x, y = min(left + LANES, width - LANES), splat(0), splat(0)
                    for i in range(count):
                        at = chosen[i] * width
                        x, y = x + load(table, at + left), y + load(table, at + right)
                    store(sums, (r * signatures + s) * width + left, x)
                    store(sums, (r * signatures + s) * width + right, y)
            found[r] = np.count_nonzero(hit[: lengths[r]])


@parallel_kernel
def _spread(plan: Any, codes: Array, wanted: Array, sums: Array, table: Array) -> None:
    start, lengths, order, bounds = plan
    signatures, width = sums.shape[1:]
    for part in prange(len(bounds) - 1):
        chosen = np.empty(lengths.max(), np.int64)
        for r in order[bounds[part] : bounds[part + 1]]:
            for s in range(signatures):
                count = _select(codes, s, wanted[r, s], start[r], lengths[r], chosen)
                for i in range(count):
                    at = chosen[i] * width
                    for c in range(0, width, LANES):
                        value = load(sums, (r * signatures + s) * width + c)
                        store(table, at + c, load(table, at + c) + value)
