"""The compiled scan behind `search.top_k`.

A *tile* is a few rows with overlapping windows, whose heads fill the lanes of one vector. Its
events are scored newest first, a cache-sized chunk at a time. The maxima of groups of scores give
each lane a floor that at least K scores pass and few others do, so that only those get ranked.
Every score is the same chain of operations, so equal events tie exactly, in any batch.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.indexed_cpu import fetch
from recsys.ops.simd import (
    LANES,
    greater,
    if_greater,
    kernel,
    load,
    lowest_bit,
    parallel_kernel,
    scale_add,
    splat,
    store,
)

_CHUNK = 10_240  # events whose scores (64 bytes each) fit the second-level cache
_STRIDE = 8  # events scored together: enough independent sums to keep the multipliers busy
_NEVER = np.iinfo(np.int64).min


class Scan(NamedTuple):
    queries: Array
    keys: Array
    slots: Array
    start: Array
    stop: Array


class Terms(NamedTuple):
    """`search.Bias` as arrays. Those that are empty add nothing."""

    now: Array
    times: Array
    edges: Array
    by_age: Array
    outcomes: Array
    by_outcome: Array
    by_event: Array


class _Best(NamedTuple):
    """Each lane's candidates so far. Among equal scores the newer stands first."""

    score: Array  # [LANES, room + LANES]
    position: Array  # [LANES, room]
    held: Array  # [LANES]
    floor: Array  # [LANES] only a greater score can still be among the best
    scratch: Array  # [2, room + LANES] float32
    places: Array  # [2, room] int64


@kernel
def tiles(start: Array, stop: Array, k: int, most_rows: int) -> Array:
    """Runs of overlapping windows longer than `k`: [tiles, (first row, end row, low, high)]."""
    out = np.empty((len(start), 4), np.int64)
    count = 0
    for r in range(len(start)):
        if stop[r] - start[r] <= k:
            continue
        tile = out[max(count - 1, 0)]
        has_room = count > 0 and tile[1] == r and r - tile[0] < most_rows
        if not (has_room and start[r] < tile[3] and stop[r] > tile[2]):
            tile = out[count]
            tile[0], tile[2], tile[3] = r, start[r], stop[r]
            count += 1
        tile[1], tile[2], tile[3] = r + 1, min(tile[2], start[r]), max(tile[3], stop[r])
    return out[:count]


@kernel
def _score(query: Array, keys: Array, slots: Array, low: int, high: int, scores: Array) -> None:
    """`scores[i]` = the lanes' products with event `high - 1 - i`."""
    width = keys.shape[1]
    for i in range(0, high - low, _STRIDE):
        j = high - 1 - i
        for ahead in range(j - 2 * _STRIDE, j - 3 * _STRIDE, -1):
            fetch(keys, np.int64(slots[max(ahead, low)]))
        a0, a1 = slots[j] * width, slots[max(j - 1, low)] * width
        a2, a3 = slots[max(j - 2, low)] * width, slots[max(j - 3, low)] * width
        a4, a5 = slots[max(j - 4, low)] * width, slots[max(j - 5, low)] * width
        a6, a7 = slots[max(j - 6, low)] * width, slots[max(j - 7, low)] * width
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
        for d in range(width):
            q = load(query, d * LANES)
            s0, s1 = scale_add(keys, a0 + d, q, s0), scale_add(keys, a1 + d, q, s1)
            s2, s3 = scale_add(keys, a2 + d, q, s2), scale_add(keys, a3 + d, q, s3)
            s4, s5 = scale_add(keys, a4 + d, q, s4), scale_add(keys, a5 + d, q, s5)
            s6, s7 = scale_add(keys, a6 + d, q, s6), scale_add(keys, a7 + d, q, s7)
        for n, sums in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
            store(scores, (i + n) * LANES, sums)


@kernel
def _row_terms(
    scan: Scan, terms: Terms, first: int, last: int, j: int, low: int, out: Array
) -> int:
    """Each lane's age term at event `j`, -inf outside its window; and down to where that holds."""
    heads = scan.queries.shape[1]
    oldest = _NEVER  # an event at this time or before is in another bucket for some row
    for r in range(first, last):
        inside = scan.start[r] <= j < scan.stop[r]
        bucket = 0
        if inside:
            low = max(low, scan.start[r])
            while (
                bucket < len(terms.edges) and terms.now[r] - terms.times[j] >= terms.edges[bucket]
            ):
                bucket += 1
            if bucket < len(terms.edges):
                oldest = max(oldest, terms.now[r] - terms.edges[bucket])
        elif j >= scan.stop[r]:
            low = max(low, scan.stop[r])
        for h in range(heads):
            out[(r - first) * heads + h] = terms.by_age[bucket, h] if inside else -np.inf
    while oldest != _NEVER and low < j:
        middle = (low + j) // 2
        if terms.times[middle] > oldest:
            j = middle
        else:
            low = middle + 1
    return low


@kernel
def _raise_floor(maxima: Array, k: int, floor: Array) -> None:
    """Bisect, in all lanes at once, for a high score that `k` of the groups' maxima exceed."""
    nothing, one, enough = splat(-np.inf), splat(1), splat(k - 0.5)
    low, high, best = splat(np.inf), nothing, load(floor, 0)
    for at in range(0, maxima.size, LANES):
        value = load(maxima, at)
        high = if_greater(value, high, value, high)
        low = if_greater(value, nothing, if_greater(low, value, value, low), low)
    for _ in range(8):
        middle, above = (low + high) * splat(0.5), splat(0)
        for at in range(0, maxima.size, LANES):
            above = if_greater(load(maxima, at), middle, above + one, above)
        best = if_greater(above, enough, if_greater(middle, best, middle, best), best)
        low, high = if_greater(above, enough, middle, low), if_greater(above, enough, high, middle)
    store(floor, 0, best)


