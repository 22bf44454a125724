"""Softmax attention over events that are each a row of one table joined with a row of another."""

from typing import Any

import torch
from torch import Tensor

from recsys.ops import attention_cpu
from recsys.ops.indexed import check_rows, dot, masked_softmax, pool, spread
from recsys.ops.kernels import arrays, fixed, threads
from recsys.ops.paths import path_of
from recsys.ops.simd import LANES, in_lanes

Rows = tuple[Tensor, Tensor]  # a table [U, width], and each event's row there [R, K]


def attend(
    queries: Tensor, left: Rows, right: Rows, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The pooled events [R, H, D + E] and their weights [R, H, K], which carry no gradient.

    `queries` are [R, H, D + E]. `bias` [R, K] is a constant added to the scores. Padding is -1 in
    both indexes, and gets no weight, also where there is nothing else.
    """
    widths = [left[0].shape[1], right[0].shape[1]]
    if path_of(left[0]) == "numba":
        shapes = [list(tensor.shape) for tensor in (queries, *left, *right)]
        if shapes[0][::2] != [len(left[1]), sum(widths)] or shapes[2] != shapes[4]:
            raise ValueError(f"the shapes {shapes} do not fit")
        check_rows(*left)
        check_rows(*right)
        given = queries.float(), left[0], left[1].long(), right[0].float(), right[1].long()
        return _Attend.apply(*given, bias)
    for_left, for_right = queries.split(widths, -1)
    scores = dot(for_left, *left) + dot(for_right, *right)
    if bias is not None:
        scores = scores + bias.detach()[:, None]
    weights = masked_softmax(scores, left[1][:, None] >= 0)
    return torch.cat([pool(weights, *left), pool(weights, *right)], -1), weights.detach()


def _events(left: Tensor, left_index: Tensor, right: Tensor, index: Tensor) -> attention_cpu.Events:
    halves = (left, left_index), (right, index)
    return attention_cpu.Events(
        *(part for half in halves for part in (*arrays(*half), fixed(half[0].shape[1])))
    )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
        *events, bias = given
        count = events[1].shape[1]
        bias = torch.empty(0, 0) if bias is None else in_lanes(bias.float().expand_as(events[1]))
        weights = torch.empty(*queries.shape[:2], count + -count % LANES)
        pooled = torch.empty(queries.shape)
        threads()
        attention_cpu.forward(_events(*events), *arrays(queries, bias, weights, pooled))
        ctx.save_for_backward(queries, weights, *events)
        ctx.mark_non_differentiable(shown := weights[..., :count])
        ctx.set_materialize_grads(False)
        return pooled, shown

    @staticmethod
    def backward(ctx: Any, of_pooled: Tensor, _: None) -> tuple[Tensor | None, ...]:
        queries, weights, *events = ctx.saved_tensors
        of_scores, of_queries = torch.empty_like(weights), torch.empty(queries.shape)
        threads()
        attention_cpu.backward(_events(*events), *arrays(weights, of_pooled, of_scores, of_queries))

        # An event is both a value and a key. One pass over a table adds both gradients.
        factors = torch.cat([weights, of_scores], 1)
        gradients: list[Tensor | None] = [of_queries]
        halves = events[:2], events[2:]
        widths = [table.shape[1] for table, _ in halves]
        parts = zip(halves, of_pooled.split(widths, -1), queries.split(widths, -1), strict=True)
        for (table, index), *vectors in parts:
            of_table = None
            if table.requires_grad:
                of_table = spread(factors, torch.cat(vectors, 1), index, table, "numba")
            gradients += [of_table, None]
        return *gradients, None
