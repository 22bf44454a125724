"""The kernels of `cluster.py`, whose reference functions say the same in plain NumPy.

`vectors` [U, D] is contiguous float32 and is never copied: points are rows of it.
"""

import numpy as np

from recsys.ops import Array
from recsys.ops.kernels import kernel
from recsys.ops.simd import LANES, load, scale_add, splat, store, total

SAMPLE = 64  # points for each centre that k-means is fitted on
ROUNDS = 8
GOLDEN = (5**0.5 - 1) / 2  # its multiples stand in for k-means++'s random draws
TIE = 1 + 1e-4  # both members of a pair are nearest its centroid: rounding must not choose
_TILE = 8  # points scored at once, which fills the multipliers' pipelines


@kernel
def _distance(a: Array, i: int, b: Array, j: int) -> float:
    """The squared distance from `a[i]` to `b[j]`, exactly 0 between equals."""
    width = a.shape[1]
    whole, squares = width - width % LANES, splat(0)
    for d in range(0, whole, LANES):
        gap = load(a, i * width + d) + splat(-1) * load(b, j * width + d)
        squares = squares + gap * gap
    result = total(squares)
    for d in range(whole, width):
        result += (a[i, d] - b[j, d]) ** 2
    return result


@kernel
def _add(to: Array, i: int, source: Array, j: int) -> None:
    """`to[i] += source[j]`."""
    width = to.shape[1]
    whole = width - width % LANES
    for d in range(0, whole, LANES):
        store(to, i * width + d, load(to, i * width + d) + load(source, j * width + d))
    for d in range(whole, width):
        to[i, d] += source[j, d]


