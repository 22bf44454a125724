"""The compiled scan behind `search.top_k`.

A *tile* is a few rows with overlapping windows, whose heads fill the lanes of one vector. Its
events are taken newest first, a cache-sized chunk at a time. Coarse products bound each score from
both sides. They give each lane a floor that just enough scores should pass, and only the few events
whose upper bound passes it are scored exactly and ranked. If those prove too few, the floor is
taken again from the lower bounds, which cannot fail. Every exact score is the same chain of
operations, so equal events tie exactly, in any batch.
"""

from typing import Any

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.coarse_cpu import Coarse, into_lanes
from recsys.ops.kernels import kernel, parallel_kernel
from recsys.ops.scan_cpu import CHUNK, Scan, Terms, Tile, bound, new_tile, rescore, sieve
from recsys.ops.select_cpu import clear, offer, raise_floor, rank, take_turns
from recsys.ops.simd import claim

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


@kernel
def _search_tile(
    scan: Scan, terms: Terms, work: Array, tile: Tile, depth: int, doubt: float, found: Array
) -> int:
    """With floors for `depth` events a lane. The result is the most turns: see `take_turns`."""
    first, last, oldest, heads, turns = work[0], work[1], work[2], scan.heads, 0
    into_lanes(scan.queries, first * heads, (last - first) * heads, tile.query)
    best = tile.best
    clear(best)
    for high in range(work[3], oldest, -CHUNK):
        low = max(oldest, high - CHUNK)
        bound(scan, terms, (first, last), low, high, tile, doubt)
        raise_floor(best, depth)
        listed = sieve(tile, high - low)
        if scan.keys.rounded:
            rescore(scan, terms, first, high, tile, listed)
        offer(best, tile.upper, tile.pairs[:listed], high - 1)
    rank(best)
    for r in range(first, last):
        turns = max(turns, take_turns(best, (r - first) * heads, heads, found[r]))
    return turns


@kernel
def _search_tiles(
    queries: Coarse,
    keys: Coarse,
    events: Any,
    terms: Terms,
    work: Array,
    done: Array,
    run: int,
    found: Array,
) -> None:
    """Take `run` tiles at a time, until the threads have `done` them all."""
    scan = Scan(queries, keys, len(queries.exact) // len(found), *events)
    depth = k = found.shape[1]
    tile = new_tile(scan, terms, k)
    while done[0] < len(work):
        mine = claim(done, run)
        for t in range(mine, min(mine + run, len(work))):
            # Heads that differ need fewer than `k` turns, and about as many as in the last tiles.
            turns = k + 1
            if work[t, 3] - work[t, 2] <= 2 * CHUNK:  # or a second try would cost too much
                turns = _search_tile(scan, terms, work[t], tile, depth, _DOUBT, found)
            if turns > k:
                turns = _search_tile(scan, terms, work[t], tile, k, 1.0, found)
            depth = min(k, max(turns + turns // 8, depth - 1))


@parallel_kernel
def search(
    queries: Coarse, keys: Coarse, events: Any, terms: Terms, work: Array, out: Array, threads: int
) -> None:
    """`events` is the rest of a `Scan`: Numba hands no nested tuple to its threads."""
    done, run = np.zeros(1, np.int64), 1 + len(work) // (16 * threads)
    for _ in prange(threads):
        _search_tiles(queries, keys, events, terms, work, done, run, out)
