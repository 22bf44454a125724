"""What a scan reads, and the same in *blocks*: sixteen events each, with an event in each lane.

A thread keeps the blocks that it made last, so all the rows that share a history gather it once.
"""

from typing import Any, NamedTuple

import numpy as np

from recsys.ops import Array
from recsys.ops.coarse_cpu import BOUNDS, RADIUS, SCALE, Coarse
from recsys.ops.kernels import aligned, constant, fixed, inlined, item, kernel, lean
from recsys.ops.simd import (
    LANES,
    fetch,
    load,
    load_first,
    prefetch,
    registers,
    store,
    zip_high,
    zip_low,
)

KEPT = 1024  # blocks: a chunk of the scan, and room for windows that lie a little apart
OWN = 2  # a block's vectors after its words: `SCALE`, `RADIUS`, and from here each head's own terms
_AHEAD = 4 * LANES  # keys fetched ahead of their use
_SQUARE = fixed(LANES * LANES)


class Scan(NamedTuple):
    queries: Coarse  # R * H of them
    keys: Coarse
    heads: int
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


class Blocks(NamedTuple):
    """Block `b` has the events from `b * LANES` on, and its place is `b % KEPT`."""

    vectors: Array  # [KEPT, (words + 2 + H) * LANES]
    held: Array  # [KEPT] the block in each place


@kernel
def new_blocks(scan: Scan) -> Blocks:
    size = (scan.keys.words.shape[1] + OWN + scan.heads) * LANES
    return Blocks(aligned(KEPT, size, np.float32), np.full(KEPT, -1))


@inlined
def own_term(outcomes: Array, by_outcome: Array, by_event: Array, j: int, head: int) -> Any:
    """What event `j` adds to a head's scores in every row."""
    term = np.float32(0)
    if len(outcomes):
        term += item(by_outcome, item(outcomes, j) * by_outcome.shape[1] + head)
    if len(by_event):
        term += item(by_event, j)
    return term


@inlined
def _riffle(square: Any, out: Any) -> None:
    """Four of these transpose sixteen vectors."""
    for n in range(LANES // 2):
        first, second = load(square, n * LANES), load(square, (n + LANES // 2) * LANES)
        store(out, 2 * n * LANES, zip_low(first, second))
        store(out, (2 * n + 1) * LANES, zip_high(first, second))


@lean
def gather(scan: Scan, terms: Terms, low: int, high: int, blocks: Blocks) -> None:
    """Make the blocks of events `low:high` that are not held. The last event fills the last one."""
    words, bounds, count = scan.keys.words, scan.keys.bounds, scan.keys.word_count
    slots, last, (outcomes, by_outcome, by_event) = scan.slots, len(scan.slots) - 1, terms[4:]
    (vectors, held), square, other = blocks, registers(_SQUARE), registers(_SQUARE)
    out = vectors.reshape(-1)
    for block in range(low // LANES, high // LANES):
        if held[block % KEPT] == block:
            continue
        held[block % KEPT], first, at = block, block * LANES, block % KEPT * vectors.shape[1]
        after = at + constant(count) * LANES
        for word in range(0, constant(count), LANES):
            left = constant(count) - word
            for n in range(LANES):
                slot = item(slots, min(first + n, last))
                store(square, n * LANES, load_first(words, slot * constant(count) + word, left))
                if word == 0:  # between the loads, prefetches gain more than in a burst
                    ahead = item(slots, min(first + n + _AHEAD, last))
                    fetch(words, ahead, count)
                    prefetch(bounds, ahead * BOUNDS)
                    for bound in (SCALE, RADIUS):
                        value = item(bounds, slot * BOUNDS + bound)
                        out[np.uint64(after + bound * LANES + n)] = value
            for _ in range(2):
                _riffle(square, other)
                _riffle(other, square)
            for n in range(LANES):
                if n < left:
                    store(out, at + (word + n) * LANES, load(square, n * LANES))
        for head in range(scan.heads):
            for n in range(LANES):
                term = own_term(outcomes, by_outcome, by_event, min(first + n, last), head)
                out[np.uint64(after + (OWN + head) * LANES + n)] = term
