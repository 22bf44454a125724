"""An MLP's score for each row of a window, without a vector for every window and row.

Shapes: as in `windows`, and H hidden units.
"""

from typing import Any

import torch
from numba import prange
from torch import Tensor

from recsys.ops import Array
from recsys.ops.indexed import gather
from recsys.ops.kernels import kernel, parallel_kernel
from recsys.ops.paths import path_of
from recsys.ops.simd import LANES, if_greater, in_lanes, load, splat, store, total
from recsys.ops.simd_math import add_product, scratch
from recsys.ops.windows import Windows, in_whole_lanes, launch

_CHUNK = 64  # rows of a window at a time, to stay in the first cache


def activate(
    table: Tensor,  # [M, D]
    windows: Windows,
    queries: Tensor,  # [R, D]
    layer: Tensor,  # [2, D, H]
    bias: Tensor,  # [R, H]
    last: Tensor,  # [H]
) -> Tensor:
    """[R, T]: ReLU(e layer[0] + (e * q) layer[1] + bias)·last for each row e; zero at padding."""
    if path_of(table) == "numba":
        table, queries, bias, last = (in_lanes(t.float()) for t in (table, queries, bias, last))
        return _Activate.apply(windows, table, queries, in_whole_lanes(layer), bias, last)
    index = windows.index(table.device)
    weight = torch.addcmul(layer[0], queries[:, :, None], layer[1])
    hidden = torch.baddbmm(bias[:, None], gather(table, index), weight).relu_()
    return hidden @ last * (index >= 0)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, windows: Windows, table: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(table, *others)
        ctx.windows = windows
        scores = table.new_zeros(len(windows.start), windows.width)
        launch(_forward, windows.plan(len(table)), table, *others, scores)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, queries, layer, bias, last = saved = ctx.saved_tensors
        plan = ctx.windows.plan(len(table), apart=True)
        by_row = [grad.new_zeros(each.shape) for each in (table, queries, bias)]
        by_part = [grad.new_zeros(len(plan[-1]) - 1, *each.shape) for each in (layer, last)]
        launch(_backward, plan, *saved, layer.mT, grad, *by_row, *by_part)
        return None, *by_row[:2], by_part[0].sum(0), by_row[2], by_part[1].sum(0)


@kernel
def _fold(layer: Array, query: Array, weight: Array) -> None:
    """Given the query, the layer is one matrix [D, H]."""
    width, units = weight.shape
    for d in range(width):
        for at in range(d * units, (d + 1) * units, LANES):
            store(weight, at, load(layer, at) + splat(query[d]) * load(layer, weight.size + at))


@kernel
def _hidden(events: Array, weight: Array, bias: Array, hidden: Array) -> None:
    for k in range(len(events)):
        for c in range(0, len(bias), LANES):
            store(hidden, k * len(bias) + c, load(bias, c))
    add_product(events, weight, hidden)


@parallel_kernel
def _forward(
    plan: Any, table: Array, queries: Array, layer: Array, bias: Array, last: Array, scores: Array
) -> None:
    start, lengths, order, bounds = plan
    width, units = layer.shape[1:]
    for part in prange(len(bounds) - 1):
        weight, hidden = scratch(width, units), scratch(_CHUNK, units)
        for r in order[bounds[part] : bounds[part + 1]]:
            _fold(layer, queries[r], weight)
            for low in range(0, lengths[r], _CHUNK):
                events = table[start[r] + low : start[r] + min(low + _CHUNK, lengths[r])]
                _hidden(events, weight, bias[r], hidden)
                for k in range(len(events)):
                    sums = zero = splat(0)
                    for c in range(0, units, LANES):
                        value = load(hidden, k * units + c)
                        sums = sums + if_greater(zero, value, zero, value) * load(last, c)
                    scores[r, low + k] = total(sums)


@kernel
def _through_relu(hidden: Array, last: Array, grad: Array, of_bias: Array, of_last: Array) -> None:
    """Replace `hidden` by its gradient."""
    for c in range(0, len(last), LANES):
        zero, to_bias, to_last = splat(0), load(of_bias, c), load(of_last, c)
        for k in range(len(grad)):
            value = load(hidden, k * len(last) + c)
            passed = if_greater(value, zero, splat(grad[k]), zero)
            store(hidden, k * len(last) + c, passed * load(last, c))
            to_bias, to_last = to_bias + passed * load(last, c), to_last + passed * value
        store(of_bias, c, to_bias)
        store(of_last, c, to_last)


@kernel
def _unfold(layer: Array, query: Array, of_weight: Array, of_layer: Array, of_query: Array) -> None:
    """The gradient of `_fold`. It leaves `of_weight` zero."""
    (width, units), second = of_weight.shape, of_weight.size
    for d in range(width):
        sums = splat(0)
        for at in range(d * units, (d + 1) * units, LANES):
            grad = load(of_weight, at)
            store(of_weight, at, splat(0))
            store(of_layer, at, load(of_layer, at) + grad)
            store(of_layer, second + at, load(of_layer, second + at) + splat(query[d]) * grad)
            sums = sums + grad * load(layer, second + at)
        of_query[d] = total(sums)


@parallel_kernel
def _backward(
    plan: Any,
    table: Array,
    queries: Array,
    layer: Array,
    bias: Array,
    last: Array,
    turned: Array,  # [2, H, D] the layer, transposed
    grad: Array,
    of_table: Array,
    of_queries: Array,
    of_bias: Array,
    of_layer: Array,  # this and the next have an entry for each part
    of_last: Array,
) -> None:
    start, lengths, order, bounds = plan
    width, units = layer.shape[1:]
    for part in prange(len(bounds) - 1):
        weight, hidden = scratch(width, units), scratch(_CHUNK, units)
        back, of_weight = scratch(units, width), scratch(width, units)
        for r in order[bounds[part] : bounds[part + 1]]:
            _fold(layer, queries[r], weight)
            for c in range(0, width, LANES):
                query = load(queries, r * width + c)
                for at in range(c, back.size, width):
                    store(back, at, load(turned, at) + query * load(turned, back.size + at))
            for low in range(0, lengths[r], _CHUNK):
                high = min(low + _CHUNK, lengths[r])
                events = table[start[r] + low : start[r] + high]
                _hidden(events, weight, bias[r], hidden)
                _through_relu(hidden, last, grad[r, low:high], of_bias[r], of_last[part])
                add_product(events.T, hidden, of_weight)
                add_product(hidden[: high - low], back, of_table[start[r] + low :])
            _unfold(layer, queries[r], of_weight, of_layer[part], of_queries[r])
