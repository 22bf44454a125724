import numpy as np
import pytest
import torch
import torch.nn.functional as F

from recsys.errors import UserError
from recsys.model.sharing import Prefixes
from tests.bench import EPOCH, Bench, histories, requests, some_requests
from tests.towers.equations import best_first, check, rows_by_hand
from tests.towers.recurrences import states, window
from tests.towers.test_sim import exact_search, relevance

LENGTH, BLOCK = 15, 4
WINDOW = {"length": LENGTH, "block": BLOCK}


def attend(unit, v, q):
    q = q.expand_as(v)
    return unit.last(unit.first(torch.cat([v, q, v - q, v * q], 1)).relu())[:, 0].softmax(0)


def long_term(tower, row):
    e = row.events[window(row, LENGTH, BLOCK)]
    return attend(tower.unit, tower.w_l(e), row.user) @ e


def short_term(tower, row):
    e = row.events[window(row, LENGTH, BLOCK)]
    o = states(tower.recurrence, e)[1:]
    return attend(tower.unit, tower.w_s(o), states(tower.query, e)[-1]) @ o


def fuse(fusion, row, u_l, u_s):
    """The gated interest, the gate and the contrastive loss, joined."""
    config, loss = fusion.config, u_l.new_zeros(1)
    if config.gate is None:
        h = states(fusion.gru, row.events[window(row, LENGTH, BLOCK)])[-1]
        g = fusion.mlp(torch.cat([h, row.candidate, u_l, u_s])).sigmoid()
    else:
        g = u_l.new_full((1,), config.gate)

    def f(a, p, q):
        if config.contrast == "bpr":
            return F.softplus(a @ q - a @ p)
        return (torch.dist(a, p) - torch.dist(a, q) + config.margin).clamp(min=0)

    if len(row.events) > config.threshold:
        p_l, p_s = row.events.mean(0), row.events[-config.recent :].mean(0)
        loss = loss + f(u_l, p_l, p_s) + f(p_l, u_l, u_s) + f(u_s, p_s, p_l) + f(p_s, u_s, u_l)
    return torch.cat([g * u_l + (1 - g) * u_s, g, loss])


def check_fusion(preset, overrides, interests):
    """`interests(model, row)` gives u_l and u_s."""
    fusion = {"model.fusion.gate_length": LENGTH, "model.fusion.block": BLOCK}
    fast, log = Bench(preset, fusion | overrides), histories([0, 5, 6, 40])
    slow, rows = fast.double(), requests(log, *some_requests(log))
    fast.model.train()
    fused = fast.run(fast.batch(log, rows)).interests["fusion"]
    got = torch.column_stack([fused.vector, fused.notes["gate"], fused.losses["contrastive"]])
    by_hand = rows_by_hand(slow, log, rows)
    expected = torch.stack([fuse(slow.model.fusion, r, *interests(slow.model, r)) for r in by_hand])
    torch.testing.assert_close(got.double(), expected, atol=1e-5, rtol=1e-4)
    upstream = torch.randn_like(expected)
    gradients = fast.gradients((got * upstream).sum()), slow.gradients((expected * upstream).sum())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_long_term_encoder():
    check({"type": "clsr-long", **WINDOW}, long_term)


@pytest.mark.parametrize("recurrence", ["lstm", "gru"])
def test_short_term_encoder(recurrence):
    check({"type": "clsr-short", "recurrence": recurrence, **WINDOW}, short_term)


@pytest.mark.parametrize("fusion", [{"margin": 0.1}, {"contrast": "bpr", "gate": 0.3}], ids=str)
def test_clsr(fusion):
    def interests(model, row):
        return long_term(model.towers[0], row), short_term(model.towers[1], row)

    towers = {"long": WINDOW, "short": WINDOW}
    check_fusion("clsr", {"model": {"towers": towers, "fusion": fusion}}, interests)


def test_the_fusion_projects_other_towers_into_the_embeddings_space():
    def interests(model, row):
        search, (w_l, w_s) = model.towers[0], model.fusion.projections
        long = exact_search(search.esu, row, best_first(relevance(search, row))[:5])
        short = row.events[-4:].sum(0) / max(1, len(row.events[-4:]))
        items = long.view(search.config.heads, -1)[:, : len(short)].mean(0)
        return items + long @ w_l, short + short @ w_s

    towers = {"long": {"type": "sim-soft", "k": 5}, "short": {"type": "avg-pool", "length": 4}}
    check_fusion("clsr", {"model": {"towers": towers, "fusion": {"project": True}}}, interests)


def test_an_empty_search_is_left_out_of_the_contrastive_loss():
    long = {"type": "sim-hard", "key": "item_id"}
    bench = Bench("clsr", {"model.towers.long": long, "model.fusion.project": True})
    log = histories([20])
    log.item[:] = 7
    batch = bench.batch(log, requests(log, [1, 1], [2 * EPOCH] * 2, [7, 8]))
    bench.model.train()
    found, empty = bench.run(batch).losses["contrastive"]
    assert found > 0
    assert empty == 0


def test_keep_passes_both_interests_on():
    assert Bench("clsr").model.joined == ["fusion"]
    assert Bench("clsr", {"model.fusion.keep": True}).model.joined == ["long", "short", "fusion"]


def test_users_without_features_share_one_query():
    bench = Bench("clsr", {"features.user_id": False, "features.ignore": ["country"]})
    log = histories([30])
    rows = requests(log, [1], [2 * EPOCH], [5])
    interest = bench.run(bench.batch(log, rows)).interests["long"]
    tower, events = bench.model.towers[0], interest.attention.history.embed(torch.arange(30))
    expected = attend(tower.unit, tower.w_l(events), tower.anyone) @ events
    torch.testing.assert_close(interest.vector[0], expected)


def test_consecutive_full_windows_share_two_runs():
    bench, log = Bench("clsr"), histories([400])
    log.time[:] = EPOCH + np.arange(400)
    batch = bench.batch(log, requests(log, [1] * 32, log.time[300:332], [5] * 32))
    context = bench.model.context(batch, bench.tables.embed(batch))
    prefixes = Prefixes.of(context, bench.model.towers[0].source, 32)
    assert len(prefixes.longest) == 2
    assert set(prefixes.history.lengths.tolist()) == set(range(219, 251))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.fusion.long": "lnog"}, "model.fusion: long: there is no tower 'lnog'"),
        ({"model.fusion.long": "short"}, "both name the tower 'short'"),
        ({"model.towers.short": {"type": "dsin"}}, "project: must be true"),
        ({"history.max_length": 10_000}, "model.towers.short: it reads at most 2,000 events"),
    ],
)
def test_wrong_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        Bench("clsr", overrides)
