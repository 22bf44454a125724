"""The passes of `search_cpu` over a chunk of events: bound every score, sieve, and rescore."""

from typing import Any, NamedTuple

import numpy as np

from recsys.ops import Array
from recsys.ops.blocks_cpu import KEPT, OWN, Blocks, Scan, Terms, own_term
from recsys.ops.coarse_cpu import BOUNDS, RADIUS, SCALE, START
from recsys.ops.indexed_cpu import add_dot, read
from recsys.ops.kernels import aligned, constant, fixed, inlined, item, kernel, lean
from recsys.ops.simd import (
    LANES,
    as_floats,
    fetch,
    greater,
    highest_bit,
    if_first,
    load,
    load_one,
    raise_to,
    registers,
    scale_add,
    splat,
    store,
    total,
)

CHUNK = 10_240  # events; a pass's bounds then stay in the second-level cache
ALIGNED = 4 * LANES  # a chunk begins and ends at multiples of this: a word of the sieve's bits
PASS = 8  # queries that go over a chunk together
_BLOCKS = 2  # multiplied together: with a pass's queries, their sums fill half the registers
_STRIDE = _BLOCKS * LANES
_SUMS = fixed(PASS * _STRIDE)
_ROOM = CHUNK + LANES  # rows that lie whole pages apart would compete for the cache
_AHEAD = 12  # keys fetched ahead of their use
assert CHUNK <= KEPT * LANES and KEPT % _BLOCKS == 0  # a chunk's blocks are all held, side by side
_NEVER = np.iinfo(np.int64).max


class Part(NamedTuple):
    """What a pass scores: the queries `first:first + size`, with the events `low:high`."""

    first: int
    size: int
    low: int
    high: int


class Pass(NamedTuple):
    """A thread's scratch, for each query of a pass. A chunk's events stand oldest first."""

    words: Array  # [PASS, words]
    bounds: Array  # [PASS, 3]
    head: Array  # [PASS]
    by_span: Array  # [chunk, PASS] the rows' terms, which hold for spans of events
    span_of: Array  # [chunk] each event's
    row_terms: Array  # [PASS, stride] the same, for the events in hand
    upper: Array  # [PASS, chunk]
    marks: Array  # [chunk / ALIGNED] a bit for each event that passes the sieve
    firsts: Array  # [chunk / ALIGNED] the position of each mark's lowest bit
    listed: Array  # [PASS, chunk] the positions that pass, the newest first
    scores: Array  # [PASS, chunk] theirs
    counts: Array  # [PASS] of those