@kernel
def assign(vectors: Array, points: Array, centres: Array, labels: Array) -> int:
    """Set each point's label to its nearest centre, and count the changes. A lane is a centre."""
    k, width = centres.shape
    groups, last = (k + LANES - 1) // LANES, len(points) - 1
    lanes = np.zeros((groups, width + 1, LANES), np.float32)  # the last row is -|centre|² / 2
    for c in range(k):
        for d in range(width):
            lanes[c // LANES, d, c % LANES] = centres[c, d]
            lanes[c // LANES, width, c % LANES] -= centres[c, d] ** 2 / 2
    scores, at = np.empty((_TILE, groups * LANES), np.float32), np.empty(_TILE, np.int64)
    changes = 0
    for first in range(0, len(points), _TILE):
        for t in range(_TILE):
            at[t] = points[min(first + t, last)] * width
        p0, p1, p2, p3, p4, p5, p6, p7 = at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]
        for group in range(groups):
            base = group * (width + 1) * LANES
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = load(lanes, base + width * LANES)
            for d in range(width):
                row = load(lanes, base + d * LANES)
                s0, s1 = scale_add(vectors, p0 + d, row, s0), scale_add(vectors, p1 + d, row, s1)
                s2, s3 = scale_add(vectors, p2 + d, row, s2), scale_add(vectors, p3 + d, row, s3)
                s4, s5 = scale_add(vectors, p4 + d, row, s4), scale_add(vectors, p5 + d, row, s5)
                s6, s7 = scale_add(vectors, p6 + d, row, s6), scale_add(vectors, p7 + d, row, s7)
            for t, score in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                store(scores, (t * groups + group) * LANES, score)
        for t in range(min(_TILE, len(points) - first)):
            best, highest = 0, scores[t, 0]
            for c in range(1, k):
                best = c if scores[t, c] > highest else best
                highest = max(highest, scores[t, c])
            changes += labels[first + t] != best
            labels[first + t] = best
    return changes


@kernel
def _seed(vectors: Array, points: Array, k: int) -> Array:
    """k-means++: each centre is drawn by squared distance to those before it."""
    centres = np.zeros((k, vectors.shape[1]), np.float32)
    gaps, pick = np.empty(len(points), np.float32), len(points) // 2
    for c in range(k):
        _add(centres, c, vectors, points[pick])
        if c == k - 1:
            break
        left = 0.0
        for i in range(len(points)):
            gap = _distance(vectors, points[i], centres, c)
            gaps[i] = min(gaps[i], gap) if c else gap
            left += gaps[i]
        if not left > 0:
            return centres[: c + 1]
        left, pick = left * ((c + 1) * GOLDEN % 1), 0
        while left >= gaps[pick] and pick < len(points) - 1:
            left -= gaps[pick]
            pick += 1
    return centres


@kernel
def k_means(vectors: Array, points: Array, k: int) -> Array:
    sample = np.empty(min(len(points), SAMPLE * k), np.int64)
    for i in range(len(sample)):
        sample[i] = points[i * len(points) // len(sample)]
    centres, labels = _seed(vectors, sample, k), np.full(len(sample), -1, np.int64)
    for _ in range(ROUNDS):
        if not assign(vectors, sample, centres, labels):
            break
        sums, counts = np.zeros(centres.shape, np.float32), np.zeros(len(centres), np.float32)
        for i in range(len(sample)):
            _add(sums, labels[i], vectors, sample[i])
            counts[labels[i]] += 1
        for c in range(len(centres)):
            if counts[c]:
                for d in range(centres.shape[1]):
                    centres[c, d] = sums[c, d] / counts[c]
    return centres


@kernel
def _halve(vectors: Array, points: Array, centres: Array, labels: Array) -> None:
    """The half that leans most to the first centre, and the rest."""
    lean = np.empty(len(points), np.float32)
    for i in range(len(points)):
        lean[i] = _distance(vectors, points[i], centres, 0)
        lean[i] -= _distance(vectors, points[i], centres, len(centres) - 1)
    for place, i in enumerate(np.argsort(lean, kind="mergesort")):
        labels[i] = place >= len(points) // 2


@kernel
def _force(vectors: Array, points: Array, gamma: int, labels: Array) -> None:
    """Split what k-means could not: far points from near ones, or else repeats into equal runs."""
    n, mean, far = len(points), 0.0, 0
    for i in range(n):
        mean += _distance(vectors, points[i], vectors, points[0]) / n
    for i in range(n):
        labels[i] = _distance(vectors, points[i], vectors, points[0]) > mean
        far += labels[i]
    if not far:
        for i in range(n):
            labels[i] = i * ((n + gamma - 1) // gamma) // n


@kernel
def _split(vectors: Array, points: Array, gamma: int, binary: bool, balanced: bool) -> Array:
    centres = k_means(vectors, points, 2 if binary else max(2, int(len(points) ** 0.3 + 1e-9)))
    labels = np.zeros(len(points), np.int64)
    if balanced:
        _halve(vectors, points, centres, labels)
    else:
        assign(vectors, points, centres, labels)
    if labels.min() == labels.max():
        _force(vectors, points, gamma, labels)
    return labels


@kernel
def divide(
    vectors: Array,
    slots: Array,
    offsets: Array,
    gamma: int,
    binary: bool,
    balanced: bool,
    members: Array,
    begins: Array,
) -> None:
    """Sort each segment of `members` by cluster, and mark in `begins` where each one begins."""
    for segment in range(len(offsets) - 1):
        low, end = offsets[segment], offsets[segment + 1]
        while low < end:  # depth first: split the first unfinished part until it is small
            begins[low], high = True, low + 1
            while high < end and not begins[high]:
                high += 1
            if high - low <= gamma:
                low = high
                continue
            part, points = members[low:high].copy(), np.empty(high - low, np.int64)
            for i in range(len(part)):
                points[i] = slots[part[i]]
            labels = _split(vectors, points, gamma, binary, balanced)
            counts = np.zeros(labels.max() + 1, np.int64)
            for label in labels:
                counts[label] += 1
            stop = high
            for label in range(len(counts) - 1, -1, -1):  # counts become places
                stop -= counts[label]
                begins[stop if counts[label] else low] = True
                counts[label] = stop
            for i in range(len(part)):
                members[counts[labels[i]]] = part[i]
                counts[labels[i]] += 1


@kernel
def describe(vectors: Array, points: Array, bounds: Array, nearest: Array, cosine: Array) -> None:
    """For each cluster `bounds[c]:bounds[c + 1]` of the points; `nearest` is a place in them."""
    both = np.zeros((2, vectors.shape[1]), np.float32)  # the centroid and the origin
    for c in range(len(nearest)):
        low, high = bounds[c], bounds[c + 1]
        both[0] = 0
        for i in range(low, high):
            _add(both, 0, vectors, points[i])
        for d in range(both.shape[1]):
            both[0, d] /= np.float32(high - low)
        least, similarity, centroid = np.inf, 0.0, _distance(both, 0, both, 1)
        nearest[c] = high - 1
        for i in range(low, high):
            gap = _distance(vectors, points[i], both, 0)
            own = _distance(vectors, points[i], both, 1)
            if gap <= least * TIE:
                nearest[c], least = i, min(least, gap)
            scale = 2 * np.sqrt(np.float64(own) * centroid)
            similarity += (own + centroid - gap) / scale if scale else 1.0 * (gap == 0)
        cosine[c] = similarity / (high - low)
