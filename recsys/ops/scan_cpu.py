"""The passes of `search_cpu` over a chunk of events: bound every score, sieve, and rescore."""

from typing import Any, NamedTuple

import numpy as np

from recsys.ops import Array
from recsys.ops.coarse_cpu import Coarse
from recsys.ops.kernels import aligned, constant, inlined, item, kernel
from recsys.ops.select_cpu import Best, new_best
from recsys.ops.simd import (
    LANES,
    as_floats,
    fetch,
    greater,
    load,
    load_first,
    load_one,
    lowest_bit,
    maximum,
    prefetch,
    scale_add,
    splat,
    store,
    total,
)

CHUNK = 10_240  # events whose bounds (64 bytes each) fit the second-level cache
_STRIDE = 8  # events scored together: enough independent sums to keep the multipliers busy
_AHEAD = 40  # keys fetched ahead of their use
_NEVER = np.iinfo(np.int64).min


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


class Tile(NamedTuple):
    """A thread's scratch. Event `i` of a chunk is the `i`th newest."""

    query: Array  # see `into_lanes`
    products: Array  # [stride, LANES]
    upper: Array  # [chunk, LANES]
    by_outcome: Array  # [O, LANES]
    by_span: Array  # [chunk, LANES] the rows' terms, which hold for spans of events
    span: Array  # [chunk] each event's
    marks: Array  # [chunk] an event, above a bit for each lane that may want it
    pairs: Array  # [chunk * LANES] event * LANES + lane
    best: Best


@kernel
def new_tile(scan: Scan, terms: Terms, k: int) -> Tile:
    tile = Tile(
        aligned(scan.keys.words.shape[1] + 3, LANES, np.float32),
        aligned(_STRIDE, LANES, np.float32),
        aligned(CHUNK, LANES, np.float32),
        aligned(len(terms.by_outcome), LANES, np.float32),
        aligned(CHUNK, LANES, np.float32),
        np.empty(CHUNK, np.int32),
        np.empty(CHUNK, np.int64),
        np.empty(CHUNK * LANES + 1, np.int32),
        new_best(k, len(scan.slots)),
    )
    tile.query.fill(0)
    for outcome in range(len(terms.by_outcome)):
        for lane in range(LANES):
            tile.by_outcome[outcome, lane] = terms.by_outcome[outcome, lane % scan.heads]
    return tile


@inlined
def _at(slots: Array, j: int) -> int:
    return item(slots, max(j, 0))  # strides overshoot


@inlined
def _multiply(query: Array, keys: Array, count: Any, slots: Array, j: int, out: Any) -> None:
    """`out[n]` = the lanes' products with the words of event `j - n`, for a stride of events."""
    width = constant(count)
    a0, a1 = _at(slots, j) * width, _at(slots, j - 1) * width
    a2, a3 = _at(slots, j - 2) * width, _at(slots, j - 3) * width
    a4, a5 = _at(slots, j - 4) * width, _at(slots, j - 5) * width
    a6, a7 = _at(slots, j - 6) * width, _at(slots, j - 7) * width
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = load(query, width * LANES)
    for d in range(width):
        q = load(query, d * LANES)
        s0, s1 = scale_add(keys, a0 + d, q, s0), scale_add(keys, a1 + d, q, s1)
        s2, s3 = scale_add(keys, a2 + d, q, s2), scale_add(keys, a3 + d, q, s3)
        s4, s5 = scale_add(keys, a4 + d, q, s4), scale_add(keys, a5 + d, q, s5)
        s6, s7 = scale_add(keys, a6 + d, q, s6), scale_add(keys, a7 + d, q, s7)
    for n, sums in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
        store(out, n * LANES, as_floats(keys, sums))