@kernel
def new_pass(scan: Scan) -> Pass:
    """The lists have room to spare, since the sieve writes an entry before it counts it."""
    return Pass(
        np.zeros((PASS, scan.queries.words.shape[1]), scan.queries.words.dtype),
        np.zeros((PASS, BOUNDS), np.float32),
        np.zeros(PASS, np.int64),
        np.empty((CHUNK, PASS), np.float32),
        np.empty(CHUNK, np.int32),
        aligned(PASS, _STRIDE, np.float32),
        aligned(PASS, _ROOM, np.float32),
        np.empty(CHUNK // ALIGNED + 1, np.int64),
        np.empty(CHUNK // ALIGNED + 1, np.int64),
        np.empty((PASS, _ROOM), np.int32),
        np.empty((PASS, _ROOM), np.float32),
        np.empty(PASS, np.int64),
    )


@lean
def _row_terms(
    scan: Scan, terms: Terms, first: int, count: int, j: int, high: int, out: Array
) -> int:
    """Each query's age term at event `j`, -inf outside its window; and up to where that holds."""
    heads, start, stop, (now, times, edges, by_age) = scan.heads, scan.start, scan.stop, terms[:4]
    newest = _NEVER  # an event after this time is in another bucket for some row
    for r in range(first // heads, (first + count - 1) // heads + 1):
        inside = start[r] <= j < stop[r]
        bucket = 0
        if inside:
            high = min(high, stop[r])
            for edge in range(len(edges)):
                bucket += item(now, r) - item(times, j) >= item(edges, edge)
            if bucket:
                newest = min(newest, now[r] - edges[bucket - 1])
        elif j < start[r]:
            high = min(high, start[r])
        for query in range(max(r * heads, first), min((r + 1) * heads, first + count)):
            out[query - first] = by_age[bucket, query - r * heads] if inside else -np.inf
    out[count:] = -np.inf
    while newest != _NEVER and j + 1 < high:
        middle = (j + high) // 2
        j, high = (j, middle) if item(times, middle) > newest else (middle, high)
    return high


@inlined
def _multiply(words: Array, bounds: Array, width: Any, vectors: Array, at: int, sums: Any) -> None:
    """The products of a pass's queries with the blocks from `at`: `sums` is [PASS, stride]."""
    for q in range(PASS):
        for b in range(_BLOCKS):
            store(sums, q * _STRIDE + b * LANES, load_one(bounds, q * BOUNDS + START))
    for word in range(constant(width)):
        for q in range(PASS):
            for b in range(_BLOCKS):
                keys = load(vectors, at + b * vectors.shape[1] + word * LANES)
                place, factor = q * _STRIDE + b * LANES, q * constant(width) + word
                store(sums, place, scale_add(words, factor, keys, load(sums, place)))


@inlined
def _spread(by_span: Array, span: int, first: int, out: Array) -> None:
    """Give the events of a stride, from its `first` on, the terms of a span."""
    for q in range(PASS):
        for at in range(0, _STRIDE, LANES):
            term, earlier = load_one(by_span, span * PASS + q), load(out, q * _STRIDE + at)
            store(out, q * _STRIDE + at, if_first(first - at, earlier, term))


@lean
def begin_pass(scan: Scan, part: Part, mine: Pass) -> None:
    first = part.first
    for q in range(part.size):
        mine.head[q] = (first + q) % scan.heads
        for word in range(mine.words.shape[1]):
            mine.words[q, word] = scan.queries.words[first + q, word]
        for column in range(BOUNDS):
            mine.bounds[q, column] = scan.queries.bounds[first + q, column]


@lean
def bound(
    scan: Scan, terms: Terms, blocks: Blocks, part: Part, doubt: float, mine: Pass, maxima: Array
) -> None:
    """Keep the chunk's upper bounds. Raise the groups' maxima: at full `doubt`, to lower bounds."""
    first, count, low, high = part
    words, bounds, head, by_span, span_of, row_terms, upper = mine[:7]
    vectors, width, sums = blocks.vectors, scan.keys.word_count, registers(_SUMS)
    span, begin, end, groups = -1, low, low, maxima.shape[1]
    for j in range(low, high, _STRIDE):
        # The last stride's terms still hold if it and this one lie in one span.
        filled = j + _STRIDE if begin <= j - _STRIDE and j + _STRIDE <= end else j
        while filled < j + _STRIDE:
            if end <= filled:
                span, begin = span + 1, end
                end = _row_terms(scan, terms, first, count, begin, high, by_span[span])
                span_of[begin - low : end - low] = span
            _spread(by_span, span, begin - j, row_terms)
            filled = end
        block = j // LANES % KEPT * vectors.shape[1]
        _multiply(words, bounds, width, vectors, block, sums)
        for q in range(PASS):
            scale = load_one(bounds, q * BOUNDS + SCALE)
            radius = load_one(bounds, q * BOUNDS + RADIUS)
            own = (OWN + item(head, q)) * LANES
            for b in range(_BLOCKS):
                at = block + b * vectors.shape[1] + constant(width) * LANES
                place, event = q * _STRIDE + b * LANES, j + b * LANES
                near = as_floats(words, load(sums, place)) * load(vectors, at + SCALE * LANES)
                near, error = near * scale, radius * load(vectors, at + RADIUS * LANES)
                bias = load(row_terms, place) + load(vectors, at + own)
                store(upper, q * _ROOM + event - low, near + error + bias)
                likely = near - splat(doubt) * error + bias
                raise_to(maxima, q * groups + (event & (groups - 1)), likely)


@lean
def sieve(part: Part, q: int, floor: float, mine: Pass) -> None:
    """List the events whose upper bound passes the floor. Branches here would be unpredictable."""
    upper, marks, firsts, listed = mine.upper[q], mine.marks, mine.firsts, mine.listed[q]
    marked = count = 0
    for i in range(0, part.high - part.low, ALIGNED):
        passed = 0
        for at in range(0, ALIGNED, LANES):
            passed |= greater(load(upper, i + at), splat(floor)) << at
        marks[np.uint64(marked)], firsts[np.uint64(marked)] = passed, part.low + i
        marked += passed != 0
    for n in range(marked - 1, -1, -1):
        passed, first = item(marks, n), item(firsts, n)
        while passed:
            for _ in range(3):  # as many as nearly any mark has; a spare turn adds nothing
                bit = highest_bit(passed | 1)
                listed[np.uint64(count)] = first + bit
                count += passed != 0
                passed &= ~(1 << bit)
    mine.counts[q] = count


@lean
def rescore(scan: Scan, terms: Terms, part: Part, q: int, mine: Pass) -> None:
    """Score the events that are listed for a pass's query exactly."""
    keys, slots, width, low = scan.keys.exact, scan.slots, scan.keys.width, part.low
    listed, scores, count, head = mine.listed[q], mine.scores[q], mine.counts[q], mine.head[q]
    by_span, span_of, (outcomes, by_outcome, by_event) = mine.by_span, mine.span_of, terms[4:]
    if not scan.keys.rounded:  # the bounds are the scores
        for n in range(count):
            scores[n] = mine.upper[q, listed[n] - low]
        return
    vector = registers(width)
    read(scan.queries.exact, (part.first + q) * constant(width), width, vector)
    for n in range(min(_AHEAD, count)):
        fetch(keys, item(slots, item(listed, n)), width)
    for n in range(count):
        fetch(keys, item(slots, item(listed, min(n + _AHEAD, count - 1))), width)
        j = item(listed, n)
        bias = item(by_span, item(span_of, j - low) * PASS + q)  # summed as for the bounds
        bias += own_term(outcomes, by_outcome, by_event, j, head)
        scores[np.uint64(n)] = total(add_dot(vector, keys, item(slots, j), width, splat(0))) + bias
