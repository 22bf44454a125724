"""The compiled scan behind `search.top_k`.

A *tile* is a few rows with overlapping windows, whose heads are ranked together, each in a lane of
a vector. Its events are taken a cache-sized chunk at a time, the newest chunk first. Coarse
products bound each score from both sides. They give each head a floor that just enough scores
should pass, and only the few events whose upper bound passes it are scored exactly and ranked. If
those prove too few, the floor is taken again from the lower bounds, which cannot fail. Every exact
score is the same chain of operations, so equal events tie exactly, in any batch.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.blocks_cpu import Blocks, Scan, Terms, gather, new_blocks
from recsys.ops.coarse_cpu import Coarse
from recsys.ops.kernels import kernel, lean, parallel_kernel
from recsys.ops.scan_cpu import (
    ALIGNED,
    CHUNK,
    PASS,
    Part,
    Pass,
    begin_pass,
    bound,
    new_pass,
    rescore,
    sieve,
)
from recsys.ops.select_cpu import Best, clear, new_best, offer, raise_floor, rank, take_turns
from recsys.ops.simd import claim

_RUN = 8  # the most tiles that a thread takes at once
_DOUBT = 0.2  # the share of its bound that an error is unlikely to pass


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


class Floors(NamedTuple):
    depth: int  # how many events of each head should pass
    doubt: float  # how much of its bound is taken for each error: 1 is safe


class Scratch(NamedTuple):
    """A thread's."""

    blocks: Blocks
    mine: Pass
    taken: Array  # [N] for `take_turns`


@lean
def _search_chunk(
    scan: Scan, terms: Terms, scratch: Scratch, tile: Array, chunk: int, floors: Floors, best: Best
) -> None:
    """Offer a tile's `chunk`th newest events."""
    (blocks, mine, _), (depth, doubt) = scratch, floors
    high = tile[3] + -tile[3] % ALIGNED - chunk * CHUNK
    low = max(tile[2] - tile[2] % ALIGNED, high - CHUNK)
    if low >= high:
        return
    gather(scan, terms, low, high, blocks)
    lanes = (tile[1] - tile[0]) * scan.heads
    for lane in range(0, lanes, PASS):
        part = Part(tile[0] * scan.heads + lane, min(PASS, lanes - lane), low, high)
        begin_pass(scan, part, mine)
        bound(scan, terms, blocks, part, doubt, mine, best.maxima[lane:])
        for q in range(part.size):
            raise_floor(best, lane + q, depth)
            sieve(part, q, best.floor[lane + q], mine)
            rescore(scan, terms, part, q, mine)
        offer(best, lane, mine.listed, mine.scores, mine.counts[: part.size])


@kernel
def _search_run(
    scan: Scan, terms: Terms, scratch: Scratch, run: Array, floors: Floors, bests: Any, found: Array
) -> int:
    """The tiles take each chunk in turn, to share its blocks. The result is the most turns."""
    longest = turns = 0
    for t, tile in enumerate(run):
        clear(bests[t])
        longest = max(longest, tile[3] - tile[2])
    for chunk in range((longest + 2 * ALIGNED) // CHUNK + 1):  # both ends are aligned outwards
        for t, tile in enumerate(run):
            _search_chunk(scan, terms, scratch, tile, chunk, floors, bests[t])
    for t, tile in enumerate(run):
        rank(bests[t])
        for r in range(tile[0], tile[1]):
            lane = (r - tile[0]) * scan.heads
            turns = max(turns, take_turns(bests[t], lane, scan.heads, scratch.taken, found[r]))
    return turns


@kernel
def _search_tiles(
    queries: Coarse,
    keys: Coarse,
    events: Any,
    terms: Terms,
    work: Array,
    done: Array,
    threads: int,
    found: Array,
) -> None:
    """Take runs of tiles, shorter ones towards the end, until the threads have `done` them all."""
    scan = Scan(queries, keys, len(queries.exact) // len(found), *events)
    depth = k = found.shape[1]
    scratch = Scratch(new_blocks(scan), new_pass(scan), np.zeros(len(scan.slots), np.uint8))
    bests, safe = [new_best(k) for _ in range(_RUN)], Floors(k, 1.0)
    while done[0] < len(work):
        size = min(_RUN, 1 + max(len(work) - done[0], 0) // (2 * threads))
        run = work[claim(done, size) :][:size]
        if (run[:, 3] - run[:, 2] > 2 * CHUNK).any():  # a second try would cost too much
            _search_run(scan, terms, scratch, run, safe, bests, found)
            continue
        for t in range(len(run)):
            # Heads that differ need fewer than `k` turns, and about as many as in the last tiles.
            for floors in (Floors(depth, _DOUBT), safe):
                turns = _search_run(scan, terms, scratch, run[t : t + 1], floors, bests, found)
                if turns <= k:
                    break
            depth = min(k, max(turns + turns // 8, depth - 1))


@parallel_kernel
def search(
    queries: Coarse, keys: Coarse, events: Any, terms: Terms, work: Array, out: Array, threads: int
) -> None:
    """`events` is the rest of a `Scan`: Numba hands no nested tuple to its threads."""
    done = np.zeros(1, np.int64)
    for _ in prange(threads):
        _search_tiles(queries, keys, events, terms, work, done, threads, out)