@kernel
def _row_terms(
    scan: Scan, terms: Terms, first: int, last: int, j: int, low: int, out: Array
) -> int:
    """Each lane's age term at event `j`, -inf outside its window; and down to where that holds."""
    heads = scan.heads
    oldest = _NEVER  # an event at this time or before is in another bucket for some row
    out[(last - first) * heads :] = -np.inf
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
def bound(
    scan: Scan, terms: Terms, rows: Any, low: int, high: int, tile: Tile, doubt: float
) -> None:
    """Keep the chunk's upper bounds. Raise the groups' maxima: at full `doubt`, to lower bounds."""
    span, end = 0, high
    while end > low:
        begin = _row_terms(scan, terms, rows[0], rows[1], end - 1, low, tile.by_span[span])
        tile.span[high - end : high - begin] = span
        _bound_span(scan, terms, span, begin, end, high, tile, doubt)
        span, end = span + 1, begin


@kernel
def _bound_span(
    scan: Scan, terms: Terms, span: int, begin: int, end: int, high: int, tile: Tile, doubt: float
) -> None:
    keys, bounds, count = scan.keys.words, scan.keys.bounds, scan.keys.word_count
    slots, outcomes, by_event = scan.slots, terms.outcomes, terms.by_event
    (query, products, upper, by_outcome), maxima = tile[:4], tile.best.maxima
    scale, radius = load(query, query.size - 2 * LANES), load(query, query.size - LANES)
    row_term = load(tile.by_span, span * LANES)
    for newest in range(end - 1, begin - 1, -_STRIDE):
        _multiply(query, keys, count, slots, newest, products)
        for n in range(_STRIDE):
            j, i, bias = newest - n, high - 1 - newest + n, row_term
            if j < begin:
                break
            ahead = _at(slots, j - _AHEAD)
            fetch(keys, ahead, count)
            prefetch(bounds, 2 * ahead)
            if len(outcomes):
                bias = bias + load(by_outcome, item(outcomes, j) * LANES)
            if len(by_event):
                bias = bias + load_one(by_event, j)
            at = 2 * item(slots, j)
            near = load(products, n * LANES) * scale * load_one(bounds, at)
            error = radius * load_one(bounds, at + 1)
            store(upper, i * LANES, near + error + bias)
            group = (i & (len(maxima) - 1)) * LANES
            store(maxima, group, maximum(near - splat(doubt) * error + bias, load(maxima, group)))


@kernel
def sieve(tile: Tile, count: int) -> int:
    """List the pairs whose upper bound passes the floor. Branches here would be unpredictable."""
    upper, marks, pairs, least = tile.upper, tile.marks, tile.pairs, load(tile.best.floor, 0)
    marked = listed = 0
    for i in range(count):
        passed = greater(load(upper, i * LANES), least)
        marks[np.uint64(marked)] = i << LANES | passed
        marked += passed != 0
    for mark in marks[:marked]:
        first, passed = (mark >> LANES) * LANES, mark & ((1 << LANES) - 1)
        while passed:
            for _ in range(4):
                pairs[np.uint64(listed)] = first + lowest_bit(passed | 1 << LANES)
                listed += passed != 0
                passed &= passed - 1
    return listed


@kernel
def rescore(scan: Scan, terms: Terms, row: int, high: int, tile: Tile, listed: int) -> None:
    """Replace the listed pairs' upper bounds by their exact scores."""
    queries, keys, slots, width = scan.queries.exact, scan.keys.exact, scan.slots, scan.keys.width
    upper, by_outcome, by_span, spans, _, pairs = tile[2:8]
    outcomes, by_event, scores = terms.outcomes, terms.by_event, upper.reshape(-1)
    for n in range(listed):
        ahead = item(pairs, min(n + _AHEAD, listed - 1)) // LANES
        fetch(keys, item(slots, high - 1 - ahead), width)
        pair = item(pairs, n)
        i, lane = pair // LANES, pair % LANES
        j, sums = high - 1 - i, splat(0)
        query, key = (row * scan.heads + lane) * constant(width), item(slots, j) * constant(width)
        for d in range(0, constant(width), LANES):
            left = constant(width) - d
            sums = sums + load_first(queries, query + d, left) * load_first(keys, key + d, left)
        bias = item(by_span, item(spans, i) * LANES + lane)  # summed as for the bounds
        if len(outcomes):
            bias += item(by_outcome, item(outcomes, j) * LANES + lane)
        if len(by_event):
            bias += item(by_event, j)
        scores[np.uint64(pair)] = total(sums) + bias
