"""Cross-entropy against items that all rows share."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit, prange
from torch import Tensor

from recsys.ops import Array
from recsys.ops.dense import linear, matmul
from recsys.ops.paths import path_of
from recsys.ops.simd import parallel_kernel, threads

_LOG2_E = np.float32(np.log2(np.e))
_POWER_OF_2 = tuple(np.float32(np.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


def shared_softmax_loss(queries: Tensor, keys: Tensor, own: Tensor, column: Tensor) -> Tensor:
    """[R]: -log softmax of each row's `own` score [R], among its scores of `keys` [M, D].

    `column` [R] is the key that is the row's own item, and so no negative; M if there is none.
    """
    return _Loss.apply(queries, F.pad(keys, (0, 0, 0, 1)), own, column)


class _Loss(torch.autograd.Function):
    """Autograd's version makes six passes over the scores, which cost as much as the products."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, own: Tensor, column: Tensor) -> Tensor:
        scores = linear(queries, keys)  # in bfloat16 under autocast
        scores.scatter_(1, column[:, None], -torch.inf)
        scores[:, -1] = own
        weights = _softmax(scores)
        likelihood = weights[:, -1].to(own.dtype)
        ctx.save_for_backward(queries, keys, weights, likelihood)
        return -likelihood.clamp(min=torch.finfo(own.dtype).tiny).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, weights, likelihood = ctx.saved_tensors
        of_queries = grad[:, None] * matmul(weights, keys.to(weights.dtype))
        of_keys = matmul((grad[:, None] * queries).to(weights.dtype).T, weights).T
        return of_queries, of_keys.to(keys.dtype), grad * (likelihood - 1), None


def _softmax(scores: Tensor) -> Tensor:
    """Of each row. It may overwrite `scores`."""
    if path_of(scores) != "numba":
        return scores.softmax(1)
    threads()
    _softmax_rows(scores.numpy(), scores.amax(1).numpy())
    return scores


@parallel_kernel
def _softmax_rows(scores: Array, tops: Array) -> None:
    for r in prange(len(scores)):
        _softmax_row(scores[r], tops[r])


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _softmax_row(row: Array, top: float) -> None:
    """e^x is 2^whole, set as bits, times 2^rest, by its series: a loop that LLVM vectorises."""
    total = np.float32(0)
    for j in range(len(row)):
        power = (row[j] - top) * _LOG2_E
        power = np.float32(-100) if power < -100 else power
        whole, value = np.rint(power), np.float32(0)
        for term in _POWER_OF_2:
            value = value * (power - whole) + term
        row[j] = value * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
        total += row[j]
    row *= np.float32(1) / total
