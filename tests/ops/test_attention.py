import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recsys.ops.attention import attend


@pytest.mark.parametrize("in_place", [False, True])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 9),
    heads=st.integers(1, 5),
    count=st.integers(1, 40),
    widths=st.sampled_from([(64, 16), (64, 32), (52, 4)]),
    sharpness=st.sampled_from([0.1, 1, 20]),
    biased=st.booleans(),
)
def test_attend_follows_its_definition(in_place, rows, heads, count, widths, sharpness, biased):
    torch.manual_seed(0)
    upstream = torch.randn(rows, heads, sum(widths))
    inputs = torch.randn_like(upstream) * sharpness / 8, *(torch.randn(11, w) for w in widths)
    real = torch.rand(rows, count) < torch.linspace(1, 0, rows)[:, None]
    indexes = torch.randint(11, (2, rows, count)).masked_fill(~real, -1)
    bias = torch.randn(rows, count) if biased else None

    def by_definition(queries, left, right, bias):
        events = torch.cat([table[index] for table, index in (left, right)], -1)
        scores = queries @ events.mT + (0 if bias is None else bias[:, None])
        weights = scores.masked_fill(~real[:, None], -1e300).softmax(-1) * real[:, None]
        return weights @ events, weights

    results = []
    for function, dtype in ((attend, torch.float32), (by_definition, torch.float64)):
        queries, *tables = leaves = [t.to(dtype, copy=True).requires_grad_() for t in inputs]
        for table in tables if in_place else ():
            table.grad = torch.ones_like(table)
        pooled, weights = function(queries, *zip(tables, indexes, strict=True), bias)
        pooled.backward(upstream.to(dtype))
        results.append([t.double() for t in (pooled, weights, *(leaf.grad for leaf in leaves))])
    torch.testing.assert_close(*results, atol=2e-5 * max(1, sharpness**2), rtol=1e-4)


def test_a_score_that_is_not_a_number_shows_in_the_result():
    rows = torch.ones(1, 64), torch.zeros(1, 3).long()
    pooled, _ = attend(torch.full((1, 1, 80), torch.nan), rows, (torch.ones(1, 16), rows[1]))
    assert pooled.isnan().all()


def test_a_wrong_index_or_shape_is_refused_before_a_kernel_runs():
    table, index = torch.randn(3, 16), torch.tensor([[0, 2]])
    with pytest.raises(IndexError, match="row 3 of a table of 3"):
        attend(torch.ones(1, 1, 32), (table, index), (table, index + 1))
    with pytest.raises(ValueError, match="do not fit"):
        attend(torch.ones(1, 1, 48), (table, index), (table, index))


def test_a_table_of_any_layout_gets_its_gradient():
    table, index = torch.zeros(16, 3).T.requires_grad_(), torch.tensor([[1]])
    for turn in (1, 2):  # the second finds a gradient there
        attend(torch.ones(1, 1, 32), (table, index), (torch.ones(3, 16), index))[0].sum().backward()
        assert table.grad.mean(1).tolist() == [0, turn, 0]
