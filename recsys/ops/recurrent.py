"""Recurrent nets over windows, each from a zero state. Shapes are as in `windows`."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from recsys.ops import recurrent_cpu
from recsys.ops.dense import linear
from recsys.ops.indexed import gather
from recsys.ops.kernels import send
from recsys.ops.paths import path_of
from recsys.ops.simd import in_lanes
from recsys.ops.windows import Windows, in_whole_lanes, launch

Evolution = Literal["augru", "agru", "aigru"]
_WIDEST = 256  # of a state for the kernels, which count on the weights staying in the cache


def recur(net: nn.GRU | nn.LSTM, events: Tensor, runs: Windows) -> Tensor:
    """[M, D] -> [M, H], the state after each event. The runs lie end to end.

    In full precision: rounding would add up from step to step.
    """
    w_x, w_h, b_x, b_h = net.parameters()
    with torch.autocast(events.device.type, enabled=False):
        events = events.to(w_x.dtype)
        if _compiled(w_h):
            return _run(runs, linear(events, w_x, b_x), w_h, bias=b_h)
        states = net(gather(events, runs.index(events.device)))[0].flatten(0, 1)
    real = np.flatnonzero(np.arange(runs.width) < runs.lengths[:, None])
    return states.index_select(0, send(real, events.device))


def evolve(
    inputs: Tensor,  # [M, 3 D], projected for the update, the reset and the new state
    bias: Tensor,  # [3 D]
    w_h: Tensor,  # [3 D, D]
    windows: Windows,
    attention: Tensor,  # [R, T]
    kind: Evolution,
) -> Tensor:
    """[R, D]: the last state of DIEN's GRU, in which attention scales the update or the input."""
    if kind != "aigru":
        inputs = inputs + bias
    if kind == "augru" and _compiled(w_h):
        inputs, w_h = _as_in_torch(inputs, 1), _as_in_torch(w_h, 0)
        return _run(windows, inputs, w_h, attention=attention)

    # Rows go longest first, and each leaves at its end.
    order = np.argsort(-windows.lengths, kind="stable")
    going = (-windows.lengths[order]).searchsorted(-np.arange(windows.width)).tolist()
    index = windows[order].index(inputs.device).T
    steps = gather(inputs, torch.cat([index[t, :rows] for t, rows in enumerate(going)]))
    attention = attention.index_select(0, send(order, inputs.device)).T
    h, ended = attention.new_zeros(len(order), w_h.shape[1]), []
    for x, weights, rows in zip(steps.split(going), attention, going, strict=True):
        if rows < len(h):
            h, last = h.split([rows, len(h) - rows])
            ended.append(last)
        a = weights[:rows, None]
        if kind == "aigru":
            x = torch.addcmul(bias, a, x)
        (x_u, x_r, x_n), (h_u, h_r, h_n) = x.chunk(3, 1), linear(h, w_h).chunk(3, 1)
        new = torch.addcmul(x_n, (x_r + h_r).sigmoid(), h_n).tanh()
        update = a if kind == "agru" else (x_u + h_u).sigmoid()
        h = torch.addcmul(h, a * update if kind == "augru" else update, new - h)
    return torch.cat([h, *reversed(ended)]).index_select(0, send(order.argsort(), h.device))


def peephole_lstm(inputs: Tensor, index: Tensor, w_h: Tensor, w_c: Tensor) -> Tensor:
    """[M, 4 D] projected for the gates, [R, T] -> the states [R, T, D] over `inputs[index]`.

    Padding, at either end, has a zero state. `w_c` [3, D] shows the cell to the gates.
    """
    real = index >= 0
    if _compiled(w_h):
        lengths, place = real.sum(1).numpy(), real.flatten().cumsum(0).view_as(real) * real - 1
        runs = Windows(lengths.cumsum() - lengths, lengths.cumsum())
        return gather(_run(runs, gather(inputs, index[real]), w_h, peep=w_c), place)
    h = c = inputs.new_zeros(len(index), w_h.shape[1])
    to_i, to_f, to_o = w_c
    states = []
    for x, going in zip(gather(inputs, index.T), real.T, strict=True):
        i, f, g, o = (x + linear(h, w_h)).chunk(4, 1)
        c = (f + to_f * c).sigmoid() * c + (i + to_i * c).sigmoid() * g.tanh()
        c = c * going[:, None]
        h = (o + to_o * c).sigmoid() * c.tanh()
        states.append(h)
    return torch.stack(states, 1)


def _compiled(w_h: Tensor) -> bool:
    return path_of(w_h) == "numba" and w_h.shape[1] <= _WIDEST


def _as_in_torch(gates: Tensor, axis: int) -> Tensor:
    """torch's GRU has the reset first, and then a gate that keeps: one less the update."""
    update, reset, new = gates.chunk(3, axis)
    return torch.cat([reset, -update, new], axis)


def _run(
    windows: Windows,
    inputs: Tensor,
    w_h: Tensor,
    bias: Tensor | None = None,
    peep: Tensor | None = None,
    attention: Tensor | None = None,
) -> Tensor:
    """Each gate is padded to whole lanes, in which the state then stays zero."""
    width = w_h.shape[1]
    inputs, bias, peep = (
        in_lanes(each.float().unflatten(-1, (-1, width))).flatten(-2)
        for each in (
            inputs,
            w_h.new_zeros(len(w_h)) if bias is None else bias,
            w_h.new_zeros(3 * width) if peep is None else peep.flatten(),
        )
    )
    w_h = in_whole_lanes(w_h.unflatten(0, (-1, width))).flatten(0, 1)
    attention = w_h.new_empty(0, 0) if attention is None else attention.float()
    return _Recur.apply(windows, inputs, w_h.T, bias, peep, attention)[:, :width]


class _Recur(torch.autograd.Function):
    """With attention, the last state of each window; without, every state of the runs."""

    @staticmethod
    def forward(ctx: Any, windows: Windows, *given: Tensor) -> Tensor:
        inputs, weight, *_, attention = given
        ctx.save_for_backward(*given)
        ctx.windows = windows
        out = inputs.new_zeros(len(attention) or len(inputs), len(weight))
        launch(recurrent_cpu.forward, windows.plan(len(inputs)), *given, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, *_, attention = saved = ctx.saved_tensors
        plan = ctx.windows.plan(len(inputs), apart=True)
        by_row = [grad.new_zeros(each.shape) for each in (inputs, attention)]
        by_part = [grad.new_zeros(len(plan[-1]) - 1, *each.shape) for each in saved[1:-1]]
        launch(recurrent_cpu.backward, plan, *saved, weight.T, grad, *by_row, *by_part)
        return None, by_row[0], *(each.sum(0) for each in by_part), by_row[1]
