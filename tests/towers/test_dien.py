from dataclasses import replace

import numpy as np
import pytest
import torch

from recsys.data.negatives import Negatives
from recsys.data.sources import Recent
from tests.bench import EPOCH, ITEMS, catalog, histories, requests
from tests.towers.equations import bench_of, check
from tests.towers.recurrences import states, window

DIEN = {"type": "dien", "length": 15, "block": 4}


def dien(tower, row):
    interests = states(tower.extractor, row.events[window(row, 15, 4)])[1:]
    attention = (interests @ tower.w[0] @ row.candidate).softmax(0)
    h, kind = torch.zeros_like(row.candidate), tower.config.evolution
    for interest, a in zip(interests, attention, strict=True):
        x = a * interest if kind == "aigru" else interest
        x_u, x_r, x_n = (tower.w_x(x) + tower.bias).chunk(3)
        h_u, h_r, h_n = tower.w_h(h).chunk(3)
        u, r = (x_u + h_u).sigmoid(), (x_r + h_r).sigmoid()
        u = {"augru": a * u, "agru": a, "aigru": u}[kind]
        h = (1 - u) * h + u * (x_n + r * h_n).tanh()
    return h


@pytest.mark.parametrize("evolution", ["augru", "agru", "aigru"])
def test_dien(evolution):
    check(DIEN | {"evolution": evolution}, dien)


def test_auxiliary_loss(monkeypatch):
    """With the draw pinned to the event's own item, which the equations can follow."""
    monkeypatch.setattr(Negatives, "open", Recent.open)

    def equations(tower, row):
        kept = window(row, 15, 4)
        h = states(tower.extractor, row.events[kept])[1:-1]
        chance = (h * row.items[kept][1:]).sum(1).sigmoid()
        return -(chance.log() + (1 - chance).log()).sum() / max(1, len(h))

    check(DIEN, equations, loss="next_event")


def test_the_loss_raises_the_next_item_and_lowers_the_drawn_one():
    bench, log = bench_of(DIEN), histories([2])
    log.item[:] = 5, 6
    rows = replace(requests(log, [1], [2 * EPOCH], [5]), shared=np.array([6, 9]))
    batch = bench.batch(log, rows)
    context = bench.model.context(batch, bench.tables.embed(batch))
    tower = bench.model.train().towers[0]
    real, drawn = (context.history(source) for source in tower.sources)
    assert batch.item_ids[drawn.slots[1]] == 9
    h = states(tower.extractor, real.embed(torch.tensor([0])))[1]
    true, false = (h @ context.items[each.slots[1]] for each in (real, drawn))
    expected = -true.sigmoid().log() - (1 - false.sigmoid()).log()
    torch.testing.assert_close(tower(context).losses["next_event"][0], expected)


def test_negatives_are_other_shared_items_whatever_the_batch():
    log = histories([3000, 3000])
    read = Negatives("negatives", 3000).open(log, catalog(), {})
    rows = replace(requests(log, [1, 2], [2 * EPOCH] * 2, [5, 5]), shared=np.arange(1, ITEMS, 2))
    drawn = read(rows).item
    assert (drawn != log.item).all()
    assert set(drawn) == set(rows.shared)
    np.testing.assert_array_equal(read(rows.part(1, 2)).item, drawn[3000:])
    assert (read(replace(rows, noise=rows.noise + 1)).item != drawn).mean() > 0.9
