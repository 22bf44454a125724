"""The side of each of some planes that a vector lies on, as float64 has it.

The rounding of a float32 product varies with the batch and the device, and must not flip a bit.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from recsys.ops import Array
from recsys.ops.kernels import arrays, kernel, parallel_kernel, threads
from recsys.ops.paths import path_of
from recsys.ops.simd import (
    LANES,
    greater,
    if_greater,
    in_lanes,
    load,
    lowest_bit,
    splat,
    store,
    total,
)
from recsys.ops.simd_math import add_product
from recsys.ops.windows import in_whole_lanes

_CHUNK = 64  # vectors


@torch.no_grad()
def sides(vectors: Tensor, planes: Tensor) -> Tensor:
    """[n, D], [D, bits] -> [n, bits] of ±1; -1 on the plane."""
    if path_of(vectors) != "numba":
        return (vectors.double() @ planes.double() > 0).to(vectors.dtype).mul_(2).sub_(1)
    bits, vectors, planes = planes.shape[1], in_lanes(vectors.float()), in_whole_lanes(planes)
    # A sum of D products is off by less than D·ε·|vector|·|plane|.
    doubt = (len(planes) * torch.finfo(torch.float32).eps * planes.norm(dim=0)).square()
    out = vectors.new_empty(len(vectors), planes.shape[1])
    threads()
    _sides(*arrays(vectors, planes, doubt, out))
    return out[:, :bits]


@kernel
def _chunk(vectors: Array, planes: Array, doubt: Array, out: Array) -> None:
    width, bits = planes.shape
    for at in range(0, out.size, LANES):
        store(out, at, splat(0))
    add_product(vectors, planes, out)
    for i in range(len(vectors)):
        squares = splat(0)
        for at in range(i * width, (i + 1) * width, LANES):
            squares = squares + load(vectors, at) * load(vectors, at)
        squares = splat(total(squares))
        for c in range(0, bits, LANES):
            value = load(out, i * bits + c)
            store(out, i * bits + c, if_greater(value, splat(0), splat(1), splat(-1)))
            unsure = greater(load(doubt, c) * squares, value * value)
            while unsure:
                bit, exact = c + lowest_bit(unsure), 0.0
                for d in range(width):
                    exact += np.float64(vectors[i, d]) * planes[d, bit]
                out[i, bit] = 1 if exact > 0 else -1
                unsure &= unsure - 1


@parallel_kernel
def _sides(vectors: Array, planes: Array, doubt: Array, out: Array) -> None:
    for chunk in prange(-(-len(vectors) // _CHUNK)):
        low = np.int64(chunk) * _CHUNK
        _chunk(vectors[low : low + _CHUNK], planes, doubt, out[low : low + _CHUNK])
