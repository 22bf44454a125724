"""TWIN-V2 through the trainer, on a generated log whose only signal is older than TWIN's window."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import recsys
from recsys.training.run import Run

USERS, CATEGORIES, OLD, WINDOW, ROWS = 300, 12, 256, 50, 16
START, DAY = 1_700_000_000, 86_400
SETTINGS = {
    "features.user_id": False,
    "model.towers.long.k": 20,
    "model.head.hidden": [32],
    "model.head.cross": True,  # or the match takes many more steps to learn
    "train.batch_size": 128,
    "train.epochs": 6,
    "train.validations_per_epoch": 1,
}


@pytest.fixture(scope="module")
def old_tastes(tmp_path_factory):
    """Each user browses three categories, then anything; later, clicks follow the old three."""
    rng, frames = np.random.default_rng(0), []
    for user in range(USERS):
        liked, shown = rng.choice(CATEGORIES, 3, False), rng.integers(CATEGORIES, size=ROWS)
        category = np.r_[rng.choice(liked, OLD), rng.integers(CATEGORIES, size=WINDOW), shown]
        # A user's rows share one time, so that none learns the taste from another.
        seconds = np.minimum(np.arange(len(category)), OLD + WINDOW)
        columns = {
            "user_id": user,
            "item_id": category + CATEGORIES * rng.integers(20, size=len(category)),
            "timestamp": START + user * DAY + seconds,
            "label": [None] * (OLD + WINDOW) + np.isin(shown, liked).astype(int).tolist(),
        }
        frames.append(pl.DataFrame(columns))
    ids = np.arange(20 * CATEGORIES)
    items = pl.DataFrame({"item_id": ids, "category": [f"c{c}" for c in ids % CATEGORIES]})
    out = tmp_path_factory.mktemp("old") / "data"
    cuts = {"valid_from": START + 240 * DAY, "test_from": START + 260 * DAY}
    recsys.prepare(pl.concat(frames), out, items=items, **cuts)
    return out


@pytest.fixture(scope="module")
def run(old_tastes):
    """Every old event is seen only through a cluster."""
    blocks = {"model.towers.long.block": OLD // 2, "model.towers.long.newest": WINDOW}
    recsys.train("twin-v2", old_tastes, old_tastes.parent / "run", SETTINGS | blocks)
    return old_tastes.parent / "run"


def test_clusters_find_tastes_that_are_older_than_twins_window(old_tastes, run, tmp_path):
    recsys.train("twin", old_tastes, tmp_path / "twin", SETTINGS | {"history.max_length": WINDOW})
    assert recsys.evaluate(run)["auc"] > 0.9
    assert recsys.evaluate(tmp_path / "twin")["auc"] < 0.6
    with pytest.raises(recsys.UserError, match="no tower that clusters"):
        recsys.cluster(tmp_path / "twin")


def test_the_step_alone_finds_the_checkpoints_clusters_on_one_rank_or_two(run):
    (stored,) = Run.open(run).best().learned().values()
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    printed = subprocess.check_output([*launch, "-m", "recsys", "cluster", run, "--json"])
    for report in recsys.cluster(run)["long"], json.loads(printed.splitlines()[-1])["long"]:
        assert report["clustered_events"] == USERS * OLD
        assert report["clusters"] == len(stored["size"])
        assert report["compression"] == USERS * OLD / len(stored["size"])
        assert report["similarity"] == pytest.approx(stored["cosine"].mean(), abs=1e-9)
        assert report["largest"] == 20
    assert recsys.cluster(run, "balanced")["long"]["compression"] == 16
