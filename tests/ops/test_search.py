import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recsys.ops import coarse_cpu
from recsys.ops.search import Bias, top_k


def by_definition(queries, keys, slots, start, stop, k, bias):
    found = []
    for r, (low, high) in enumerate(zip(start.tolist(), stop.tolist(), strict=True)):
        scores = keys[slots[low:high]] @ queries[r].T
        if bias is not None:
            age = bias.now[r] - bias.times[low:high]
            by_age = bias.by_age[(age[:, None] >= bias.edges).sum(1)]
            by_outcome = bias.by_outcome[bias.outcomes[low:high]]
            scores += by_age + by_outcome + bias.by_event[low:high, None]
        rankings = [
            sorted(range(low, high), key=lambda j, s=s, low=low: (s[j - low], j), reverse=True)
            for s in scores.T.tolist()
        ]
        turns = [j for place in zip(*rankings, strict=True) for j in place]
        found.append(sorted(list(dict.fromkeys(turns))[:k]))
    return found


def problem(seed, events, heads, items, biased, dtype):
    """Small whole numbers: every sum is exact, and ties are everywhere."""
    rng = np.random.default_rng(seed)

    def whole(*shape):
        return torch.tensor(rng.integers(-4, 5, shape), dtype=dtype)

    start, stop = torch.tensor(np.sort(rng.integers(0, events + 1, (2, 9)), axis=0))
    start[0], stop[0] = 0, events
    times = torch.tensor(np.sort(rng.integers(0, 500, events)))
    bias = Bias(
        now=times[(stop - 1).clamp(min=0)] + torch.tensor(rng.integers(0, 9, 9)),
        times=times,
        edges=2 ** torch.arange(8),
        by_age=whole(9, heads),
        outcomes=torch.tensor(rng.integers(0, 3, events)),
        by_outcome=whole(3, heads),
        by_event=whole(events),
    )
    slots = torch.tensor(rng.integers(0, items, events))
    return (whole(9, heads, 12), whole(items, 12), slots, start, stop), bias if biased else None


def chosen(found):
    return [sorted(row[row >= 0].tolist()) for row in found]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["compiled", "torch"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    events=st.integers(1, 700),
    heads=st.sampled_from([1, 3, 4, 16, 17]),
    items=st.sampled_from([1, 3, 500]),
    k=st.sampled_from([1, 7, 50]),
    biased=st.booleans(),
)
def test_top_k_follows_its_definition(dtype, seed, events, heads, items, k, biased):
    scan, bias = problem(seed, events, heads, items, biased, dtype)
    assert chosen(top_k(*scan, k, bias)) == by_definition(*scan, k, bias)


def test_windows_longer_than_a_chunk():
    scan, bias = problem(0, 25_000, 2, 5000, True, torch.float32)
    assert chosen(top_k(*scan, 100, bias)) == by_definition(*scan, 100, bias)


@pytest.mark.parametrize("length", [10_150, 10_240, 20_480, 33_000])
def test_rows_that_share_a_long_history_may_begin_and_end_anywhere_in_a_block(length):
    """More events than a thread keeps gathered, in runs of tiles whose chunks do not line up."""
    torch.manual_seed(length)
    start = torch.randint(9000, (70,)).sort().values
    queries, keys = (torch.randint(-99, 99, shape).float() for shape in ((70, 3, 12), (9000, 12)))
    events = torch.randint(9000, (int(start[-1]) + length,)), start, start + length
    exact = top_k(queries.double(), keys.double(), *events, 20)
    assert chosen(top_k(queries, keys, *events, 20)) == chosen(exact)


@pytest.mark.parametrize("in_bytes", [True, False])
@pytest.mark.parametrize("keys", ["near ties", "one large part", "any length", "tiny", "huge"])
def test_rounding_to_bytes_changes_nothing(monkeypatch, keys, in_bytes):
    """Whole numbers, so that float32 is exact, but of more digits than a byte holds."""
    if not in_bytes:
        monkeypatch.setattr(coarse_cpu, "multiplies_bytes", lambda: False)
    (queries, small, *events), bias = problem(1, 12_000, 4, 5000, True, torch.float32)
    torch.manual_seed(0)
    queries, large = torch.randint_like(queries, -300, 300), torch.randint_like(small, -900, 900)
    keys = {
        "near ties": large[0] + small,
        "one large part": torch.cat([large[:1, :1].expand(5000, 1) * 9, small[:, 1:]], 1),
        "any length": large // 2 ** torch.randint(11, (5000, 1)) * (small[:, :1] != 0),
        "tiny": large * 2.0**-110,
        "huge": large * 2.0**90,
    }[keys]
    for each in (bias, None):
        scan = queries, keys, *events
        assert chosen(top_k(*scan, 50, each)) == by_definition(*scan, 50, each)


def test_heads_that_agree_after_many_that_differ_still_find_k():
    """The scan has by then come to expect few turns."""
    torch.manual_seed(0)
    queries, keys = (torch.randint(-99, 99, shape).float() for shape in ((900, 4, 12), (400, 12)))
    queries[-3:] = queries[-3:, :1]
    scan = queries, keys, torch.arange(400), torch.zeros(900).long(), torch.full((900,), 400)
    exact = top_k(queries.double(), keys.double(), *scan[2:], 40)
    assert chosen(top_k(*scan, 40)) == chosen(exact)


def test_a_short_window_beside_a_long_one_yields_only_its_own_events():
    keys, slots = torch.ones(1, 12), torch.zeros(10_003, dtype=torch.int32)
    start, stop = torch.tensor([0, 3]), torch.tensor([3, 10_003])
    found = top_k(-torch.ones(2, 1, 12), keys, slots, start, stop, 50)
    assert chosen(found) == [[0, 1, 2], list(range(9953, 10_003))]


def test_keys_that_do_not_fit_are_refused_before_the_scan():
    (queries, keys, *events), _ = problem(0, 200, 1, 50, False, torch.float32)
    with pytest.raises(IndexError):
        top_k(queries, keys[:10], *events, 5)
    with pytest.raises(ValueError, match="9 windows"):
        top_k(queries, keys[:, :8], *events, 5)
