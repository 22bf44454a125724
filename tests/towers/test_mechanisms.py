"""Each mechanism finds the signal that a generated log plants for it, and loses it when off.

A user's labelled rows share one moment, so none sees another, and later users are held out.
"""

import numpy as np
import polars as pl
import pytest
import torch

import recsys
from recsys.data.sampler import rows_at
from recsys.training import world
from recsys.training.engine import Engine
from recsys.training.run import Run

USERS, ITEMS_EACH, HOUR, START = 2400, 5, 3600, 1_700_000_000
QUICK = {
    "features.user_id": False,
    "model.widths": {"item": 8, "category": 8, "time": 4},
    "model.head.hidden": [32],
    "train": {"batch_size": 128, "lr": 0.01, "epochs": 1, "validations_per_epoch": 0.25},
}


def prepared(folder, rng, past, pauses, asked, labels):
    """Categories [users, T] after `pauses` in seconds, then labelled categories [users, n]."""
    categories = np.c_[past, asked]
    times = np.c_[pauses, np.full(USERS, 60), np.zeros_like(asked[:, 1:])].cumsum(1)
    events = {
        "user_id": np.arange(USERS).repeat(categories.shape[1]),
        "item_id": categories * ITEMS_EACH + rng.integers(ITEMS_EACH, size=categories.shape),
        "timestamp": START + 24 * HOUR * np.arange(USERS)[:, None] + times,
        "label": np.c_[np.full(past.shape, np.nan), labels],
    }
    events = pl.DataFrame({k: v.ravel() for k, v in events.items()}, nan_to_null=True)
    ids = np.arange((categories.max() + 1) * ITEMS_EACH)
    items = pl.DataFrame({"item_id": ids, "category": ids // ITEMS_EACH})
    recsys.prepare(events, folder / "data", items=items)
    return folder / "data"


def shuffled(rng, count):
    return rng.random((USERS, count)).argsort(1)


@pytest.fixture(scope="module")
def old_tastes(tmp_path_factory):
    """Users click the 2 of 6 categories that they began with, 30 events of other kinds ago."""
    rng = np.random.default_rng(0)
    tastes, asked = shuffled(rng, 6)[:, :2], shuffled(rng, 6)
    past = np.c_[tastes.repeat(3, 1), rng.integers(6, 12, (USERS, 30))]
    labels = (asked[:, :, None] == tastes[:, None]).any(2)
    pauses = np.full(past.shape, 60)
    return prepared(tmp_path_factory.mktemp("tastes"), rng, past, pauses, asked, labels)


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    """Users click the category that opened their session; only a pause tells which it was."""
    rng = np.random.default_rng(0)
    past, asked, opener = shuffled(rng, 3), shuffled(rng, 3), rng.integers(3, size=(USERS, 1))
    pauses = np.where(np.arange(3) == opener, HOUR, 60)
    labels = asked == np.take_along_axis(past, opener, 1)
    return prepared(tmp_path_factory.mktemp("sessions"), rng, past, pauses, asked, labels)


def held_out_auc(preset, data, out, overrides):
    return recsys.train(preset, data, out, QUICK | overrides)["valid"]["auc"]


@pytest.mark.parametrize("preset", ["sim-hard", "sim-soft", "twin"])
def test_a_search_finds_old_tastes_that_a_short_window_misses(preset, old_tastes, tmp_path):
    towers = {"model.towers": {"long": {"k": 4}, "short": {"length": 5}}}
    on = held_out_auc(preset, old_tastes, tmp_path / "on", towers)
    off = held_out_auc(preset, old_tastes, tmp_path / "off", towers | {"history.max_length": 30})
    assert on > 0.9
    assert off < 0.6


def test_dsin_finds_what_only_the_sessions_tell(sessions, tmp_path):
    longer = {"train.epochs": 4, "model.towers.sessions": {"sessions": 2, "heads": 1}}
    undivided = {"model.towers.sessions.gap_minutes": 120}
    on = held_out_auc("dsin", sessions, tmp_path / "on", longer)
    off = held_out_auc("dsin", sessions, tmp_path / "off", longer | undivided)
    assert on > 0.8
    assert off < 0.6


def nearer_to_own_proxy(data, out, weight):
    """For the long and the short interest: the mean of d(u, other proxy) - d(u, own proxy)."""
    recsys.train("clsr", data, out, QUICK | {"loss.contrastive": weight})
    run = Run.open(out)
    engine = Engine(run.config(), run.dataset(), world.join())
    run.best().restore(engine)

    def margins(batch, output):
        fusion = engine.model.fusion
        context = output.interests["long"].attention.history.context
        u_l, u_s = fusion.comparable(output.interests)
        p_l, p_s = fusion.proxies(context.history(fusion.whole))
        distance = torch.pairwise_distance
        long, short = (
            distance(u_l, p_s) - distance(u_l, p_l),
            distance(u_s, p_l) - distance(u_s, p_s),
        )
        return np.array([long.mean(), short.mean()])

    held_out = [engine.dataset.rows("valid")]
    return engine.score(held_out, lambda rows: rows_at(engine.dataset, rows), margins)[0]


def test_the_contrastive_loss_moves_each_interest_toward_its_own_proxy(old_tastes, tmp_path):
    on = nearer_to_own_proxy(old_tastes, tmp_path / "on", 1.0)
    off = nearer_to_own_proxy(old_tastes, tmp_path / "off", 0.0)
    assert (on > off.clip(min=0) + 0.3).all()
