"""The compiled kernels of `attention`. A row's events are read from memory once, padding never.

Scores and weights are [R, H, K rounded up to whole lanes].
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.indexed_cpu import add_dot, add_scaled, fetch_ahead, read, write, zero
from recsys.ops.kernels import constant, item, kernel, parallel_kernel
from recsys.ops.simd import LANES, largest, load, load_one, maximum, registers, splat, store, total
from recsys.ops.simd_math import exp


class Events(NamedTuple):
    """Event k of row r is `left[left_index[r, k]]` joined with `right[right_index[r, k]]`."""

    left: Array
    left_index: Array  # -1 is padding
    left_width: Any  # `fixed`
    right: Array
    right_index: Array
    right_width: Any


@kernel
def _score(events: Events, vectors: Array, r: int, padding: float, out: Array) -> None:
    """`out[r, h, k]` = `vectors[r, h]` · event k."""
    left, left_index, left_width, right, right_index, right_width = events
    heads, count, first = vectors.shape[1], left_index.shape[1], r * left_index.shape[1]
    for_left, for_right = registers(left_width), registers(right_width)
    for h in range(heads):
        at, scores = (r * heads + h) * vectors.shape[2], out[r, h]
        read(vectors, at, left_width, for_left)
        read(vectors, at + constant(left_width), right_width, for_right)
        for c in range(0, len(scores), LANES):
            store(scores, c, splat(padding))
        for k in range(count):
            if h == 0:
                fetch_ahead(left, left_index, first + k, left_width)
            row, other = item(left_index, first + k), item(right_index, first + k)
            if row >= 0:
                sums = add_dot(for_left, left, row, left_width, splat(0))
                sums = add_dot(for_right, right, other, right_width, sums)
                scores[np.uint64(k)] = total(sums)


@kernel
def _pool(events: Events, weights: Array, r: int, out: Array) -> None:
    """`out[r, h]` = Σ_k `weights[r, h, k]` * event k."""
    left, left_index, left_width, right, right_index, right_width = events
    count, (_, heads, width) = left_index.shape[1], out.shape
    for head in range(r * heads, (r + 1) * heads):
        of_left, of_right = registers(left_width), registers(right_width)
        zero(of_left, left_width)
        zero(of_right, right_width)
        for k in range(count):
            row, other = item(left_index, r * count + k), item(right_index, r * count + k)
            if row >= 0:
                weight = load_one(weights, head * weights.shape[2] + k)
                add_scaled(weight, left, row * constant(left_width), left_width, of_left)
                add_scaled(weight, right, other * constant(right_width), right_width, of_right)
        write(out, head * width, left_width, of_left)
        write(out, head * width + constant(left_width), right_width, of_right)


@kernel
def _softmax(scores: Array, bias: Array, r: int) -> None:
    """In place, of `scores[r] + bias[r]`. Where all are -inf the weights are zero."""
    _, heads, count = scores.shape
    for first in range(r * heads * count, (r + 1) * heads * count, count):
        most, sums = splat(np.finfo(np.float32).min), splat(0)
        for c in range(0, count, LANES):
            value = load(scores, first + c)
            if len(bias):
                value = value + load(bias, r * count + c)
                store(scores, first + c, value)
            most = maximum(value, most)
        most = splat(largest(most))
        for at in range(first, first + count, LANES):
            value = exp(load(scores, at) - most)
            store(scores, at, value)
            sums = sums + value
        share = splat(np.float32(1) / max(total(sums), np.float32(0.5)))  # a sum is 0 or above 1
        for at in range(first, first + count, LANES):
            store(scores, at, load(scores, at) * share)


@kernel
def _through_softmax(weights: Array, grad: Array, r: int) -> None:
    """Turn the weights' gradient `grad[r]` into the scores'."""
    _, heads, count = grad.shape
    for first in range(r * heads * count, (r + 1) * heads * count, count):
        sums = splat(0)
        for at in range(first, first + count, LANES):
            sums = sums + load(weights, at) * load(grad, at)
        mean = splat(total(sums))
        for at in range(first, first + count, LANES):
            store(grad, at, load(weights, at) * (load(grad, at) - mean))


@parallel_kernel
def forward(events: Events, queries: Array, bias: Array, weights: Array, pooled: Array) -> None:
    for row in prange(len(queries)):
        r = np.int64(row)
        _score(events, queries, r, -np.inf, weights)
        _softmax(weights, bias, r)
        _pool(events, weights, r, pooled)


@parallel_kernel
def backward(
    events: Events, weights: Array, of_pooled: Array, of_scores: Array, of_queries: Array
) -> None:
    for row in prange(len(weights)):
        r = np.int64(row)
        _score(events, of_pooled, r, 0.0, of_scores)
        _through_softmax(weights, of_scores, r)
        _pool(events, of_scores, r, of_queries)
