from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from recsys.model import sharing
from tests.bench import histories, requests, some_requests
from tests.towers.equations import bench_of, best_first, check
from tests.towers.test_sim import exact_search


def differing_bits(tower, row):
    """[T, bits]"""
    planes = tower.hash.planes
    return (row.items @ planes > 0) != (row.candidate @ planes > 0)


def test_eta():
    def equations(tower, row):
        distances = differing_bits(tower, row).sum(1)
        return exact_search(tower.esu, row, best_first(-distances.double())[:5])

    check({"type": "eta", "k": 5, "bits": 12}, equations)


@pytest.mark.parametrize("events_a_part", [7, 1000])
def test_sdim(monkeypatch, events_a_part):
    monkeypatch.setattr(sharing, "_EVENTS_A_PART", events_a_part)

    def equations(tower, row):
        signatures = differing_bits(tower, row).split(tower.config.bits, 1)
        sums = [row.events[~differs.any(1)].sum(0) for differs in signatures]
        return sum(F.normalize(each, dim=0) for each in sums) / len(sums)

    check({"type": "sdim"}, equations)
    check({"type": "sdim", "length": 5}, lambda tower, row: equations(tower, newest(row, 5)))


def newest(row, count):
    return replace(row, items=row.items[-count:], events=row.events[-count:])


@pytest.mark.parametrize("kind", ["sdim", "avg-pool"])
def test_the_weights_that_explain_an_interest_give_it(kind):
    bench, log = bench_of({"type": kind}), histories([0, 1, 9, 80])
    interest = bench.run(bench.batch(log, requests(log, *some_requests(log)))).interests["it"]
    shown = interest.attention
    pooled = shown.history.pool(shown.weights, shown.positions)[:, 0]
    torch.testing.assert_close(pooled, interest.vector)
    assert torch.equal(interest.found, (shown.weights[:, 0] > 0).sum(1))
