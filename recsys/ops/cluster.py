"""TWIN-V2's hierarchical k-means. Float32 takes the compiled path, and float64 the reference.

Nothing is random, and a segment's clusters depend on its own vectors alone: not on other
segments, on which rows hold them, or on the number of threads.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from recsys.config.towers import Split as Split
from recsys.ops import Array, cluster_cpu
from recsys.ops.cluster_cpu import GOLDEN, ROUNDS, SAMPLE, TIE

# Into ⌊n^0.3⌋ parts; into two; into two of equal size.


@dataclass(frozen=True)
class Clustering:
    """C clusters of N events, segment by segment."""

    members: Array  # [N] the events by cluster, ascending within each
    bounds: Array  # [C + 1] offsets of the clusters in `members`
    nearest: Array  # [C] the member nearest the centroid, the last among equals
    cosine: Array  # [C] the mean cosine between a member and the centroid


def cluster(
    vectors: Array,  # [U, D]
    slots: Array,  # [N] each event's row of `vectors`
    offsets: Array,  # [S + 1] from 0 to N: no cluster crosses these segments
    gamma: int,
    split: Split = "adaptive",
) -> Clustering:
    """Split each segment by k-means, recursively, until no part holds more than `gamma` events."""
    run = _compiled if vectors.dtype == np.float32 else _reference
    slots, offsets = slots.astype(np.int64), offsets.astype(np.int64)
    return run(np.ascontiguousarray(vectors), slots, offsets, gamma, split)


def k_means(vectors: Array, k: int) -> Array:
    """[n, D] -> [at most k, D] centres: a few of Lloyd's rounds from k-means++, on a sample."""
    if not len(vectors):
        return np.zeros((1, vectors.shape[1]), vectors.dtype)
    if vectors.dtype == np.float32:
        return cluster_cpu.k_means(np.ascontiguousarray(vectors), np.arange(len(vectors)), k)
    count = min(len(vectors), SAMPLE * k)
    sample = vectors[np.arange(count) * len(vectors) // count]
    centres = sample[[count // 2]]
    while len(centres) < k and (gaps := _distances(sample, centres).min(1).cumsum())[-1] > 0:
        pick = gaps.searchsorted(gaps[-1] * (len(centres) * GOLDEN % 1), "right")
        centres = np.vstack([centres, sample[pick]])
    for _ in range(ROUNDS):
        labels = assign(sample, centres)
        for label in np.unique(labels):
            centres[label] = sample[labels == label].mean(0)
    return centres


def assign(vectors: Array, centres: Array) -> Array:
    """[n, D], [k, D] -> [n] the nearest centre."""
    if vectors.dtype != np.float32:
        return _distances(vectors, centres).argmin(1)
    labels = np.zeros(len(vectors), np.int64)
    cluster_cpu.assign(np.ascontiguousarray(vectors), np.arange(len(vectors)), centres, labels)
    return labels


def _distances(vectors: Array, centres: Array) -> Array:
    return np.square(vectors[:, None] - centres).sum(2)


def _split(points: Array, gamma: int, split: Split) -> Array:
    n = len(points)
    centres = k_means(points, max(2, int(n**0.3 + 1e-9)) if split == "adaptive" else 2)
    if split == "balanced":
        lean = _distances(points, centres[[0, -1]]) @ [1, -1]
        return lean.argsort(kind="stable").argsort() >= n // 2
    gaps = _distances(points, points[:1])[:, 0]
    for labels in (assign(points, centres), gaps > gaps.mean()):
        if labels.min() < labels.max():
            return labels
    return np.arange(n) * -(-n // gamma) // n  # repeats of one vector


def _reference(
    vectors: Array, slots: Array, offsets: Array, gamma: int, split: Split
) -> Clustering:
    def divide(events: Array) -> list[Array]:
        if len(events) <= gamma:
            return [events] if len(events) else []
        labels = _split(vectors[slots[events]], gamma, split)
        return [part for label in np.unique(labels) for part in divide(events[labels == label])]

    parts = [part for low, high in pairwise(offsets) for part in divide(np.arange(low, high))]
    nearest, cosine = np.zeros(len(parts), np.int64), np.zeros(len(parts))
    for c, part in enumerate(parts):
        points = vectors[slots[part]]
        centroid = points.mean(0)
        gaps = _distances(points, centroid[None])[:, 0]
        nearest[c] = part[gaps <= gaps.min() * TIE][-1]
        scale = np.linalg.norm(points, axis=1) * np.linalg.norm(centroid)
        cosine[c] = np.divide(
            points @ centroid, scale, out=1.0 * (gaps == 0), where=scale > 0
        ).mean()
    members = np.concatenate([np.zeros(0, np.int64), *parts])
    return Clustering(members, np.cumsum([0, *map(len, parts)]), nearest, cosine)


def _compiled(vectors: Array, slots: Array, offsets: Array, gamma: int, split: Split) -> Clustering:
    members, begins = np.arange(len(slots)), np.zeros(len(slots), bool)
    rule = (gamma, split != "adaptive", split == "balanced")

    def run(segments: Array) -> tuple[Array, Array]:
        cluster_cpu.divide(vectors, slots, segments, *rule, members, begins)
        events = slice(segments[0], segments[-1])
        bounds = np.flatnonzero(np.append(begins[events], True))
        nearest, cosine = np.empty(len(bounds) - 1, np.int64), np.empty(len(bounds) - 1)
        cluster_cpu.describe(vectors, slots[members[events]], bounds, nearest, cosine)
        return members[events][nearest], cosine

    threads = torch.get_num_threads()
    cuts = offsets.searchsorted(np.arange(threads + 1) * len(slots) // threads)
    with ThreadPoolExecutor(threads) as pool:  # the kernels release the interpreter
        results = list(pool.map(run, [offsets[low : high + 1] for low, high in pairwise(cuts)]))
    nearest, cosine = (np.concatenate(parts) for parts in zip(*results, strict=True))
    return Clustering(members, np.flatnonzero(np.append(begins, True)), nearest, cosine)
