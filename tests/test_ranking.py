"""Ranks, their metrics and sampled items, on arrays."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from recsys.data.draws import Pairs, rivals, seen_items, shared_sample, with_negatives
from recsys.data.store import NEGATIVE, POSITIVE, Histories
from recsys.errors import UserError
from recsys.evaluation import ranking
from recsys.evaluation.ranking import Places, among, among_all, report
from tests.bench import requests

NONE = Pairs(*np.zeros((2, 0), np.int64))


def log_of(*users):
    items = np.concatenate(users).astype(np.int32)
    offsets = np.cumsum([0, 0, *map(len, users)])
    return Histories(offsets, items, np.arange(len(items)))


def test_ranking_in_blocks_equals_sorting(monkeypatch):
    monkeypatch.setattr(ranking, "_ITEMS", 16)
    monkeypatch.setattr(ranking, "_ROWS", 7)
    rng = np.random.default_rng(0)
    queries, table = (torch.tensor(rng.integers(-2, 3, (n, 4))).float() for n in (30, 50))
    own, scores = rng.integers(1, 50, 30), (queries @ table.T).numpy()
    barred = rng.random(scores.shape) < 0.2
    barred[np.arange(30), own], barred[:, 0] = False, False
    places = among_all(queries, own, lambda ids: table[ids], 50, Pairs(*barred.nonzero()))
    others, mine = np.where(barred, -np.inf, scores)[:, 1:], scores[np.arange(30), own, None]
    np.testing.assert_array_equal(places.above, (others > mine).sum(1))
    np.testing.assert_array_equal(places.tied, (others == mine).sum(1))


def test_metrics_of_known_places():
    # First; third; tied for 10th and 11th; 100th.
    found = report(Places(np.array([0, 2, 9, 99]), np.array([1, 1, 2, 1])), np.array([0, 5, 5, 10]))
    assert found["hr@1"] == 1 / 4
    assert found["hr@10"] == 2.5 / 4
    assert found["ndcg@10"] == pytest.approx((1 + 1 / 2 + 1 / np.log2(11) / 2) / 4)
    assert found["mrr"] == pytest.approx((1 + 1 / 3 + (1 / 10 + 1 / 11) / 2 + 1 / 100) / 4)
    bands = [(band["from"], band["rows"], band["hr@10"]) for band in found["by_history_length"]]
    assert bands == [(0, 1, 1.0), (1, 2, 0.75), (10, 1, 0.0)]


def test_no_rows_leave_the_metrics_undefined():
    nothing = np.zeros(0, np.int64)
    assert report(Places(nothing, nothing), nothing)["ndcg@10"] is None


def test_a_constant_scorer_gets_chance():
    torch.manual_seed(0)
    queries, key, own = torch.randn(40, 64), torch.randn(64), np.arange(1, 41)

    def keys(ids):
        return key.repeat(len(ids), 1)

    assert report(among_all(queries, own, keys, 201, NONE), own)["hr@10"] == pytest.approx(10 / 200)
    sampled = among(queries, own, keys, np.tile(np.arange(50, 150), (40, 1)))
    assert report(sampled, own)["hr@10"] == pytest.approx(10 / 101)


@pytest.mark.parametrize("broken", ["query", "item"])
def test_a_nan_is_an_error(broken):
    queries, table, own = torch.ones(2, 4), torch.ones(9, 4), np.array([1, 2])
    (queries if broken == "query" else table)[-1] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        among_all(queries, own, lambda ids: table[ids], 9, NONE)
    with pytest.raises(UserError, match="not finite"):
        among(queries, own, lambda ids: table[ids], np.array([[8], [8]]))


def test_rivals_are_uniform_over_the_unseen_and_the_same_in_any_batch():
    log = log_of([1, 4, 4, 9], [2, 3])

    def draw(users, items):
        rows = requests(log, users, [99] * len(users), items)
        return rivals(rows, seen_items(rows, log, 10), 10, 3000)

    together = draw([1, 2], [5, 1])
    for drawn, allowed in zip(together, ([2, 3, 6, 7, 8], [4, 5, 6, 7, 8, 9]), strict=True):
        items, counts = np.unique(drawn, return_counts=True)
        assert items.tolist() == allowed
        np.testing.assert_allclose(counts, 3000 / len(allowed), rtol=0.15)
    np.testing.assert_array_equal(draw([2], [1])[0], together[1])


def test_sampling_ends_for_a_user_who_has_seen_every_item():
    log = log_of([1, 2, 3, 4], [1, 2, 3])
    rows = requests(log, [1, 2], [99, 99], [2, 4])
    drawn = rivals(rows, seen_items(rows, log, 5), 5, 50)
    assert [set(row) for row in drawn.tolist()] == [{1, 3, 4}, {4}]
    clicks = with_negatives(rows, np.arange(1, 5), 50, ())
    assert [set(row) for row in clicks.item.reshape(2, 51)[:, 1:].tolist()] == [
        {1, 3, 4},
        {1, 2, 3},
    ]


def test_a_sampled_row_differs_from_its_positive_in_the_item_alone():
    rows = requests(log_of([1, 2], [3]), [1, 1, 2], [1, 2, 9], [2, 7, 5])
    found = with_negatives(rows, np.array([2, 5, 7]), 2, ("duration",))
    assert found.item[::3].tolist() == [2, 7, 5]
    assert found.codes["label"].tolist() == [POSITIVE, NEGATIVE, NEGATIVE] * 3
    assert "duration" not in found.codes
    assert found.groups.tolist() == [0, 6, 9]
    np.testing.assert_array_equal(found.cut, rows.cut.repeat(3))


def test_shared_negatives_are_distinct_and_follow_the_step():
    pool = np.arange(100, 200)
    samples = [shared_sample(pool, 30, 0, step).tolist() for step in (0, 0, 1)]
    assert [a == b for a, b in pairwise(samples)] == [True, False]
    assert len(set(samples[0]) & set(pool)) == 30
    np.testing.assert_array_equal(shared_sample(pool, 100, 0, 0), pool)
