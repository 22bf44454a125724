from dataclasses import replace

import numpy as np

from recsys.data import similar
from recsys.ops.cluster import assign, k_means
from tests.bench import EPOCH, ITEMS, catalog, histories, requests
from tests.towers.equations import bench_of, check, rows_by_hand
from tests.towers.test_sim import exact_search

TOWER = {"type": "sim-cluster", "clusters": 9, "k": 4}


def test_equations():
    log = histories([ITEMS])
    log.item[:] = np.arange(ITEMS)
    (row,) = rows_by_hand(bench_of(TOWER).double(), log, requests(log, [1], [2 * EPOCH], [1]))
    vectors = row.items.detach().numpy()[1:]  # item 0 is the unknown one
    key = np.r_[-1, assign(vectors, k_means(vectors, 9))]

    def equations(tower, row):
        same = np.flatnonzero(key[row.item_ids] == key[row.candidate_id])
        return exact_search(tower.esu, row, same[-4:])

    check(TOWER, equations)


def test_any_number_of_parts_gives_the_same_keys_and_none_to_unknown_items(monkeypatch):
    monkeypatch.setattr(similar, "LOOKUP", 64)
    (source,) = bench_of(TOWER).model.inputs.sources
    table = np.random.default_rng(0).standard_normal((ITEMS, 8), np.float32)
    table[[5, 6]] = 0

    def vectors(ids):
        assert len(ids) <= 64
        return table[ids]

    known = catalog()
    one = source.learn(None, known, vectors, 0, 1)["key"]
    three = np.concatenate([source.learn(None, known, vectors, i, 3)["key"] for i in range(3)])
    assert one.tolist() == three.tolist()
    assert np.flatnonzero(one == 0).tolist() == [0, 5, 6]


def test_items_that_come_after_training_are_assigned_but_move_no_centre():
    (source,) = bench_of(TOWER).model.inputs.sources
    known = replace(catalog(), training_items=lambda: np.arange(1, 200))
    table = np.random.default_rng(0).standard_normal((ITEMS, 8), np.float32)
    before = source.learn(None, known, table.__getitem__, 0, 1)["key"]
    table[200:] = 5 + table[200:]
    after = source.learn(None, known, table.__getitem__, 0, 1)["key"]
    assert before[:200].tolist() == after[:200].tolist()
    assert after[200:].all()
