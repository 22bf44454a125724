"""Vectors rounded to bytes, whose products cost a quarter as much and have a known error."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.kernels import aligned, constant, fixed, parallel_kernel, threads
from recsys.ops.simd import (
    LANES,
    largest,
    load_first,
    maximum,
    multiplies_bytes,
    splat,
    store_low_bytes,
    total,
)

_ZERO = 128  # the unsigned byte that stands for it
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32, and leaves the whole number's byte lowest
_USUAL = 0.006  # ε: about how much of its length rounding moves a vector
# With m = max(|v|, |v - v'| / ε), |a·b - a'·b'| <= (2ε + ε²) m_a m_b. The rest is for float32.
_RADIUS = (2 * _USUAL + _USUAL**2 + 2e-4) ** 0.5

BOUNDS = 3
SCALE, RADIUS, START = range(BOUNDS)


class Coarse(NamedTuple):
    """`exact[a] · exact[b]` is within `radius[a] * radius[b]` of their words' scaled product.

    The processor multiplies signed bytes with unsigned ones. The sum begins at the signed vector's
    *start*, which makes up for the other's offset. An unsigned vector's start is not set.
    """

    exact: Array  # [n, D] float32
    words: Array  # [n, D in whole lanes / 4] int32, four bytes each; without VNNI, `exact` itself
    bounds: Array  # [n, (scale, radius, start)] float32, but the start has the type of `words`
    width: Any  # `fixed`: of `exact`
    word_count: Any  # and of `words`
    rounded: bool  # kernels cannot ask whether `words` is `exact`


def coarse(vectors: Array, signed: bool) -> Coarse:
    width = fixed(vectors.shape[1])
    if multiplies_bytes():
        threads()
        codes, bounds = _round(vectors, width, 0 if signed else _ZERO)
        words = codes.view(np.int32)
    else:
        words, bounds = vectors, np.tile(np.array([1, 0, 0], np.float32), (len(vectors), 1))
    return Coarse(vectors, words, bounds, width, fixed(words.shape[1]), words is not vectors)


@parallel_kernel
def _round(vectors: Array, columns: Any, zero: int) -> tuple[Array, Array]:
    count, room = len(vectors), vectors.shape[1] + -vectors.shape[1] % LANES
    codes, bounds = aligned(count, room, np.uint8), np.empty((count, BOUNDS), np.float32)
    starts = bounds.view(np.int32)
    for row in prange(count):
        width, rounder = constant(columns), splat(_ROUNDER + zero)
        first = np.int64(row) * width
        most = length = moved = summed = splat(0)
        for at in range(0, width, LANES):
            value = load_first(vectors, first + at, width - at)
            most = maximum(maximum(value, splat(0) - value), most)
        peak = largest(most)
        step = max(peak, np.float32(1e-30)) * np.float32(1 / 127)
        steps = splat(np.float32(1) / step)
        for at in range(0, width, LANES):
            value = load_first(vectors, first + at, width - at) * steps
            rounded = value + rounder
            store_low_bytes(codes, np.int64(row) * room + at, rounded)
            whole = rounded - rounder
            error = value - whole
            length, moved, summed = length + value * value, moved + error * error, summed + whole
        reach = np.sqrt(max(total(length), total(moved) * np.float32(_USUAL**-2), np.float32(1)))
        scale = step * np.float32(peak > 0)
        bounds[row, SCALE], bounds[row, RADIUS] = scale, scale * reach * np.float32(_RADIUS)
        if not zero:
            starts[row, START] = -_ZERO * np.int32(total(summed))
    return codes, bounds
