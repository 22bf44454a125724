import numpy as np

from recsys.data import similar
from recsys.ops.cluster import assign, k_means
from tests.bench import EPOCH, ITEMS, histories, requests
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

    one = source.learn(None, vectors, 0, 1)["key"]
    three = np.concatenate([source.learn(None, vectors, part, 3)["key"] for part in range(3)])
    assert one.tolist() == three.tolist()
    assert np.flatnonzero(one == 0).tolist() == [0, 5, 6]