@kernel
def _rank(best: _Best, lane: int, k: int) -> None:
    """Sort a lane's candidates and keep `k`. Counting beats comparing: it has no branches."""
    score, position, held = best.score[lane], best.position[lane], best.held[lane]
    rank, old_score = best.scratch[0], best.scratch[1]
    tied, old_position = best.places[0], best.places[1]
    for at in range(0, held, LANES):
        block, above = load(score, at), splat(0)
        for i in range(held):
            above = above + if_greater(splat(score[i]), block, splat(1), splat(0))
        store(rank, at, above)
    for i in range(held):
        tied[i], old_score[i], old_position[i] = 0, score[i], position[i]
    for i in range(held):
        first = int(rank[i])
        place = first + tied[first]
        tied[first] += 1
        score[place], position[place] = old_score[i], old_position[i]
    if held >= k:
        best.held[lane], best.floor[lane] = k, max(best.floor[lane], score[k - 1])


@kernel
def _collect(scores: Array, count: int, high: int, k: int, best: _Best) -> None:
    floor, score, position, held = load(best.floor, 0), best.score, best.position, best.held
    for i in range(count):
        passed = greater(load(scores, i * LANES), floor)
        while passed:
            lane = lowest_bit(passed)
            passed &= passed - 1
            score[lane, held[lane]], position[lane, held[lane]] = scores[i, lane], high - 1 - i
            held[lane] += 1
            if held[lane] == position.shape[1]:
                _rank(best, lane, k)
                floor = load(best.floor, 0)


@kernel
def _take_turns(best: _Best, lane: int, heads: int, taken: Array, out: Array) -> None:
    """Merge the heads' rankings into `out`. `taken` is a flag for each event, left all clear."""
    count = 0
    for place in range(len(out)):
        for head in range(lane, lane + heads):
            if count < len(out) and place < best.held[head]:
                position = best.position[head, place]
                out[count] = position
                count += 1 - taken[position]
                taken[position] = 1
    for i in range(len(out)):
        if i < count:
            taken[out[i]] = 0
        else:  # only scores that are not numbers leave a gap
            out[i] = -1


@kernel
def _search_tiles(scan: Scan, terms: Terms, work: Array, found: Array) -> None:
    _, heads, width = scan.queries.shape
    k = found.shape[1]
    room, groups = 2 * k + LANES, 1
    while groups < 2.5 * k:
        groups *= 2
    best = _Best(
        np.zeros((LANES, room + LANES), np.float32),
        np.empty((LANES, room), np.int64),
        np.empty(LANES, np.int64),
        np.empty(LANES, np.float32),
        np.empty((2, room + LANES), np.float32),
        np.empty((2, room), np.int64),
    )
    query = np.zeros((width, LANES), np.float32)
    scores = np.empty((_CHUNK + _STRIDE, LANES), np.float32)
    key_scores = np.empty_like(scores)
    each_key = np.arange(min(len(scan.keys), _CHUNK) - 1, -1, -1).astype(np.int32)  # last first
    maxima = np.empty((groups, LANES), np.float32)
    by_row = np.empty(LANES, np.float32)
    by_outcome = np.empty((len(terms.by_outcome), LANES), np.float32)
    for outcome in range(len(by_outcome)):
        for lane in range(LANES):
            by_outcome[outcome, lane] = terms.by_outcome[outcome, lane % heads]
    taken = np.zeros(len(scan.slots), np.uint8)
    slots, outcomes, by_event = scan.slots, terms.outcomes, terms.by_event

    for tile in range(len(work)):
        first, last, oldest = work[tile, 0], work[tile, 1], work[tile, 2]
        lanes = (last - first) * heads
        for lane in range(lanes):
            for d in range(width):
                query[d, lane] = scan.queries[first + lane // heads, lane % heads, d]
        best.held.fill(0)
        best.floor.fill(-np.inf)
        by_row.fill(-np.inf)
        for high in range(work[tile, 3], oldest, -_CHUNK):
            low = max(oldest, high - _CHUNK)
            # Where one history has all the keys, as in a request, its repeats are scored once.
            by_key = len(scan.keys) < 0.8 * (high - low)
            if by_key:
                _score(query, scan.keys, each_key, 0, len(scan.keys), key_scores)
            else:
                _score(query, scan.keys, scan.slots, low, high, scores)
            maxima.fill(-np.inf)
            end = high
            while end > low:
                begin = _row_terms(scan, terms, first, last, end - 1, low, by_row)
                row_term = load(by_row, 0)
                for j in range(end - 1, begin - 1, -1):
                    i = high - 1 - j
                    if by_key:
                        value = load(key_scores, np.int64(slots[j]) * LANES) + row_term
                    else:
                        value = load(scores, i * LANES) + row_term
                    if len(outcomes):
                        value = value + load(by_outcome, outcomes[j] * LANES)
                    if len(by_event):
                        value = value + splat(by_event[j])
                    store(scores, i * LANES, value)
                    group = (i & (groups - 1)) * LANES
                    most = load(maxima, group)
                    store(maxima, group, if_greater(value, most, value, most))
                end = begin
            _raise_floor(maxima, k, best.floor)
            _collect(scores, high - low, high, k, best)
        for lane in range(lanes):
            _rank(best, lane, k)
        for r in range(first, last):
            _take_turns(best, (r - first) * heads, heads, taken, found[r])


@parallel_kernel
def search(scan: Scan, terms: Terms, work: Array, found: Array, threads: int) -> None:
    for thread in prange(threads):
        _search_tiles(scan, terms, work[np.int64(thread) :: threads], found)
