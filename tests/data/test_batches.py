from dataclasses import replace

import numpy as np
import pytest

from recsys.data.dataset import Dataset
from recsys.data.distinct import distinct
from recsys.data.sampler import Sampler, chunks, shared_costs
from recsys.data.store import POSITIVE, SECOND
from tests.bench import Bench, histories, requests, some_requests


@pytest.mark.parametrize("events", ["all", "positive"])
def test_each_window_is_the_last_events_before_the_row(events):
    log = histories([0, 3, 60, 900])
    rows = requests(log, *some_requests(log, each=9))
    batch = Bench("sim-soft", {"history.max_length": 200, "history.events": events}).batch(
        log, rows
    )
    assert batch.slots.keys() == ["lifelong_200", "short_50"]
    for key, length in zip(batch.slots.keys(), (200, 50), strict=True):
        for r, (start, stop) in enumerate(batch.windows[key].T):
            past = np.arange(log.offsets[rows.user[r]], log.offsets[rows.user[r] + 1])
            wanted = (log.codes["label"][past] == POSITIVE) | (events == "all")
            past = past[wanted & (log.time[past] < rows.time[r])][-length:]
            slots, times, outcomes = (
                jagged[key].values()[start:stop].numpy()
                for jagged in (batch.slots, batch.times, batch.outcomes)
            )
            assert batch.item_ids[slots].tolist() == log.item[past].tolist()
            assert times.tolist() == log.time[past].tolist()
            codes = np.column_stack([log.codes["label"][past], log.codes["completion"][past]])
            assert batch.outcome_codes.numpy()[outcomes].tolist() == codes.tolist()


def test_a_batch_grows_with_its_events_and_not_with_rows_times_length():
    log = histories([10_000] * 100)
    users = np.repeat(np.arange(1, 101), 20)
    times = log.time[log.offsets[users + 1] - 1] + SECOND
    rows = replace(requests(log, users, times, users), user_id=users % 10)
    batch = Bench("twin").batch(log, rows)
    assert batch.slots.length_per_key() == [100 * 10_000, 100 * 50]


def test_evaluation_batches_are_bounded_in_events():
    positions = np.arange(5000)
    parts = chunks(positions, np.full(5000, 1_000_000))
    assert max(map(len, parts)) < 10
    assert np.concatenate(parts).tolist() == positions.tolist()


@pytest.mark.parametrize("bound", [10, 10**9], ids=["by table", "by sorting"])
def test_distinct(bound):
    values, places = distinct([np.array([7, 2]), np.array([], int), np.array([2, 9, 7])], bound)
    assert values.tolist() == [2, 7, 9]
    assert places.tolist() == [1, 0, 0, 2, 1]


@pytest.mark.parametrize("bound", [1, 63, 64, 65, 128, 5000])
def test_distinct_is_numpys_unique_at_every_edge_of_a_word(bound):
    ids = np.append(np.random.default_rng(bound).integers(bound, size=300), bound - 1)
    given = ids.astype(np.int32)
    np.testing.assert_equal(distinct([given], bound), np.unique(ids, return_inverse=True))
    assert (given == ids).all()
    with pytest.raises(IndexError):
        distinct([given + 1], bound)


def test_an_epoch_is_every_training_row_once(data):
    dataset = Dataset.open(data)
    positions = dataset.rows("train")
    sampler = Sampler(dataset, positions, batch_size=100, rows_per_history=7, seed=0)
    steps = [sampler.rows(step) for step in range(sampler.steps_per_epoch)]
    assert {len(rows) for rows in steps[:-1]} == {100}
    assert max(np.diff(rows.groups).max() for rows in steps) == 7
    seen = sorted(row for rows in steps for row in zip(rows.time, rows.item, strict=True))
    log = dataset.histories
    assert seen == sorted(zip(log.time[positions], log.item[positions], strict=True))


def test_rows_that_share_a_long_history_share_a_batch():
    rows, costs = np.arange(256), np.full(256, 10**6)

    def batches(user, cut):
        return len(chunks(rows, shared_costs(costs, user, cut)))

    assert batches(rows * 0, rows) == 1
    assert batches(rows, rows) == batches(rows * 0, rows * 10**6) == len(chunks(rows, costs)) > 30
