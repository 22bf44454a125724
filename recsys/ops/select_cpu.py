"""Keeps the K best scores of each lane of a scan, and merges the lanes of a row."""

from typing import NamedTuple

import numpy as np

from recsys.ops import Array
from recsys.ops.kernels import aligned, item, kernel
from recsys.ops.simd import LANES, if_greater, load, maximum, order, splat, store

_EMPTY = np.iinfo(np.int64).min
_POSITION = 0xFFFFFFFF


class Best(NamedTuple):
    """Each lane's candidates so far, offered newest first."""

    entries: Array  # [room, LANES] int64: a score's bits above a position, to be sorted as one
    held: Array  # [LANES]
    floor: Array  # [LANES] only greater scores are held
    guess: Array  # [LANES] the floor, as far as `raise_floor` set it: rankings hold above that
    maxima: Array  # [groups, LANES] a score that some event of each group should reach
    taken: Array  # [N] a flag for each event, clear between rows
    k: int


@kernel
def new_best(k: int, events: int) -> Best:
    groups = 1
    while groups < 2.5 * k:
        groups *= 2
    entries, maxima = aligned(2 * k + LANES, LANES, np.int64), aligned(groups, LANES, np.float32)
    floor, guess = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    held, taken = np.empty(LANES, np.int64), np.zeros(events, np.uint8)
    return Best(entries, held, floor, guess, maxima, taken, k)


@kernel
def clear(best: Best) -> None:
    best.held.fill(0)
    best.floor.fill(-np.inf)
    best.guess.fill(-np.inf)
    best.maxima.fill(-np.inf)


@kernel
def _in_order(bits: int) -> int:
    """A float32's bits, as an int32 that sorts as the float does; and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel
def _score_of(entry: int) -> np.float32:
    return np.int32(_in_order(entry >> 32)).view(np.float32)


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
def raise_floor(best: Best, depth: int) -> None:
    """Bisect, in all lanes at once, for a high score that `depth` of the groups' maxima exceed."""
    maxima, nothing, one, enough = best.maxima, splat(-np.inf), splat(1), splat(depth - 0.5)
    low, high, floor = splat(np.inf), nothing, load(best.guess, 0)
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
    store(best.guess, 0, floor)
    store(best.floor, 0, maximum(floor, load(best.floor, 0)))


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
        held[lane] = min(held[lane], best.k)
        while held[lane] and _score_of(entries[held[lane] - 1, lane]) <= best.guess[lane]:
            held[lane] -= 1
        if held[lane] == best.k:
            best.floor[lane] = _score_of(entries[best.k - 1, lane])


@kernel
def take_turns(best: Best, lane: int, heads: int, out: Array) -> int:
    """Merge the heads' rankings into `out`.

    The result is the number of turns; or more than `k`, if a floor proved too high for that.
    """
    entries, held, taken = best.entries, best.held, best.taken
    count, turns, short = 0, 0, False
    while count < len(out) and turns < len(out):
        for head in range(lane, lane + heads):
            if count < len(out) and turns < held[head]:
                position = entries[turns, head] & _POSITION
                out[count] = position
                count += 1 - taken[position]
                taken[position] = 1
            elif count < len(out):
                short = True
        turns += 1
    for i in range(len(out)):
        if i < count:
            taken[out[i]] = 0
        else:  # under a safe floor, only scores that are not numbers leave a gap
            out[i] = -1
    return len(out) + 1 if short else turns
