"""Random numbers that are a function of their keys, so that no split of the work changes them."""

import numpy as np

from recsys.ops import Array
from recsys.ops.kernels import kernel

# SplitMix64
_STEP = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


def keyed(*keys: int | Array) -> Array:
    """A non-negative int64 for each element of the broadcast keys."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + _STEP
        for shift, factor in _ROUNDS:
            state = (state ^ (state >> shift)) * factor
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).view(np.int64)


@kernel
def uniform(seeds: Array, first: int, count: int) -> Array:
    """[n] seeds -> [n, count] float32 of mean 0 and variance 1: each stream from `first` on."""
    out = np.empty((len(seeds), count), np.float32)
    for i in range(len(seeds)):
        for j in range(count):
            state = np.uint64(seeds[i]) + np.uint64(first + j) * _STEP
            for shift, factor in _ROUNDS:
                state = (state ^ (state >> shift)) * factor
            out[i, j] = (np.int32(state >> np.uint64(40)) - 2**23) * (3**0.5 / 2**23)
    return out
