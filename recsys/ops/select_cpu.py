"""Keeps the K best scores of each lane of a scan, and merges the lanes of a row."""

from typing import NamedTuple

import numpy as np

from recsys.ops import Array
from recsys.ops.kernels import aligned, item, kernel, lean
from recsys.ops.simd import (
    LANES,
    count_bits,
    greater,
    if_greater,
    largest,
    load,
    maximum,
    order,
    splat,
)

_EMPTY = np.iinfo(np.int64).min
_POSITION = 0xFFFFFFFF


class Best(NamedTuple):
    """The candidates so far of sixteen queries, each in a lane. They are offered newest first."""

    entries: Array  # [room, LANES] int64: a score's bits above a position, to be sorted as one
    held: Array  # [LANES]
    floor: Array  # [LANES] only greater scores are held
    guess: Array  # [LANES] the floor, as far as `raise_floor` set it: rankings hold above that
    maxima: Array  # [LANES, groups] a score that some event of each group should reach
    done: Array  # [LANES] for `offer`
    k: int


@kernel
def new_best(k: int) -> Best:
    groups = LANES
    while groups < 2.5 * k:
        groups *= 2
    entries, maxima = aligned(2 * k + LANES, LANES, np.int64), aligned(LANES, groups, np.float32)
    floor, guess = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    held, done = np.empty(LANES, np.int64), np.empty(LANES, np.int64)
    return Best(entries, held, floor, guess, maxima, done, k)


@lean
def clear(best: Best) -> None:
    best.held.fill(0)
    best.floor.fill(-np.inf)
    best.guess.fill(-np.inf)
    best.maxima.fill(-np.inf)


@lean
def _in_order(bits: int) -> int:
    """A float32's bits, as an int32 that sorts as the float does; and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@lean
def _score_of(entry: int) -> np.float32:
    return np.int32(_in_order(entry >> 32)).view(np.float32)


@lean
def offer(best: Best, first: int, positions: Array, scores: Array, counts: Array) -> None:
    """Hold what passes the floor of `counts[q]` positions and scores, for each lane `first + q`."""
    entries, held, floor = best[:3]
    done, full = best.done, True
    done.fill(0)
    while full:  # lanes that fill up wait for each other, since one sort makes room in all
        full = False
        for q in range(len(counts)):
            lane, n, row = first + q, done[q], q * scores.shape[1]
            count, least = held[lane], floor[lane]
            while n < counts[q] and count < len(entries):
                score = item(scores, row + n)
                bits = np.int64(np.float32(score).view(np.int32))
                entry = _in_order(bits) << 32 | item(positions, row + n)
                entries[np.uint64(count), np.uint64(lane)] = entry
                count += score > least  # without a branch, which would be unpredictable
                n += 1
            held[lane], done[q] = count, n
            full |= n < counts[q]
        if full:
            rank(best)


@lean
def raise_floor(best: Best, lane: int, depth: int) -> None:
    """Bisect for a high score that `depth` of the groups' maxima exceed."""
    maxima, nothing, guess = best.maxima[lane], splat(-np.inf), best.guess[lane]
    negated = highest = nothing
    for at in range(0, len(maxima), LANES):
        value = load(maxima, at)
        highest = maximum(value, highest)
        negated = if_greater(value, nothing, maximum(splat(0) - value, negated), negated)
    low, high = -largest(negated), largest(highest)
    for _ in range(8):
        middle, above = (low + high) * np.float32(0.5), 0
        for at in range(0, len(maxima), LANES):
            above += count_bits(greater(load(maxima, at), splat(middle)))
        enough = above >= depth
        guess = max(guess, middle) if enough else guess
        low, high = middle if enough else low, high if enough else middle
    best.guess[lane], best.floor[lane] = guess, max(guess, best.floor[lane])


@lean
def rank(best: Best) -> None:
    """Sort every lane and keep its `k` best. Batcher's merge exchange has no branches on data."""
    entries, held, count = best.entries, best.held, max(best.held)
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


@lean
def take_turns(best: Best, lane: int, heads: int, taken: Array, out: Array) -> int:
    """Merge the heads' rankings into `out`. `taken` is a flag for each event, and is left clear.

    The result is the number of turns; or more than `k`, if a floor proved too high for that.
    """
    entries, held = best.entries, best.held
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
        else:  # under a safe floor, only scores that are not finite leave a gap
            out[i] = -1
    return len(out) + 1 if short else turns
