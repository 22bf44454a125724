import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recsys.ops.indexed import dot, gather, masked_softmax, pool
from recsys.ops.paths import forced


def attend(queries, table, index):
    weights = masked_softmax(dot(queries, table, index), (index >= 0)[:, None])
    return pool(weights, table, index) + gather(table, index).sum(1, keepdim=True)


@pytest.mark.parametrize("in_place", [False, True])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 9),
    heads=st.integers(1, 5),
    count=st.integers(1, 40),
    width=st.sampled_from([4, 16, 52, 64]),
)
def test_compiled_equals_torch_in_outputs_and_gradients(in_place, rows, heads, count, width):
    torch.manual_seed(0)
    inputs = torch.randn(rows, heads, width) / 4, torch.randn(11, width)
    index, upstream = torch.randint(-1, 11, (rows, count)), torch.randn(rows, heads, width)
    results = []
    for dtype in (torch.float32, torch.float64):
        queries, table = (tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs)
        if in_place:
            table.grad = torch.ones_like(table)
        out = attend(queries, table, index)
        out.backward(upstream.to(dtype))
        results.append([out.double(), queries.grad.double(), table.grad.double()])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_wrong_index_or_shape_is_refused_before_a_kernel_runs():
    table, index = torch.randn(3, 16), torch.tensor([[0, 2]])
    with pytest.raises(IndexError, match="row 3 of a table of 3"):
        gather(table, index + 1)
    with pytest.raises(ValueError, match="do not fit"):
        dot(torch.randn(1, 1, 32), table, index)
    with pytest.raises(ValueError, match="do not fit"):
        pool(torch.randn(2, 1, 2), table, index)


def test_nothing_to_attend_gives_zero():
    out = attend(torch.randn(1, 2, 16), torch.randn(3, 16), torch.full((1, 4), -1))
    assert out.count_nonzero() == 0


@pytest.mark.parametrize("path", ["numba", "torch", "reference"])
def test_a_table_of_no_rows_gives_zero(path):
    queries, table = torch.randn(2, 1, 16, requires_grad=True), torch.ones(0, 16).requires_grad_()
    with forced(path):
        out = attend(queries, table, torch.full((2, 1), -1))
    out.sum().backward()
    assert out.shape == (2, 1, 16) and out.count_nonzero() == queries.grad.count_nonzero() == 0


def test_a_table_in_bfloat16_is_summed_in_float32():
    table, index = torch.tensor([[256.0], [1]]).bfloat16(), torch.tensor([[0, 1]])
    assert pool(torch.ones(1, 1, 2), table, index).item() == 257  # which bfloat16 cannot hold
    assert dot(torch.full((1, 1, 1), 257.0), table, index).tolist() == [[[256 * 257, 257]]]
