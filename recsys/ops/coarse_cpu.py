"""Vectors rounded to bytes, whose products cost a quarter as much and have a known error."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.kernels import aligned, constant, fixed, kernel, parallel_kernel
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

_ZERO = 128  # the byte that stands for it
_ROUNDER = 1.5 * 2**23 + _ZERO  # adding it rounds a float32, and leaves that byte lowest
_USUAL = 0.006  # ε: about how much of its length rounding moves a vector
# With m = max(|v|, |v - v'| / ε), |a·b - a'·b'| <= (2ε + ε²) m_a m_b. The rest is for float32.
_RADIUS = (2 * _USUAL + _USUAL**2 + 2e-4) ** 0.5


class Coarse(NamedTuple):
    """`exact[a] · exact[b]` is within `radius[a] * radius[b]` of their words' scaled product."""

    exact: Array  # [n, D] float32
    words: Array  # [n, D / 4] int32, four bytes each; `exact` if the processor has no use for that
    bounds: Array  # [n, (scale, radius)]
    width: Any  # `fixed`: of `exact`
    word_count: Any  # and of `words`
    rounded: bool


def coarse(vectors: Array) -> Coarse:
    width = fixed(vectors.shape[1])
    if multiplies_bytes():
        codes, bounds = _round(vectors, width)
        words = codes.view(np.int32)
    else:
        words, bounds = vectors, np.tile(np.array([1, 0], np.float32), (len(vectors), 1))
    return Coarse(vectors, words, bounds, width, fixed(words.shape[1]), words is not vectors)


@parallel_kernel
def _round(vectors: Array, columns: Any) -> tuple[Array, Array]:
    count, room = len(vectors), vectors.shape[1] + -vectors.shape[1] % LANES
    codes, bounds = aligned(count, room, np.uint8), np.empty((count, 2), np.float32)
    for row in prange(count):
        width = constant(columns)
        first = np.int64(row) * width
        most = length = moved = splat(0)
        for at in range(0, width, LANES):
            value = load_first(vectors, first + at, width - at)
            most = maximum(maximum(value, splat(0) - value), most)
        peak = largest(most)
        step = max(peak, np.float32(1e-30)) * np.float32(1 / 127)
        steps = splat(np.float32(1) / step)
        for at in range(0, width, LANES):
            value = load_first(vectors, first + at, width - at) * steps
            rounded = value + splat(_ROUNDER)
            store_low_bytes(codes, np.int64(row) * room + at, rounded)
            error = value - (rounded - splat(_ROUNDER))
            length, moved = length + value * value, moved + error * error
        reach = np.sqrt(max(total(length), total(moved) * np.float32(_USUAL**-2), np.float32(1)))
        scale = step * np.float32(peak > 0)
        bounds[row, 0], bounds[row, 1] = scale, scale * reach * np.float32(_RADIUS)
    return codes, bounds


@kernel
def into_lanes(vectors: Coarse, first: int, count: int, out: Array) -> None:
    """Turn some vectors into the lanes of `out` [words + 3, LANES], for `scale_add` with others.

    After their words come what each sum starts from, their scales and their radii.
    """
    words, width = vectors.words, vectors.words.shape[1]
    floats, whole = out, out.view(np.int32)
    signed = out.view(np.int8).reshape(-1, LANES, 4)
    for lane in range(count):
        if not vectors.rounded:
            floats[:width, lane], floats[width, lane] = vectors.exact[first + lane], 0
        else:
            codes, summed = words[first + lane].view(np.uint8), 0
            for d in range(len(codes)):
                value = int(codes[d]) - _ZERO
                signed[d >> 2, lane, d & 3] = value
                summed += value
            whole[width, lane] = -_ZERO * summed
        floats[width + 1, lane] = vectors.bounds[first + lane, 0]
        floats[width + 2, lane] = vectors.bounds[first + lane, 1]
