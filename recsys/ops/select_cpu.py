"""Keeps the K best scores of each lane of a scan, and merges the lanes of a row."""

from typing import NamedTuple

import numpy as np

from recsys.ops import Array
from recsys.ops.simd import (
    LANES,
    aligned,
    if_greater,
    item,
    kernel,
    load,
    maximum,
    order,
    splat,
    store,
)

_EMPTY = np.iinfo(np.int64).min
_POSITION = 0xFFFFFFFF


class Best(NamedTuple):
    """Each lane's candidates so far, offered newest first."""

    entries: Array  # [room, LANES] int64: a score's bits above a position, to be sorted as one
    held: Array  # [LANES]
    floor: Array  # [LANES] only a greater score can still be among the best
    maxima: Array  # [groups, LANES] a score that some event of each group is known to reach
    k: int


@kernel
def new_best(k: int) -> Best:
    groups = 1
    while groups < 2.5 * k:
        groups *= 2
    entries, maxima = aligned(2 * k + LANES, LANES, np.int64), aligned(groups, LANES, np.float32)
    return Best(entries, np.empty(LANES, np.int64), np.empty(LANES, np.float32), maxima, k)


@kernel
def clear(best: Best) -> None:
    best.held.fill(0)
    best.floor.fill(-np.inf)
    best.maxima.fill(-np.inf)


@kernel
def _in_order(bits: int) -> int:
    """A float32's bits, as an int32 that sorts as the float does; and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel
def offer(best: Best, scores: Array, pairs: Array, newest: int) -> None:
    """Hold the flat `pairs` that pass the floor. `scores[i]` are of position `newest - i`."""
    entries, held, floor = best[:3]
    n = 0
    while n < len(pairs):
        full = False
        while n < len(pairs) and not full:
            pair = item(pairs, n)
            lane, score = pair % LANES, item(scores, pair)
            bits, count = np.int64(np.float32(score).view(np.int32)), item(held, lane)
            entry = _in_order(bits) << 32 | newest - pair // LANES
            entries[np.uint64(count), np.uint64(lane)] = entry
            count += score > item(floor, lane)  # without a branch, which would be unpredictable
            held[np.uint64(lane)], full, n = count, count == len(entries), n + 1
        if full:
            rank(best)


@kernel
def raise_floor(best: Best) -> None:
    """Bisect, in all lanes at once, for a high score that `k` of the groups' maxima exceed."""
    maxima, nothing, one, enough = best.maxima, splat(-np.inf), splat(1), splat(best.k - 0.5)
    low, high, floor = splat(np.inf), nothing, load(best.floor, 0)
    for at in range(0, maxima.size, LANES):
        value = load(maxima, at)
        high = maximum(value, high)
        low = if_greater(value, nothing, if_greater(low, value, value, low), low)
    for _ in range(8):
        middle, above = (low + high) * splat(0.5), splat(0)
        for at in range(0, maxima.size, LANES):
            above = if_greater(load(maxima, at), middle, above + one, above)
        floor = if_greater(above, enough, maximum(middle, floor), floor)
        low, high = if_greater(above, enough, middle, low), if_greater(above, enough, high, middle)
    store(best.floor, 0, floor)


@kernel
def rank(best: Best) -> None:
    """Sort every lane and keep its `k` best. Batcher's merge exchange has no branches on data."""
    entries, held, count = best.entries, best.held, best.held.max()
    for lane in range(LANES):
        for i in range(held[lane], count):
            entries[i, lane] = _EMPTY
    top = 1
    while 2 * top < count:
        top *= 2
    run = top
    while run:
        gap, merged, offset = run, top, 0
        while gap:
            for n in range(count):  # the nth index whose bit `run` is `offset`
                i = n + (n & -run) + offset
                if i + gap >= count:
                    break
                order(entries, i * LANES, (i + gap) * LANES)
            gap, merged, offset = merged - run, merged // 2, run
        run //= 2
    for lane in range(LANES):
        if held[lane] >= best.k:
            last = np.int32(_in_order(entries[best.k - 1, lane] >> 32)).view(np.float32)
            held[lane], best.floor[lane] = best.k, max(best.floor[lane], last)


@kernel
def take_turns(best: Best, lane: int, heads: int, taken: Array, out: Array) -> None:
    """Merge the heads' rankings into `out`. `taken` is a flag for each event, left all clear."""
    entries, held, count = best.entries, best.held, 0
    for place in range(len(out)):
        for head in range(lane, lane + heads):
            if count < len(out) and place < held[head]:
                position = entries[place, head] & _POSITION
                out[count] = position
                count += 1 - taken[position]
                taken[position] = 1
    for i in range(len(out)):
        if i < count:
            taken[out[i]] = 0
        else:  # only scores that are not numbers leave a gap
            out[i] = -1
