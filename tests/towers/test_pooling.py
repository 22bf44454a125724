import pytest
import torch

from recsys.model import sharing
from recsys.model.towers import avg_pool
from tests.towers.equations import check


@pytest.mark.parametrize(("events_a_part", "reads"), [(7, 0), (1000, 0), (1000, 1000)])
def test_average_pool(monkeypatch, events_a_part, reads):
    monkeypatch.setattr(avg_pool, "_LEAST_READS", reads)
    monkeypatch.setattr(sharing, "_EVENTS_A_PART", events_a_part)

    def equations(_, row):
        recent = row.events[-20:]
        return recent.sum(0) / max(len(recent), 1)

    check({"type": "avg-pool", "length": 20}, equations)


def test_din():
    def equations(tower, row):
        e, a = row.events[-20:], row.candidate.expand_as(row.events[-20:])
        hidden = tower.unit.first(torch.cat([e, a, e - a, e * a], 1)).relu()
        return tower.unit.last(hidden)[:, 0] @ e

    check({"type": "din", "length": 20}, equations)
