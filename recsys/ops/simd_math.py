"""Activations and a small matrix product, for kernels that keep their operands in the cache."""

from typing import Any

import numpy as np

from recsys.ops import Array
from recsys.ops.kernels import aligned, inlined, kernel
from recsys.ops.simd import LANES, as_exponent, if_greater, load, splat, store


@kernel
def scratch(rows: int, columns: int) -> Array:
    """Zeros, in whole lanes."""
    room = aligned(rows, columns, np.float32)
    for at in range(0, room.size, LANES):
        store(room, at, splat(0))
    return room


@inlined
def exp(x: Any) -> Any:
    """For `x` of at most 0, within two roundings; 0 below -80. LLVM's goes a lane at a time."""
    rounder = splat(1.5 * 2**23 + 127)  # adding it leaves a power of two's exponent lowest
    rounded = x * splat(1.442695041) + rounder
    twos = rounded - rounder
    rest = x - twos * splat(0.693359375) + twos * splat(2.12194440e-4)  # ln 2, in two parts
    series = splat(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = series * rest + splat(1 / factorial)
    return if_greater(splat(-80), x, splat(0), series * as_exponent(rounded))


@inlined
def sigmoid(x: Any) -> Any:
    zero, one = splat(0), splat(1)
    small = exp(if_greater(x, zero, zero - x, x))
    return if_greater(x, zero, one, small) / (one + small)


@inlined
def tanh(x: Any) -> Any:
    return splat(2) * sigmoid(x + x) - splat(1)


@kernel
def add_product(a: Array, b: Array, out: Array) -> None:
    """`out[:m, :n] += a @ b[:k, :n]`, for `a` [m, k] of any strides.

    n is the narrower of `b` and `out`, in whole lanes. Four rows by two vectors are held in
    registers, and at an edge some of those are the same.
    """
    (m, k), step, stride = a.shape, b.shape[1], out.shape[1]
    n = min(step, stride)
    for left in range(0, n, 2 * LANES):
        right = min(left + LANES, n - LANES)
        for i0 in range(0, m, 4):
            i1, i2, i3 = min(i0 + 1, m - 1), min(i0 + 2, m - 1), min(i0 + 3, m - 1)
            l0, r0 = load(out, i0 * stride + left), load(out, i0 * stride + right)
            l1, r1 = load(out, i1 * stride + left), load(out, i1 * stride + right)
            l2, r2 = load(out, i2 * stride + left), load(out, i2 * stride + right)
            l3, r3 = load(out, i3 * stride + left), load(out, i3 * stride + right)
            for j in range(k):
                x, y = load(b, j * step + left), load(b, j * step + right)
                a0, a1, a2, a3 = splat(a[i0, j]), splat(a[i1, j]), splat(a[i2, j]), splat(a[i3, j])
                l0, l1, l2, l3 = l0 + a0 * x, l1 + a1 * x, l2 + a2 * x, l3 + a3 * x
                r0, r1, r2, r3 = r0 + a0 * y, r1 + a1 * y, r2 + a2 * y, r3 + a3 * y
            for i, x, y in ((i0, l0, r0), (i1, l1, r1), (i2, l2, r2), (i3, l3, r3)):
                store(out, i * stride + left, x)
                store(out, i * stride + right, y)
