"""Activations and a small matrix product, for kernels that keep their operands in the cache."""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir

from recsys.ops import Array
from recsys.ops.simd import (
    _VECTOR,
    LANES,
    _call,
    _define,
    _instruction,
    _lanes,
    if_greater,
    kernel,
    load,
    splat,
    store,
)

_INTEGERS = ir.VectorType(ir.IntType(32), LANES)

_define(operator.sub, "fsub")
_define(operator.truediv, "fdiv")


def _constant(value: float) -> Any:
    return _VECTOR([value] * LANES)


@_instruction(_lanes, _lanes)
def _power_of_two(builder: Any, x: Any) -> Any:
    """For |x| < 126. The whole part is the exponent's bits, and the rest a Taylor series."""
    whole = _call(builder, "llvm.rint.v16f32", _VECTOR, x)
    rest, series = builder.fsub(x, whole), _constant(math.log(2) ** 6 / math.factorial(6))
    for n in reversed(range(6)):
        term = _constant(math.log(2) ** n / math.factorial(n))
        series = _call(builder, "llvm.fmuladd.v16f32", _VECTOR, series, rest, term)
    biased = builder.add(builder.fptosi(whole, _INTEGERS), _INTEGERS([127] * LANES))
    scale = builder.bitcast(builder.shl(biased, _INTEGERS([23] * LANES)), _VECTOR)
    return builder.fmul(series, scale)


@kernel
def scratch(rows: int, columns: int) -> Array:
    """Zeros whose vectors straddle no cache lines, as those of Numba's own arrays may."""
    room = np.zeros(rows * columns + LANES, np.float32)
    first = np.int64(-np.int64(room.ctypes.data) // 4 % LANES)
    return room[first : first + rows * columns].reshape(rows, columns)


@kernel
def sigmoid(x: Any) -> Any:
    x, low, high = x * splat(-math.log2(math.e)), splat(-60), splat(60)
    x = if_greater(x, high, high, if_greater(low, x, low, x))  # NaN passes
    return splat(1) / (splat(1) + _power_of_two(x))


@kernel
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
