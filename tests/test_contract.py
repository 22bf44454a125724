"""What holds for every preset. A new preset in `configs/` is tested here without being named."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from recsys.data.store import SECOND, Histories, offsets_of
from tests import bench
from tests.bench import EPOCH, ITEMS, PRESETS, Bench, histories, requests, some_requests

LENGTHS = [0, 1, 3, 99, 100, 101, 700, 2600]  # around the presets' K, and well past it
VARIANTS = {
    "sim-vectors": ("sim-soft", {"model.towers.long.type": "sim-vectors"}),
    "positive hybrid": ("hybrid", {"history.events": "positive"}),
    "no towers": ("din", {"model.towers.recent": None}),
}


@pytest.fixture(scope="module", params=[*PRESETS, *VARIANTS])
def model(request):
    return Bench(*VARIANTS.get(request.param, [request.param]))


def another_future(log, now):
    """The same events before `now`; others, and more of them, from `now` on."""
    rng, keep, lengths = np.random.default_rng(5), [], []
    for low, high in zip(log.offsets, log.offsets[1:], strict=False):
        keep.append(np.r_[np.arange(low, high), np.full(30 * (high > low), -1)])
        lengths.append(len(keep[-1]))
    source = np.concatenate(keep).astype(np.int64)
    future = (source < 0) | (log.time[source] >= now)
    codes = bench.random_codes(rng, len(source))
    return Histories(
        offsets_of(np.array(lengths)),
        np.where(future, rng.integers(1, ITEMS, len(source)), log.item[source]).astype(np.int32),
        np.where(future, now, log.time[source]),
        {name: np.where(future, codes[name], log.codes[name][source]) for name in codes},
    )


def moved_by_the_future(model, leak=0):
    log = histories([40, 2600])
    now = log.time[2400]
    scores = []
    for events, label in ((log, 1), (another_future(log, now), 2)):
        # The later rows bring the future into the batch, where the first ones must not see it.
        rows = requests(events, [1, 2, 2, 2], [now, now, now, now + 10**9 * SECOND], [5, 6, 7, 8])
        codes = dict(rows.codes, label=np.full(4, label))
        rows = replace(rows, codes=codes, cut=rows.cut + np.array([0, leak, leak, 0]))
        with torch.no_grad():
            scores.append(model.run(model.batch(events, rows)).logits[:3])
    return not torch.allclose(*scores, atol=1e-5, rtol=0)


def test_a_score_depends_on_nothing_at_or_after_its_time(model):
    assert not moved_by_the_future(model)


def losses(model, log, rows):
    """[R, losses] as in training, but with the same dropout: none."""
    batch = model.batch(log, replace(rows, shared=np.arange(1, 9, dtype=np.int32)))
    for module in model.model.modules():
        module.training = not isinstance(module, torch.nn.Dropout)
    try:
        with torch.no_grad():
            return torch.stack(list(model.run(batch).losses.values()), 1)
    finally:
        model.model.eval()


def test_a_rows_losses_depend_neither_on_its_future_nor_on_other_rows(model):
    log = histories([40, 700])
    now, later = log.time[600], log.time[610]
    alone = losses(model, log, requests(log, [2], [now], [6]))
    other = another_future(log, now)
    beside = losses(model, other, requests(other, [1, 2, 2], [now, now, later], [5, 6, 7]))
    torch.testing.assert_close(beside[1:2], alone, atol=1e-4, rtol=1e-4)


def test_that_check_notices_a_planted_leak():
    assert moved_by_the_future(Bench("sim-soft"), leak=1)


def test_a_score_is_the_same_alone_and_in_any_batch(model):
    log = histories(LENGTHS)
    asked = some_requests(log)
    together = model.scores(log, *asked)
    order = np.random.default_rng(0).permutation(len(together))
    shuffled = model.scores(log, *(column[order] for column in asked))
    torch.testing.assert_close(shuffled, together[order], atol=1e-5, rtol=1e-5)
    for i in (0, 7, 11, 19, 30, 31):
        alone = model.scores(log, *(column[i : i + 1] for column in asked))
        torch.testing.assert_close(alone, together[i : i + 1], atol=1e-5, rtol=1e-5)


def test_fast_paths_equal_the_references_in_outputs_and_gradients(model):
    log = histories([0, 3, 101, 700])
    batch = model.batch(log, requests(log, *some_requests(log)))
    results = []
    for each in (model, model.double()):
        logits = each.run(batch).logits
        results.append(each.gradients(logits.sum()) | {"logits": logits.double()})
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("lengths", [[0], [0, 0, 0], [1, 1], [99, 99], [100], [101, 101]], ids=str)
def test_losses_and_gradients_are_finite_at_the_edges(model, lengths):
    log, users = histories(lengths), 1 + np.arange(len(lengths))
    rows = requests(log, users, [2 * EPOCH] * len(users), users)
    batch = model.batch(log, replace(rows, shared=np.arange(1, 9, dtype=np.int32)))
    model.model.train()
    try:
        losses = model.run(batch).losses
    finally:
        model.model.eval()
    assert losses
    assert all(loss.shape == (len(users),) and loss.isfinite().all() for loss in losses.values())
    gradients = model.gradients(sum(loss.sum() for loss in losses.values()))
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_unknown_users_and_items_score_finitely(model):
    log = histories([20])
    log = replace(log, item=np.where(np.arange(20) % 2, log.item, 0).astype(np.int32))
    assert model.scores(log, [0, 0, 1, 1], [2 * EPOCH] * 4, [0, 5, 0, 5]).isfinite().all()


def test_shifting_all_times_changes_nothing(model):
    """Seconds apart near 1.7e9 survive only if no time is ever a float32."""
    log = histories([150])
    users, times, items = some_requests(log)
    early = replace(log, time=log.time - EPOCH)
    expected = model.scores(early, users, times - EPOCH, items)
    torch.testing.assert_close(model.scores(log, users, times, items), expected, atol=1e-6, rtol=0)
