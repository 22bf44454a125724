from dataclasses import replace

import numpy as np
import pytest
import torch

from recsys.errors import UserError
from recsys.model import causal
from tests.bench import EPOCH, ITEMS, Bench, histories, requests, some_requests
from tests.towers.equations import bench_of, check

LENGTH = 20


def interval(times, i, j, most):
    """From event j to event i, in units of the smallest non-zero gap up to i."""
    gaps = [gap for gap in np.diff(times[: i + 1]).tolist() if gap]
    return min(int(times[i] - times[j]) // min(gaps), most) if gaps else 0


def window(row, length=LENGTH):
    return row.events[-length:] * row.events.shape[1] ** 0.5, row.times[-length:]


def self_attention(tower, row):
    config, (x, times) = tower.config, window(row)
    if not len(x):
        return x.sum(0)
    count, places = len(x), tower.places[: len(x)]
    if config.positions == "input":
        x, places = x + places, 0
    else:
        places = torch.stack(places.chunk(2, 1))
    for block in tower.blocks:
        q, *rest = block.w_qkv(block.before_attention(x)).chunk(3, 1)
        q, k, v = (
            each.view(count, config.heads, -1) for each in (q, *(torch.stack(rest) + places))
        )
        z = []
        for i in range(count):
            keys, values = k[: i + 1], v[: i + 1]
            if config.intervals:
                r = [interval(times, i, j, config.max_interval) for j in range(i + 1)]
                keys = keys + tower.interval_keys[:, r].transpose(0, 1)
                values = values + tower.interval_values[:, r].transpose(0, 1)
            recency = tower.recency[:, : i + 1].flip(1).T
            alpha = ((q[i] * keys).sum(2) / q.shape[2] ** 0.5 + recency).softmax(0)
            z.append((alpha[:, :, None] * values).sum(0).flatten())
        x = x + block.w_o(torch.stack(z))
        x = x + block.feed(block.before_feed(x))
    return tower.norm(x[-1])


def test_sasrec():
    check({"type": "sasrec", "length": LENGTH}, self_attention)


def test_tisasrec():
    settings = {"positions": "attention", "intervals": True, "max_interval": 64, "heads": 2}
    check({"type": "sasrec", "length": LENGTH, **settings}, self_attention)


@pytest.mark.parametrize("intervals", [True, False])
def test_temporal_convolution(intervals):
    def equations(tower, row):
        x, times = window(row)
        if not len(x):
            return x.sum(0)
        x = x + tower.places[: len(x)]
        if intervals:
            x = x + tower.gaps[[interval(times, i, max(i - 1, 0), 64) for i in range(len(x))]]
        first, last = tower.weigh[0], tower.weigh[-1]
        w_b, w_u = first.weight.split([x.shape[1], len(row.user)], 1)
        x = x * last((x @ w_b.T + w_u @ row.user + first.bias).relu()).sigmoid()
        for dilation, norm, filters in zip((1, 2, 4), tower.norms, tower.filters, strict=True):
            kernel = filters.weight.unflatten(1, (3, -1)).flip(1).mT
            padded = torch.nn.functional.pad(norm(x).T, (2 * dilation, 0))
            x = x + torch.conv1d(padded, kernel, filters.bias, dilation=dilation).T.relu()
        return tower.norm(x[-1])

    check({"type": "tcn", "length": LENGTH, "intervals": intervals, "max_interval": 64}, equations)


def test_gru4rec():
    def equations(tower, row):
        gru, (events, _) = tower.gru, window(row)
        h = events.new_zeros(gru.hidden_size)
        for event in events:
            r_x, z_x, n_x = (gru.weight_ih_l0 @ event + gru.bias_ih_l0).chunk(3)
            r_h, z_h, n_h = (gru.weight_hh_l0 @ h + gru.bias_hh_l0).chunk(3)
            r, z = (r_x + r_h).sigmoid(), (z_x + z_h).sigmoid()
            h = (1 - z) * (n_x + r * n_h).tanh() + z * h
        return tower.norm(tower.out(h)) * bool(len(events))

    check({"type": "gru4rec", "length": LENGTH}, equations)


def test_caser():
    def equations(tower, row):
        events, _ = window(row, 5)
        image = torch.nn.functional.pad(events, (0, 0, 5 - len(events), 0))
        features = [(tower.vertical.weight @ image).T.flatten()]
        for height, filters in enumerate(tower.horizontal, 1):
            slides = [filters(image[i : i + height].flatten()).relu() for i in range(6 - height)]
            features.append(torch.stack(slides).amax(0))
        z = tower.join(torch.cat(features)).relu()
        return tower.norm(tower.out(torch.cat([z, row.user]))) * bool(len(events))

    check({"type": "caser"}, equations)


def test_matrix_factorisation():
    check({"type": "bpr-mf"}, lambda tower, row: tower.as_item.weight @ row.user)


def test_transrec_moves_the_last_item_and_scores_by_distance():
    check({"type": "transrec"}, lambda tower, row: row.events[-1:].sum(0) + tower.as_item(row.user))
    model, log = Bench("transrec"), histories([9])
    rows = requests(log, [1] * 6, [2 * EPOCH] * 6, range(1, 7))
    batch = model.batch(log, rows)
    output, items = model.run(batch), model.tables.look_up(batch.items)[batch.candidate]
    point = output.interests["user"].vector + model.model.head.bias
    expected = items[:, 0] - (point - items)[:, 1:].square().sum(1)
    torch.testing.assert_close(output.logits[:, 0].diff(), expected.diff(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("tower", ["sasrec", "tcn", "gru4rec"])
def test_training_takes_one_pass_and_equals_scoring_row_by_row(tower, monkeypatch):
    model, log = bench_of({"type": tower, "length": 50, "dropout": 0}), histories([30, 4])
    users, times = np.repeat([1, 2], [30, 4]), log.time + 1
    alone = torch.cat([model.scores(log, [u], [t], [7]) for u, t in zip(users, times, strict=True)])
    module, encoded = model.model.towers[0], []
    encode = module.encode
    monkeypatch.setattr(module, "encode", lambda e, s: encoded.append(len(e)) or encode(e, s))
    model.model.train()
    torch.testing.assert_close(model.scores(log, users, times, [7] * 34), alone, atol=1e-5, rtol=0)
    assert encoded == [34]


@pytest.mark.parametrize("preset", ["tcan", "gru4rec"])
def test_passes_of_any_size_give_the_same(preset, monkeypatch):
    model, log = Bench(preset), histories([0, 2, 9, 30, 80])
    batch = model.batch(log, requests(log, *some_requests(log)))
    whole = model.run(batch)
    monkeypatch.setattr(causal, "_EVENTS_A_PASS", 60)
    monkeypatch.setattr(causal, "_spare", lambda count: 3)
    parts = model.run(batch)
    torch.testing.assert_close(parts.query, whole.query, atol=1e-5, rtol=0)
    gradients = (model.gradients(output.query.sin().sum()) for output in (parts, whole))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    if preset == "gru4rec":
        return
    shown, expected = (output.interests["short"].attention for output in (parts, whole))
    torch.testing.assert_close(shown.weights, expected.weights)
    real = shown.positions >= 0
    assert torch.equal(shown.weights[:, 0] > 0, real)
    torch.testing.assert_close(shown.weights.sum((1, 2)), real.any(1).float())


@pytest.mark.parametrize("preset", ["tcan", "transrec"])
def test_the_loss_is_the_softmax_of_the_scores_that_are_served(preset):
    quiet = ["model.towers.short.dropout=0", "model.towers.long.dropout=0", "model.head.dropout=0"]
    model, log = Bench(preset, quiet if preset == "tcan" else []), histories([9, 3])
    rows = requests(log, [1, 1, 2], [2 * EPOCH] * 3, [5, 30, 8])
    batch = model.batch(log, replace(rows, shared=np.array([8, 3, 5, 9], np.int32)))
    model.model.train()
    got = model.run(batch).losses["next_item"]
    model.model.eval()
    expected = []
    for user, items in ((1, [5, 8, 3, 9]), (1, [30, 8, 3, 5, 9]), (2, [8, 3, 5, 9])):
        each = requests(log, [user] * len(items), [2 * EPOCH] * len(items), items)
        expected.append(-model.run(model.batch(log, each)).logits[:, 0].log_softmax(0)[0])
    expected, upstream = torch.stack(expected), torch.tensor([1.0, -2, 3])
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)
    gradients = (model.gradients(each @ upstream) for each in (got, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("preset", ["tcan", "caser", "bpr-mf", "transrec", "popularity"])
def test_the_query_knows_nothing_of_the_candidate(preset):
    model, log = Bench(preset), histories([9])
    batch = model.batch(log, requests(log, [1] * 50, [2 * EPOCH] * 50, range(ITEMS - 50, ITEMS)))
    output = model.run(batch)
    keys = model.model.item_keys(model.tables.look_up(batch.items)[batch.candidate])
    torch.testing.assert_close(keys @ output.query[0], output.logits[:, 0], atol=1e-5, rtol=0)


def test_a_next_item_head_refuses_a_tower_that_looks_at_the_candidate():
    with pytest.raises(UserError, match="'recent' looks at the candidate"):
        Bench("din", ["model.head.type=next-item"])


def test_a_window_too_long_for_a_causal_tower_is_refused():
    with pytest.raises(UserError, match=r"model\.towers\.short: it reads at most 1,024 events"):
        Bench("sasrec", ["history.max_length=10000"])
