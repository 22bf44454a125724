"""The compiled kernels of `recurrent`: torch's GRU and LSTM, told apart by their number of gates.

A block of windows steps together, so that each weight is loaded once for all of them. The backward
pass runs the block again rather than keep every step of every window. `at` is where each window
that is still going reads `inputs`, and `a` is its attention there. `peep` holds the weights by
which an LSTM's gates see its cell.
"""

from typing import Any

import numpy as np
from numba import prange

from recsys.ops import Array
from recsys.ops.kernels import inlined, kernel, parallel_kernel
from recsys.ops.simd import LANES, load, splat, store, total
from recsys.ops.simd_math import add_product, scratch, sigmoid, tanh

_BLOCK = 16


@inlined
def _add(array: Array, offset: int, value: Any) -> None:
    store(array, offset, load(array, offset) + value)


@kernel
def _gru(inputs: Array, at: Array, a: Array, gates: Array, before: Array, after: Array) -> None:
    """`gates` [B, 4 D] comes with the state's part of three gates, and keeps what `back` needs."""
    d = before.shape[2]
    for b in range(len(at)):
        for c in range(0, d, LANES):
            x, g = at[b] * 3 * d + c, b * 4 * d + c
            reset = sigmoid(load(inputs, x) + load(gates, g))
            keep = sigmoid(load(inputs, x + d) + load(gates, g + d))
            store(gates, g, reset)
            store(gates, g + d, keep)
    for b in range(len(at)):  # a loop of its own, as two short chains overlap better than one long
        for c in range(0, d, LANES):
            x, g, h = at[b] * 3 * d + c, b * 4 * d + c, load(before, b * d + c)
            new = tanh(load(inputs, x + 2 * d) + load(gates, g) * load(gates, g + 2 * d))
            store(gates, g + 3 * d, new)
            store(after, b * d + c, h + splat(a[b]) * (splat(1) - load(gates, g + d)) * (new - h))


@kernel
def _gru_back(
    at: Array, a: Array, gates: Array, before: Array, carried: Array, of_inputs: Array
) -> None:
    """`gates` and `a` are replaced by their gradients."""
    d, one = before.shape[2], splat(1)
    for b in range(len(at)):
        of_a = splat(0)
        for c in range(0, d, LANES):
            x, g, grad = at[b] * 3 * d + c, b * 4 * d + c, load(carried, b * d + c)
            reset, keep, new = load(gates, g), load(gates, g + d), load(gates, g + 3 * d)
            change, passed = new - load(before, b * d + c), grad * (one - keep)
            of_a, passed = of_a + passed * change, passed * splat(a[b])
            of_new, of_keep = passed * (one - new * new), splat(-1) * passed * change * keep
            of_reset = of_new * load(gates, g + 2 * d) * reset * (one - reset)
            store(carried, b * d + c, grad - passed)
            store(gates, g, of_reset)
            store(gates, g + d, of_keep)
            store(gates, g + 2 * d, of_new * reset)
            _add(of_inputs, x, of_reset)
            _add(of_inputs, x + d, of_keep)
            _add(of_inputs, x + 2 * d, of_new)
        a[b] = total(of_a)


@kernel
def _lstm(inputs: Array, at: Array, peep: Array, gates: Array, before: Array, after: Array) -> None:
    size, d = before.shape[1:]
    for b in range(len(at)):
        for c in range(0, d, LANES):
            x, g, cell = at[b] * 4 * d + c, b * 4 * d + c, load(before, (size + b) * d + c)
            enter = sigmoid(load(inputs, x) + load(gates, g) + load(peep, c) * cell)
            keep = sigmoid(load(inputs, x + d) + load(gates, g + d) + load(peep, d + c) * cell)
            new = tanh(load(inputs, x + 2 * d) + load(gates, g + 2 * d))
            store(gates, g, enter)
            store(gates, g + d, keep)
            store(gates, g + 2 * d, new)
            store(after, (size + b) * d + c, keep * cell + enter * new)
    for b in range(len(at)):
        for c in range(0, d, LANES):
            x, g = (at[b] * 4 + 3) * d + c, (b * 4 + 3) * d + c
            cell = load(after, (size + b) * d + c)
            show = sigmoid(load(inputs, x) + load(gates, g) + load(peep, 2 * d + c) * cell)
            store(gates, g, show)
            store(after, b * d + c, show * tanh(cell))


@kernel
def _lstm_back(
    at: Array,
    peep: Array,
    gates: Array,
    both: Array,
    carried: Array,
    of_inputs: Array,
    of_peep: Array,
) -> None:
    """`both` holds the states before and after the step."""
    (size, d), one = carried.shape[1:], splat(1)
    for b in range(len(at)):
        for c in range(0, d, LANES):
            g, cell = b * 4 * d + c, (size + b) * d + c
            enter, keep = load(gates, g), load(gates, g + d)
            new, show = load(gates, g + 2 * d), load(gates, g + 3 * d)
            before, after = load(both, cell), load(both, carried.size + cell)
            grad, shown = load(carried, b * d + c), tanh(after)
            of_show = grad * shown * show * (one - show)
            of_cell = load(carried, cell) + grad * show * (one - shown * shown)
            of_cell = of_cell + of_show * load(peep, 2 * d + c)
            of_enter = of_cell * new * enter * (one - enter)
            of_keep = of_cell * before * keep * (one - keep)
            peeped = of_enter * load(peep, c) + of_keep * load(peep, d + c)
            store(carried, b * d + c, splat(0))
            store(carried, cell, of_cell * keep + peeped)
            store(gates, g, of_enter)
            store(gates, g + d, of_keep)
            store(gates, g + 2 * d, of_cell * enter * (one - new * new))
            store(gates, g + 3 * d, of_show)
            _add(of_peep, c, of_enter * before)
            _add(of_peep, d + c, of_keep * before)
            _add(of_peep, 2 * d + c, of_show * after)
        for c in range(0, 4 * d, LANES):
            _add(of_inputs, at[b] * 4 * d + c, load(gates, b * 4 * d + c))


