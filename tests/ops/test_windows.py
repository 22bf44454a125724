"""The operators over windows: the compiled paths against the plain ones, in float64."""

import copy

import numpy as np
import pytest
import torch

from recsys.ops.activation import activate
from recsys.ops.recurrent import evolve, peephole_lstm, recur
from recsys.ops.windows import Windows, colliding_sums, window_sums

ROWS = 400
WIDTHS = [12, 48, 64]  # less than a lane, an odd number of lanes, and an even one


def some_windows():
    """Overlapping in clumps; some empty, and some longer than a kernel's chunk."""
    rng = np.random.default_rng(0)
    start = rng.choice([0, 10, 30, 250, 300, 310], 70) + rng.integers(0, 3, 70)
    lengths = rng.choice([0, 1, 2, 7, 30], 70)
    start[:2], lengths[:2] = (20, ROWS), (150, 0)
    return Windows(start, start + lengths)


def gradients(function, tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def check(function, *shapes, scale=0.3):
    torch.manual_seed(0)
    tensors = [scale * torch.randn(shape) for shape in shapes]
    fast, slow = (gradients(function, each) for each in (tensors, [t.double() for t in tensors]))
    torch.testing.assert_close([each.double() for each in fast], slow, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("width", WIDTHS)
def test_colliding_sums(width):
    torch.manual_seed(0)
    windows, codes, wanted = some_windows(), *(torch.randint(4, (n, 3)).byte() for n in (ROWS, 70))
    check(lambda table: colliding_sums(table, windows, codes, wanted)[0], (ROWS, width))
    found = colliding_sums(torch.ones(ROWS, width), windows, codes, wanted)[1]
    ends = zip(windows.start, windows.stop, wanted, strict=True)
    assert found.tolist() == [(codes[a:b] == each).any(1).sum() for a, b, each in ends]


def test_window_sums():
    windows = Windows(np.array([0, 1, 3]), np.array([3, 3, 3]))
    assert window_sums(torch.tensor([[1.0], [2], [4]]), windows).tolist() == [[7], [6], [0]]


@pytest.mark.parametrize(("width", "units"), [(12, 5), (48, 48), (64, 32)])
def test_activate(width, units):
    shapes = (ROWS, width), (70, width), (2, width, units), (70, units), (units,)
    check(lambda table, *others: activate(table, some_windows(), *others), *shapes)


@pytest.mark.parametrize("width", WIDTHS)
def test_evolve(width):
    def function(inputs, bias, w_h, scores):
        return evolve(inputs, bias, w_h / 3, some_windows(), scores.sigmoid(), "augru")

    check(function, (ROWS, 3 * width), (3 * width,), (3 * width, width), (70, 150))


@pytest.mark.parametrize("width", WIDTHS)
def test_peephole_lstm(width):
    index = some_windows().index("cpu")[:, :9]
    index[::2] = index[::2].flip(1)  # padding in front
    shapes = (ROWS, 4 * width), (4 * width, width), (3, width)
    check(lambda inputs, w_h, w_c: peephole_lstm(inputs, index, w_h / 3, w_c), *shapes)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
@pytest.mark.parametrize(("width", "scale"), [(12, 1), (48, 1), (64, 100)])
def test_recur_equals_torchs_own_nets_even_where_gates_saturate(kind, width, scale):
    torch.manual_seed(0)
    lengths = some_windows().lengths
    runs = Windows(lengths.cumsum() - lengths, lengths.cumsum())
    net, events = kind(width, width, batch_first=True), scale * torch.randn(lengths.sum(), width)
    upstream, results = torch.randn_like(events), []
    for each in (net, copy.deepcopy(net).double()):
        leaf = events.to(each.weight_hh_l0.dtype).requires_grad_()
        states = recur(each, leaf, runs)
        grads = torch.autograd.grad((states * upstream).sum(), [leaf, *each.parameters()])
        results.append([states.double(), *(grad.double() / scale for grad in grads)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def test_a_recurrence_does_not_hide_a_nan():
    runs, events = Windows(np.array([0]), np.array([2])), torch.tensor([[0.0], [torch.nan]])
    assert recur(torch.nn.GRU(1, 1), events, runs).isnan().tolist() == [[False], [True]]


def test_parts_that_are_apart_share_no_row():
    windows = some_windows()
    _, lengths, order, bounds = windows.plan(ROWS, apart=True)
    parts = np.split(order, bounds[1:-1])
    held = [set(windows[part].index("cpu").flatten().tolist()) - {-1} for part in parts]
    assert sorted(order) == list(range(70)) and sum(map(bool, held)) > 2
    assert sum(map(len, held)) == len(set().union(*held))
    assert all((np.diff(lengths[part]) <= 0).all() for part in parts)


def test_gradients_are_the_same_to_the_bit_on_one_thread_and_on_two():
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in ((ROWS, 48), (48,), (48, 16), (70, 150))]

    def function(inputs, bias, w_h, scores):
        return evolve(inputs, bias, w_h, some_windows(), scores.sigmoid(), "augru")

    results, before = [], torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(gradients(function, tensors))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_window_outside_its_table_is_refused():
    with pytest.raises(IndexError, match="outside a table of 9"):
        window_sums(torch.ones(9, 4), some_windows())
