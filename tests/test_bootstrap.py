from types import SimpleNamespace

import numpy as np
import pytest
import torch

from recsys.data.store import Bags
from recsys.evaluation import bootstrap, click, diagnostics, ranking
from recsys.evaluation.bootstrap import RESAMPLES, Bootstrap
from recsys.evaluation.standings import Contender, standings
from recsys.model.tower import Attention


def written_out(resampler, users, index):
    """A resample's rows, and their users: each copy of a user is a new one."""
    copies = resampler.counts[resampler.unit, index].astype(int)
    rows = np.repeat(np.arange(len(users)), copies)
    return rows, users[rows] * 100 + np.concatenate([np.arange(n) for n in copies])


@pytest.mark.parametrize("most_units", [8192, 7])
def test_resampled_metrics_equal_those_of_the_resample_written_out(monkeypatch, most_units):
    monkeypatch.setattr(bootstrap, "_MOST_UNITS", most_units)
    rng = np.random.default_rng(0)
    users, labels = 3 * rng.integers(40, size=200), rng.random(200) < 0.3
    scores = (0.2 * labels + 0.7 * rng.random(200)).round(1) + 0.05  # with many ties
    above, tied = rng.integers(20, size=200), rng.integers(1, 4, size=200)
    resampler = Bootstrap(users)
    fast = resampler.clicks(labels, scores) | resampler.next_items(ranking.Places(above, tied))

    assert (resampler.counts.sum(0) == min(most_units, resampler.users)).all()
    assert all(len(set(resampler.unit[users == user])) == 1 for user in users)
    for index in range(0, RESAMPLES, 50):
        rows, owners = written_out(resampler, users, index)
        slow = click.metrics(labels[rows], scores[rows], owners)
        slow |= ranking.report(ranking.Places(above[rows], tied[rows]), rows)
        wins = np.sign(scores[rows][labels[rows], None] - scores[rows][~labels[rows]])
        assert slow["auc"] == pytest.approx((1 + wins.mean()) / 2)
        assert {name: fast[name][index] for name in fast} == pytest.approx(
            {n: slow[n] for n in fast}
        )


def test_equal_models_of_three_seeds_seldom_seem_to_differ():
    pairs = np.random.default_rng(0).normal(size=(1000, 2, 3))
    ends = [bootstrap.interval(a.mean() - b.mean() + bootstrap.seed_noise(a, b)) for a, b in pairs]
    assert 0.02 < np.mean([not low <= 0 <= high for low, high in ends]) < 0.07


def judge(users=500, **by_model):
    """Models whose seeds score as given. Users move all of them alike, by far more than a gap."""
    swing = np.random.default_rng(0).normal(0, 0.05, RESAMPLES)

    def run(seed, auc, ms):
        return dict.fromkeys(["curve", "calibration", "attention"]) | {
            "seed": seed,
            "users": users,
            "metrics": {"rows": 1000, "auc": auc, "by_history_length": []},
            "resampled": {"auc": auc + swing},
            "cost": {"request_ms": ms},
            "diversity": {},
            "search": {},
        }

    results = standings(
        [
            Contender(name, {}, [run(seed, auc, ms) for seed, auc in enumerate(aucs)])
            for name, (ms, *aucs) in by_model.items()
        ]
    )
    return {model["name"]: model["verdict"] for model in results["models"]}, results["answer"]


def test_a_small_steady_gap_is_real_because_the_resamples_are_paired():
    verdicts, answer = judge(a=(1, 0.700, 0.701, 0.700), b=(9, 0.705, 0.706, 0.705))
    assert verdicts == {"b": "best", "a": "behind"}
    assert answer[0] == "Use b: its lead is real."


def test_a_gap_within_the_seeds_spread_is_a_tie_and_the_cheaper_model_is_named():
    verdicts, answer = judge(a=(1, 0.69, 0.71, 0.70), b=(9, 0.695, 0.715, 0.705))
    assert verdicts == {"b": "best", "a": "tied"}
    assert answer[0] == "Use b, but its lead may be chance."
    assert "use a: it scores 9.0× as fast" in answer[-1]


def test_a_handful_of_users_gets_no_verdict():
    assert judge(users=3, a=(1, 0.6), b=(1, 0.7))[0] == {"b": "best", "a": "unknown"}


def test_a_search_is_judged_by_events_and_not_by_their_places():
    def attention(events, positions, weights):
        events = torch.tensor(events)  # one item twice: only the time tells them apart
        history = SimpleNamespace(slots=events // 2, times=events, outcomes=events * 0)
        return Attention(history, torch.tensor(positions), torch.tensor(weights)[:, None])

    weights = [[(1 + i) / 210 for i in range(20)], [0.0] * 20]
    full = attention(list(range(20)), [list(range(20)), [-1] * 20], weights)
    found = attention([0, 10, 19], [[0, 1, 2, -1], [-1] * 4], [[0.0] * 4] * 2)
    quality = diagnostics.search_quality(found, full)
    expected = {"recall": 2 / 10, "weight": (1 + 11 + 20) / 210, "chance": 3 / 20}
    assert {key: values[0] for key, values in quality.items()} == pytest.approx(expected)
    assert all(np.isnan(values[1]) for values in quality.values())


def test_diversity_and_calibration_of_known_scores():
    items = np.arange(20)
    scores = np.stack([-items, -abs(items - 9.5)])  # the top ten are 0-9 and 5-14
    found = diagnostics.diversity(items, scores, Bags.of(1 + items // 10))
    assert found == {"categories": 1.5, "overlap": 0.5}
    bins = diagnostics.calibration(np.array([0, 0, 1, 0, 1, 1]), np.repeat([0.25, 0.5], [4, 2]))
    assert bins == {"predicted": [0.25, 0.5], "observed": [0.25, 1.0]}