@kernel
def _going(plan: Any, attention: Array, rows: Array, t: int, at: Array, a: Array) -> int:
    """Fill `at` and `a` for step t, and count the windows that reach it: the first ones."""
    start, lengths, going = plan[0], plan[1], 0
    while going < len(rows) and lengths[rows[going]] > t:
        at[going] = start[rows[going]] + t
        a[going] = attention[rows[going], t] if len(attention) else 1
        going += 1
    return going


@kernel
def _unroll(plan: Any, net: Any, rows: Array, out: Array) -> tuple[Array, Array]:
    """Step t fills `gates[t]` [B, 4 D] and `states[t + 1]` [2, B, D]: h, and an LSTM's cell.

    With an `out` to fill, each step overwrites the one before.
    """
    inputs, weight, bias, peep, attention = net
    size, d, kept = len(rows), len(weight), 0 if len(out) else plan[1][rows[0]]
    at, a = np.empty(size, np.int64), np.empty(size, np.float32)
    states = scratch(kept + 1, 2 * size * d).reshape(kept + 1, 2, size, d)
    gates = scratch(kept + 1, size * 4 * d).reshape(kept + 1, size, 4 * d)
    for t in range(plan[1][rows[0]]):
        going = _going(plan, attention, rows, t, at, a)
        before, after = states[t % len(states)], states[(t + 1) % len(states)]
        now = gates[t % len(gates)]
        for b in range(going):
            for c in range(0, len(bias), LANES):
                store(now, b * 4 * d + c, load(bias, c))
        if t:  # the first state is zero
            add_product(before[0][:going], weight, now)
        if len(bias) == 4 * d:
            _lstm(inputs, at[:going], peep, now, before, after)
        else:
            _gru(inputs, at[:going], a, now, before, after)
        for b in range(going if len(out) else 0):
            for c in range(0, d, LANES):
                store(out, (rows[b] if len(attention) else at[b]) * d + c, load(after, b * d + c))
    return states, gates


@parallel_kernel
def forward(
    plan: Any, inputs: Array, weight: Array, bias: Array, peep: Array, attention: Array, out: Array
) -> None:
    start, lengths, order, bounds = plan
    for part in prange(len(bounds) - 1):
        for low in range(bounds[part], bounds[part + 1], _BLOCK):
            rows = order[low : min(low + _BLOCK, bounds[part + 1])]
            _unroll((start, lengths), (inputs, weight, bias, peep, attention), rows, out)


@kernel
def _block_back(plan: Any, net: Any, rows: Array, turned: Array, grad: Array, into: Any) -> None:
    _, weight, bias, peep, attention = net
    of_inputs, of_attention, of_weight, of_bias, of_peep = into
    steps, size, d = plan[1][rows[0]], len(rows), len(weight)
    states, gates = _unroll(plan, net, rows, grad[:0])
    at, a = np.empty(size, np.int64), np.empty(size, np.float32)
    carried, begun = scratch(2 * size, d).reshape(2, size, d), 0
    for t in range(steps - 1, -1, -1):
        going, now = _going(plan, attention, rows, t, at, a), gates[t]
        for b in range(begun if len(attention) else 0, going):
            for c in range(0, d, LANES):
                _add(carried, b * d + c, load(grad, (rows[b] if len(attention) else at[b]) * d + c))
        begun = going
        if len(bias) == 4 * d:
            _lstm_back(at[:going], peep, now, states[t : t + 2], carried, of_inputs, of_peep)
        else:
            _gru_back(at[:going], a, now, states[t], carried, of_inputs)
        for b in range(going):
            if len(attention):
                of_attention[rows[b], t] = a[b]
            for c in range(0, len(bias), LANES):
                _add(of_bias, c, load(now, b * 4 * d + c))
        if t:
            add_product(now[:going, : len(bias)], turned, carried[0])
            add_product(states[t, 0][:going].T, now, of_weight)


@parallel_kernel
def backward(
    plan: Any,
    inputs: Array,
    weight: Array,
    bias: Array,
    peep: Array,
    attention: Array,
    turned: Array,  # the weight, transposed
    grad: Array,
    of_inputs: Array,
    of_attention: Array,
    of_weight: Array,  # this and the next two have an entry for each part
    of_bias: Array,
    of_peep: Array,
) -> None:
    start, lengths, order, bounds = plan
    for part in prange(len(bounds) - 1):
        net = inputs, weight, bias, peep, attention
        into = of_inputs, of_attention, of_weight[part], of_bias[part], of_peep[part]
        for low in range(bounds[part], bounds[part + 1], _BLOCK):
            rows = order[low : min(low + _BLOCK, bounds[part + 1])]
            _block_back((start, lengths), net, rows, turned, grad, into)
