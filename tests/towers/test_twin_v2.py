from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from recsys.data.store import COMPLETION, SECOND, Histories
from recsys.ops.cluster import cluster
from tests.bench import EPOCH, histories, requests, some_requests
from tests.test_contract import moved_by_the_future
from tests.towers.equations import bench_of, rows_by_hand
from tests.towers.test_twin import twin

SMALL = {"type": "twin-v2", "k": 7, "gamma": 4, "block": 50, "newest": 5}


def entries(source, row, codes):
    """The paper's virtual items, for a row whose T events have these outcome codes."""
    count, found = len(row.times), []
    oldest, singles = max(0, count - source.length), set(range(count))
    for low in range(0, count - source.newest - source.block + 1, source.block):
        if low < oldest:
            continue
        block, inside = np.arange(low, low + source.block), []
        singles -= set(block)
        groups = {
            COMPLETION: np.floor((codes[COMPLETION][block] - 0.5) / 20 * 5),
            "label": codes["label"][block],
            None: 0 * block,
        }[source.group_by]
        for group in np.unique(groups):
            events = block[groups == group]
            items = row.items[events].detach().numpy()
            ends = np.array([0, len(events)])
            parts = cluster(items, np.arange(len(events)), ends, source.gamma, source.split)
            for (a, b), nearest in zip(pairwise(parts.bounds), parts.nearest, strict=True):
                inside.append((events[parts.members[a:b]], events[nearest]))
        found += inside
    found += [(np.array([event]), event) for event in sorted(singles) if event >= oldest]
    for members, nearest in found:
        time = sum(row.times[members].tolist()) // len(members)
        completion = int(codes[COMPLETION][members].mean() + 0.5)
        yield time, nearest, codes["label"][nearest], completion, len(members)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size_bias": False},
        {"split": "binary", "group_by": "outcome"},
        {"split": "balanced", "group_by": "none", "length": 120},
    ],
    ids=str,
)
def test_equations(settings):
    fast, log = bench_of(SMALL | settings), histories([0, 1, 54, 55, 230])
    slow, rows = fast.double(), requests(log, *some_requests(log))
    got = fast.run(fast.batch(log, rows)).interests["it"].vector
    tower, (labels, completions), expected = slow.model.towers[0], slow.model.outcomes, []
    for user, row in zip(rows.user, rows_by_hand(slow, log, rows), strict=True):
        codes = {name: column[log.offsets[user] :] for name, column in log.codes.items()}
        virtual = sorted(entries(*tower.sources, row, codes), key=lambda entry: entry[0])
        time, nearest, label, completion, size = torch.tensor(virtual).long().reshape(-1, 5).T
        buckets = [(1 + (int(row.now) - t) // SECOND).bit_length() - 1 for t in time.tolist()]
        ages, outcomes = (
            slow.tables.weights["age"][buckets],
            labels[label] + completions[completion],
        )
        extra = size.double().log() * settings.get("size_bias", True)
        expected.append(twin(tower, row.items[nearest], ages, outcomes, row.candidate, extra))
    expected = torch.stack(expected)
    torch.testing.assert_close(got.double(), expected, atol=1e-5, rtol=1e-4)
    upstream = torch.randn_like(expected)
    gradients = fast.gradients((got * upstream).sum()), slow.gradients((expected * upstream).sum())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("size_bias", [True, False])
def test_attention_over_clusters_of_identical_events_is_attention_over_those_events(size_bias):
    item = np.repeat(np.int32([3, 9, 27, 81, 243]), [31, 5, 17, 40, 12])
    codes = {"label": 1 + item % 2, COMPLETION: 1 + item % 20}
    log = Histories(np.array([0, 0, 105]), item, EPOCH + item.astype(np.int64) * SECOND, codes)
    rows = requests(log, [1, 1], [EPOCH + 300 * SECOND] * 2, [9, 50])
    events, clusters = (
        bench.run(bench.batch(log, rows)).interests["it"]
        for bench in (
            bench_of({"type": "twin", "k": 105}),
            bench_of(SMALL | {"k": 105, "size_bias": size_bias}),
        )
    )
    assert clusters.found.max() < 40
    assert torch.allclose(clusters.vector, events.vector, atol=1e-5) == size_bias


@pytest.mark.parametrize("block", [7, 50, 1190])
def test_no_later_event_shapes_a_cluster(block):
    bench = bench_of(SMALL | {"k": 3000, "block": block, "newest": 0})
    assert not moved_by_the_future(bench)
    assert moved_by_the_future(bench, leak=1)


def test_a_log_without_play_times_is_grouped_by_its_outcome_or_not_at_all():
    tower, shapes = (bench := bench_of(SMALL)).model.towers[0], bench.model.shapes
    label, _ = shapes.inputs.outcomes
    for outcomes, column in (((label,), "label"), ((), None)):
        fewer = replace(shapes, inputs=replace(shapes.inputs, outcomes=outcomes))
        assert type(tower)(tower.config, fewer).sources[0].group_by == column
