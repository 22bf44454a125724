"""The source of clusters: what rows see, and how it is split, sliced and extended."""

from dataclasses import replace

import numpy as np
import pytest

from recsys.data import clusters
from recsys.data.batch import Batcher
from recsys.data.clusters import Clusters
from recsys.data.sources import learned_by_user
from recsys.data.store import COMPLETION, Histories
from tests.bench import EPOCH, ITEMS, Bench, catalog, histories, requests, some_requests

SOURCE = Clusters(
    length=300, block=50, newest=5, gamma=6, split="adaptive", group_by=COMPLETION, groups=5
)
TABLE = np.random.default_rng(0).standard_normal((ITEMS, 16), np.float32)


class Vectors:
    def __init__(self):
        self.asked = []

    def __call__(self, ids):
        self.asked.append(len(ids))
        return TABLE[ids]


def alone(log, user, keep=slice(None)):
    at = np.arange(log.offsets[user], log.offsets[user + 1])[keep]
    codes = {name: column[at] for name, column in log.codes.items()}
    return Histories(np.array([0, len(at)]), log.item[at], log.time[at], codes)


def test_a_window_stands_for_exactly_its_events_in_time_order():
    log = histories([0, 3, 54, 55, 299, 1000])
    rows = requests(log, *some_requests(log, each=30))
    spans = SOURCE.open(log, catalog(), SOURCE.learn(log, catalog(), Vectors(), 0, 1))(rows)
    assert spans.lengths.sum() == len(spans.item)
    assert spans.size.max() == SOURCE.gamma
    for user, cut, start, stop in zip(rows.user, rows.cut, spans.start, spans.stop, strict=True):
        times, window = log.time[log.offsets[user] : cut][-300:], slice(start, stop)
        assert spans.size[window].sum() == len(times)
        assert (np.diff(np.r_[times[:1], spans.time[window], times[-1:]]) >= 0).all()
        assert spans.time[window][-5:].tolist() == times[-5:].tolist()


def test_rows_near_in_time_share_their_entries():
    log = histories([300])
    rows = requests(log, [1] * 30, log.time[265:295], [1] * 30)
    spans = SOURCE.open(log, catalog(), SOURCE.learn(log, catalog(), Vectors(), 0, 1))(rows)
    assert len(spans.item) == spans.stop[-1] - spans.start[-1] < 150


def test_an_unknown_completion_is_a_group_of_its_own():
    log = histories([55])
    log.item[:], log.codes[COMPLETION][:] = 1, np.resize([0, 1, 3, 5, 20], 55)
    log = replace(log, codes={COMPLETION: log.codes[COMPLETION]})
    learned = replace(SOURCE, gamma=20).learn(log, catalog(), Vectors(), 0, 1)
    found = zip(learned["code_0"], learned["size"], strict=True)
    assert sorted(found) == [(0, 10), (2, 20), (5, 10), (20, 10)]


@pytest.mark.parametrize("parts", [2, 3, 40])
def test_parts_make_the_whole_in_equally_many_bounded_lookups(parts, monkeypatch):
    log = histories([700, 0, 60, 420])
    whole = SOURCE.learn(log, catalog(), Vectors(), 0, 1)
    monkeypatch.setattr(clusters, "LOOKUP", 100)
    lookups = [Vectors() for _ in range(parts)]
    pieces = [SOURCE.learn(log, catalog(), lookups[part], part, parts) for part in range(parts)]
    np.testing.assert_equal(
        {name: np.concatenate([p[name] for p in pieces]) for name in whole}, whole
    )
    assert len({len(vectors.asked) for vectors in lookups}) == 1
    assert max(max(vectors.asked) for vectors in lookups) <= 100


@pytest.mark.parametrize("events", ["all", "positive"])
def test_one_users_clusters_are_the_same_stored_supplied_or_extended(events):
    inputs = replace(Bench("twin", {"history.events": events}).model.inputs, sources=(SOURCE,))
    log = histories([130, 470, 90])

    def stored(log):
        return learned_by_user(inputs.sources, Batcher(inputs, log, catalog()).learn(Vectors()))

    def extended(learned, unchanged):
        batcher, vectors = Batcher(inputs, alone(log, 2), catalog(), learned), Vectors()
        batcher.extend(unchanged, vectors)
        batch = batcher(requests(batcher.histories, [0], [2 * EPOCH], [1]))
        assert batch.sizes[SOURCE.key].max() > 1
        return batcher.learned, sum(vectors.asked)

    expected, cost = extended(stored(log)(0), 0)
    for learned, unchanged, most in (
        (stored(log)(2), 470, 0),
        (stored(alone(log, 2, slice(300)))(0), 300, cost - 1),  # events were appended
        (stored(alone(log, 2, np.arange(470) != 170))(0), 170, cost - 1),  # one came late
    ):
        got, asked = extended(learned, unchanged)
        np.testing.assert_equal(got, expected)
        assert asked <= most


def test_histories_that_were_not_clustered_are_refused():
    with pytest.raises(RuntimeError, match="not been clustered"):
        SOURCE.open(histories([55]), catalog(), {})
