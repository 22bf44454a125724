import torch

from tests.towers.equations import check


def test_average_pool():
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
