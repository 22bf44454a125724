import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.bench import EPOCH, catalog, histories, requests, some_requests
from tests.towers.equations import bench_of, best_first, check


def exact_search(esu, row, chosen):
    z = torch.cat([row.items, row.ages + row.outcomes], 1)[chosen]
    heads = [
        ((z @ w_b.T) @ (w_a @ row.candidate)).softmax(0) @ z
        for w_a, w_b in zip(esu.w_a, esu.w_b, strict=True)
    ]
    return torch.cat(heads)


def relevance(tower, row):
    return (row.items @ tower.w_b[0].T) @ (tower.w_a[0] @ row.candidate)


def test_short_term_attention():
    check(
        {"type": "attention", "length": 7},
        lambda tower, row: exact_search(tower.esu, row, slice(-7, None)),
    )


def test_soft_search():
    check(
        {"type": "sim-soft", "k": 5},
        lambda tower, row: exact_search(tower.esu, row, best_first(relevance(tower, row))[:5]),
    )


def test_soft_search_for_all_events_is_full_attention():
    check({"type": "sim-soft", "k": 80}, lambda t, row: exact_search(t.esu, row, slice(None)))


def test_auxiliary_loss():
    def equations(tower, row):
        interest = relevance(tower, row) @ row.items / max(len(row.items), 1)
        logit = tower.auxiliary(torch.cat([interest, row.candidate]))[0]
        return F.softplus(logit) - row.label * logit

    check({"type": "sim-soft", "k": 5}, equations, loss="gsu")


def test_the_auxiliary_sample_is_distinct_events_from_the_whole_window():
    bench, log = bench_of({"type": "sim-soft", "length": 500}), histories([5, 90, 700])
    batch = bench.batch(log, requests(log, *some_requests(log)))
    context = bench.model.context(batch, bench.tables.embed(batch))
    history = context.history(*bench.model.towers[0].sources)
    for start, stop, sample in zip(history.start, history.stop, history.sample(32), strict=True):
        taken = sample[sample >= 0].unique()
        assert len(taken) == min(32, stop - start)
        steps = torch.cat([start[None] - 1, taken, stop[None]]).diff()
        assert steps.min() > 0
        assert steps.max() <= (stop - start) // 32 + 1


@pytest.mark.parametrize(
    "levels", [{"category": 6}, {"item_id": 1, "author_id": 2, "category": 3}], ids=str
)
def test_hard_search(levels):
    def keys(column, item):
        if column == "item_id":
            return {item}
        return set(catalog_items[column].take(np.array([item])).values)

    def equations(tower, row):
        chosen = []
        for column, cap in levels.items():
            wanted = keys(column, row.candidate_id)
            same = [j for j, item in enumerate(row.item_ids) if keys(column, item) & wanted]
            chosen += [j for j in same if j not in chosen][-cap:]
        return exact_search(tower.esu, row, chosen)

    catalog_items = catalog().items
    check({"type": "sim-hard", "key": list(levels), "k": list(levels.values())}, equations)


def test_two_unknown_categories_do_not_match():
    bare = np.flatnonzero(np.diff(catalog().items["category"].offsets) == 0)
    bench, log = bench_of({"type": "sim-hard"}), histories([len(bare)])
    log.item[:] = bare
    rows = requests(log, [1, 1], [2 * EPOCH] * 2, bare[:2])
    interest = bench.run(bench.batch(log, rows)).interests["it"]
    assert interest.found.tolist() == [0, 0]
    assert interest.vector.count_nonzero() == 0
