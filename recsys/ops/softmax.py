"""Cross-entropy against items that all rows share."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from recsys.ops import Array
from recsys.ops.dense import linear, matmul
from recsys.ops.kernels import parallel_kernel, threads
from recsys.ops.paths import path_of
from recsys.ops.simd import LANES, largest, load, maximum, splat, store, total
from recsys.ops.simd_math import exp


def shared_softmax_loss(queries: Tensor, keys: Tensor, own: Tensor, column: Tensor) -> Tensor:
    """[R]: -log softmax of each row's `own` score [R], among its scores of `keys` [M, D].

    `column` [R] is the key that is the row's own item, and so no negative; M if there is none.
    """
    return _Loss.apply(queries, keys, own, column)


class _Loss(torch.autograd.Function):
    """Autograd's version makes six passes over the scores, which cost as much as the products."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, own: Tensor, column: Tensor) -> Tensor:
        count = len(keys)
        keys = F.pad(keys, (0, 0, 0, LANES - count % LANES))  # a column for `own`, and whole lanes
        scores = linear(queries, keys)  # in bfloat16 under autocast
        scores.scatter_(1, column[:, None], -torch.inf)
        scores[:, count], scores[:, count + 1 :] = own, -torch.inf
        weights = _softmax(scores)
        likelihood = weights[:, count].to(own.dtype)
        ctx.save_for_backward(queries, keys, weights, likelihood)
        ctx.count = count
        return -likelihood.clamp(min=torch.finfo(own.dtype).tiny).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, weights, likelihood = ctx.saved_tensors
        of_queries = grad[:, None] * matmul(weights, keys.to(weights.dtype))
        of_keys = matmul((grad[:, None] * queries).to(weights.dtype).T, weights).T
        return of_queries, of_keys[: ctx.count].to(keys.dtype), grad * (likelihood - 1), None


def _softmax(scores: Tensor) -> Tensor:
    """Of each row. It may overwrite `scores`."""
    if path_of(scores) != "numba":
        return scores.softmax(1)
    threads()
    _softmax_rows(scores.numpy())
    return scores


@parallel_kernel
def _softmax_rows(scores: Array) -> None:
    rows, count = scores.shape
    for r in prange(rows):
        first = np.int64(r) * count
        top, sums = load(scores, first), splat(0)
        for at in range(first, first + count, LANES):
            top = maximum(top, load(scores, at))
        top = splat(largest(top))
        for at in range(first, first + count, LANES):
            powers = exp(load(scores, at) - top)
            sums = sums + powers
            store(scores, at, powers)
        scale = splat(1 / total(sums))
        for at in range(first, first + count, LANES):
            store(scores, at, load(scores, at) * scale)
