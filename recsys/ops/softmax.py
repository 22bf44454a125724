"""Cross-entropy against items that all rows share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def shared_softmax_loss(queries: Tensor, keys: Tensor, own: Tensor, column: Tensor) -> Tensor:
    """[R]: -log softmax of each row's `own` score [R], among its scores of `keys` [M, D].

    `column` [R] is the key that is the row's own item, and so no negative; M if there is none.
    """
    return _Loss.apply(queries, F.pad(keys, (0, 0, 0, 1)), own, column)


class _Loss(torch.autograd.Function):
    """Autograd's version makes six passes over the scores, which cost as much as the products."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, own: Tensor, column: Tensor) -> Tensor:
        scores = queries @ keys.T  # in bfloat16 under autocast
        scores.scatter_(1, column[:, None], -torch.inf)
        scores[:, -1] = own
        weights = scores.softmax(1)
        likelihood = weights[:, -1].to(own.dtype)
        ctx.save_for_backward(queries, keys, weights, likelihood)
        return -likelihood.clamp(min=torch.finfo(own.dtype).tiny).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, weights, likelihood = ctx.saved_tensors
        of_queries = grad[:, None] * (weights @ keys.to(weights.dtype))
        of_keys = weights.T @ (grad[:, None] * queries).to(weights.dtype)
        return of_queries, of_keys.to(keys.dtype), grad * (likelihood - 1), None
