"""Numbers the distinct ids of a batch, so that each is looked up once."""

from collections.abc import Sequence

import numpy as np

from recsys.data.store import Array
from recsys.ops.kernels import kernel
from recsys.ops.simd import count_bits, lowest_bit

_SPARSE = 512  # possible values for each given one, beyond which sorting is cheaper than flags


def distinct(arrays: Sequence[Array], bound: int) -> tuple[Array, Array]:
    """Of ids in `range(bound)`: the distinct ones ascending, and all int32 places, joined."""
    if bound > min(_SPARSE * sum(map(len, arrays)), np.iinfo(np.int32).max):
        values, places = np.unique(np.concatenate(arrays), return_inverse=True)
        return values.astype(np.int64), places.astype(np.int32)
    places = np.concatenate(arrays, dtype=np.int32)
    return _renumber(places, bound), places


@kernel
def _renumber(ids: Array, bound: int) -> Array:
    """In place. With a bit for each value, the table stays in the cache."""
    flags = np.zeros(bound // 64 + 1, np.int64)
    for value in ids:
        if not 0 <= value < bound:  # Numba checks no index
            raise IndexError("an id lies outside its vocabulary")
        flags[value >> 6] |= 1 << (value & 63)
    before, count = np.empty(len(flags), np.int32), 0
    for word, bits in enumerate(flags):
        before[word] = count
        count += count_bits(bits)
    for i, value in enumerate(ids):
        ids[i] = before[value >> 6] + count_bits(flags[value >> 6] & ~(-1 << (value & 63)))
    values = np.empty(count, np.int64)
    for word, flagged in enumerate(flags):
        bits = flagged
        for at in range(before[word], before[word] + count_bits(flagged)):
            values[at], bits = word * 64 + lowest_bit(bits), bits & (bits - 1)
    return values
