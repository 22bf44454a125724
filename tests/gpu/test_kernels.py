"""The GPU's operators against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from recsys.errors import UserError
from recsys.ops import indexed_torch, search_torch
from recsys.ops.paths import forced, gpu_path, path_of
from recsys.ops.search import Bias, top_k
from tests.gpu.devices import DEVICE, PATHS
from tests.ops.test_indexed import attend
from tests.ops.test_search import by_definition, chosen, problem


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    # Small enough that these problems are cut into parts.
    monkeypatch.setattr(search_torch, "_MOST_NUMBERS", 20_000)
    monkeypatch.setattr(indexed_torch, "_MOST_GATHERED", 5000)
    with forced(request.param):
        yield


def search(scan, k, bias=None):
    if bias is not None:
        bias = Bias(*(None if t is None else t.to(DEVICE) for t in vars(bias).values()))
    return chosen(top_k(*(tensor.to(DEVICE) for tensor in scan), k, bias).cpu())


@pytest.mark.parametrize(
    ("events", "heads", "items", "k", "biased"),
    [
        (1100, 4, 500, 100, True),
        (900, 1, 1, 50, False),
        (700, 3, 3, 7, True),
        (140, 16, 500, 1, False),
        (1300, 1, 500, 300, True),
        (90, 17, 500, 7, True),
    ],
)
def test_top_k_follows_its_definition(path, events, heads, items, k, biased):
    scan, bias = problem(events, events, heads, items, biased, torch.float32)
    assert search(scan, k, bias) == by_definition(*scan, k, bias)


def test_scores_that_rise_with_age_and_windows_apart(path):
    """Every event then beats all that were scanned before it."""
    keys, slots = -torch.arange(1500.0)[:, None], torch.arange(1500)
    start, stop = torch.tensor([0, 3, 40, 90, 150]), torch.tensor([3, 40, 90, 150, 1500])
    found = search((torch.ones(5, 1, 1), keys, slots, start, stop), 10)
    assert found == [[0, 1, 2], *(list(range(low, low + 10)) for low in (3, 40, 90, 150))]


def test_repeats_of_an_item_tie_exactly(path, monkeypatch):
    # The interpreter's `dot` is NumPy's, which rounds by column. The compiled one is a plain chain.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[..., None] * b).sum(1, dtype))
    torch.manual_seed(0)
    queries, keys, slots = torch.randn(5, 1, 70), torch.randn(3, 70), torch.arange(333) % 3
    scan = queries, keys, slots, torch.arange(5), 329 + torch.arange(5)
    best = (queries[:, 0] @ keys.T).argmax(1).tolist()
    expected = [list(range(item, 329 + r, 3))[-20:] for r, item in enumerate(best)]
    assert search(scan, 20) == expected


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_scores_that_are_not_finite_stay_inside_the_window(path, value):
    scan, bias = problem(0, 200, 2, 50, True, torch.float32)
    found = search(scan, 7, replace(bias, by_event=torch.full((200,), value)))
    for row, start, stop in zip(found, *scan[3:], strict=True):
        assert all(start <= position < stop for position in row)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("heads", "count", "width"), [(4, 100, 64), (1, 1, 4), (3, 40, 130)])
def test_attention_equals_the_reference_in_outputs_and_gradients(
    path, in_place, heads, count, width
):
    torch.manual_seed(0)
    inputs = torch.randn(3, heads, width) / 4, torch.randn(11, width)
    index, upstream = torch.randint(-1, 11, (3, count)), torch.randn(3, heads, width)
    index[1] = -1
    results = []
    for device, dtype in ((DEVICE, torch.float32), ("cpu", torch.float64)):
        queries, table = (t.to(device, dtype, copy=True).requires_grad_() for t in inputs)
        if in_place:
            table.grad = torch.ones_like(table)
        with torch.autocast(DEVICE.type, torch.bfloat16):  # which must not coarsen them
            out = attend(queries, table, index.to(device))
        out.backward(upstream.to(out))
        results.append([t.cpu().double() for t in (out, queries.grad, table.grad)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_switch_concerns_only_a_gpu(monkeypatch):
    monkeypatch.delenv("RECSYS_KERNELS", raising=False)
    assert gpu_path() == "torch"
    monkeypatch.setenv("RECSYS_KERNELS", "triton")
    assert (gpu_path(), path_of(torch.ones(1, 1))) == ("triton", "numba")
    monkeypatch.setenv("RECSYS_KERNELS", "fast")
    with pytest.raises(UserError, match="torch or triton, not 'fast'"):
        gpu_path()
