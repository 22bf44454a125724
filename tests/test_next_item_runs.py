"""Training and evaluating on logs without labels."""

import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import recsys
from recsys import config as configs
from recsys.cli import app
from recsys.data.dataset import Dataset
from recsys.errors import UserError
from recsys.training import world
from recsys.training.engine import Engine
from recsys.training.local import on_ranks
from recsys.training.tasks import task_for

ITEMS, HOUR = 24, 3600
SMALL = {
    "model.widths.item": 16,
    "train.batch_size": 256,
    "train.lr": 0.01,
    "history.max_length": 9,
}


def paced_events(users=120, events=24):
    """Either of two items follows each. A short pause before it picks one, a long one the other."""
    rng = np.random.default_rng(0)
    successors = np.stack([rng.permutation(ITEMS), rng.permutation(ITEMS)])
    paused = rng.integers(0, 2, (users, events))
    items = rng.integers(0, ITEMS, (users, events))
    for i in range(1, events):
        items[:, i] = successors[paused[:, i - 1], items[:, i - 1]]
    return pl.DataFrame(
        {
            "user_id": np.arange(users).repeat(events),
            "item_id": items.ravel(),
            "timestamp": 1_700_000_000 + np.where(paused, 9 * HOUR, HOUR).cumsum(1).ravel(),
        }
    )


@pytest.fixture(scope="module")
def paced(tmp_path_factory):
    return recsys.prepare(paced_events(), tmp_path_factory.mktemp("paced") / "data").path


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Item i is in the training rows of 10 (8 - i) users; item 8 comes only later."""
    rows = []
    for user in range(80):
        past = [item for item in range(8) if user < 10 * (8 - item)]
        rows += [(user, item, 1_700_000_000 + t) for t, item in enumerate([*past, 8, user % 8])]
    events = pl.DataFrame(rows, ["user_id", "item_id", "timestamp"], orient="row")
    folder = tmp_path_factory.mktemp("skewed")
    recsys.prepare(events, folder / "data", leave_one_out=True)
    settings = {"train.epochs": 60, "train.table_lr": 0.2, "train.validations_per_epoch": 0.01}
    recsys.train("popularity", folder / "data", folder / "run", settings)
    return folder


def task_of(preset, data, overrides):
    dataset = Dataset.open(data)
    engine = Engine(configs.load(preset, overrides), dataset, world.join())
    return task_for(engine, dataset.rows("train"))


@pytest.mark.parametrize(("intervals", "low", "high"), [(True, 0.9, 1), (False, 0.3, 0.65)])
def test_tcan_reads_intervals_and_is_left_guessing_without(paced, tmp_path, intervals, low, high):
    towers = {"intervals": intervals, "dropout": 0.1, "max_interval": 16}
    settings = {"model.towers": {"short": towers, "long": towers}, "train.epochs": 8}
    settings |= {"model.head.dropout": 0.1, "train.validations_per_epoch": 0.2}
    recsys.train("tcan", paced, tmp_path / "run", SMALL | settings)
    assert low <= recsys.evaluate(tmp_path / "run")["hr@1"] <= high


def test_popularity_learns_the_counts_and_leave_one_out_skips_seen_items(skewed, tmp_path):
    metrics = recsys.evaluate(skewed / "run", predictions=tmp_path / "test.parquet")
    rows = pl.read_parquet(tmp_path / "test.parquet")
    assert rows.columns == ["user_id", "item_id", "timestamp", "label", "score", "rank"]
    scores = rows.unique("item_id").sort("item_id")["score"].to_numpy()
    np.testing.assert_allclose(scores - scores[0], np.log(np.arange(8, 0, -1) / 8), atol=0.02)
    for user, item, rank in rows.select("user_id", "item_id", "rank").iter_rows():
        seen = 8 - user // 10  # items 0 to seen - 1, and item 8, which scores 0
        expected = item - seen + 1 if item >= seen else item + 1 + (scores[item] < 0)
        assert rank == expected
    assert metrics["seen_left_out"]
    assert metrics["mrr"] == pytest.approx((1 / rows["rank"]).mean())


def test_the_command_names_its_protocol(skewed):
    command = ["evaluate", str(skewed / "run"), "--negatives", "100"]
    first, second = (CliRunner().invoke(app, [*command, "--json"]).stdout for _ in range(2))
    assert first == second
    assert json.loads(first).items() >= {"protocol": "leave-one-out", "negatives": 100}.items()
    shown = CliRunner().invoke(app, command).stdout
    assert "ndcg@10" in shown
    assert "against 100 sampled items, leaving out those its user has seen" in shown
    with pytest.raises(UserError, match="--negatives is from 1"):
        recsys.evaluate(skewed / "run", negatives=0)


def test_negatives_come_from_the_training_period(skewed):
    data = skewed / "data"
    column = Dataset.open(data).codec.items.column
    assert set(column(task_of("sasrec", data, {}).rows(0).shared)) == set(range(8))
    assert set(column(task_of("din", data, {}).rows(0).item)) == set(range(8))
    assert set(column(task_of("dien", data, {}).rows(0).shared)) == set(range(8))
    assert set(column(Dataset.open(data).catalog.training_items())) == set(range(8))


def test_click_models_learn_from_sampled_negatives_and_meet_the_same_ones(paced, tmp_path):
    towers = {"short": {"dropout": 0}, "long": {"dropout": 0}}
    as_click = {"model.head": {"type": "click", "dropout": 0}, "model.towers": towers}
    others = {"train.batch_size": 50, "train.seed": 1}
    runs = {
        "tcan": SMALL | as_click | {"train.epochs": 2, "train.negatives_per_row": 2},
        "avg-pool": others | {"train.max_steps": 2},
    }
    metrics, rows = {}, {}
    for name, settings in runs.items():
        recsys.train(name, paced, tmp_path / name, settings)
        metrics[name] = recsys.evaluate(tmp_path / name, predictions=tmp_path / f"{name}.parquet")
        rows[name] = pl.read_parquet(tmp_path / f"{name}.parquet").drop("score")
    assert metrics["tcan"]["auc"] > 0.9
    assert rows["tcan"].equals(rows["avg-pool"])
    assert rows["tcan"]["label"].to_list() == [1, 0, 0, 0, 0] * len(
        Dataset.open(paced).rows("test")
    )


def test_on_a_labelled_log_the_positives_are_predicted_and_every_row_is_scored(data, tmp_path):
    assert set(task_of("sasrec", data, {}).rows(0).codes["label"]) == {2}
    recsys.train("sasrec", data, tmp_path / "run", {"train.max_steps": 2})
    metrics = recsys.evaluate(tmp_path / "run", predictions=tmp_path / "test.parquet")
    rows = pl.read_parquet(tmp_path / "test.parquet")
    assert len(rows) == len(Dataset.open(data).rows("test"))
    assert metrics["rows"] == rows["label"].sum() < len(rows)
    assert not metrics["seen_left_out"]
    assert recsys.evaluate(tmp_path / "run")["mrr"] == pytest.approx(metrics["mrr"])


def test_each_stage_trains_its_own_part(paced):
    dataset = Dataset.open(paced)
    stages = {"train.item2vec_epochs": 1, "model.towers.short.pretrain_epochs": 2}
    engine = Engine(configs.load("tcan", SMALL | stages), dataset, world.join())
    task = task_for(engine, dataset.rows("train"))
    epoch, (short, long) = task.steps_per_epoch, engine.model.towers
    assert task.warmup_steps == 3 * epoch
    for step, loss, trained in (
        (epoch - 1, "item2vec", [False, False]),
        (epoch, "pretrain", [True, False]),
        (3 * epoch, "next_item", [True, True]),
    ):
        assert list(engine.step(step, *engine.share(task.rows(step)))) == [loss]
        assert [bool(tower.norm.weight.grad.any()) for tower in (short, long)] == trained


@pytest.mark.parametrize(
    "ablation",
    ["model.towers.short.pretrain_epochs=0", "model.towers.short=null", "model.towers.long=null"],
)
def test_tcan_trains_with_a_part_switched_off(paced, tmp_path, ablation):
    metrics = recsys.train("tcan", paced, tmp_path / "run", [ablation, "train.epochs=3"])
    assert metrics["valid"]["hr@10"] > 0.6  # chance is 10 / 24


def test_a_run_resumes_across_stages_and_only_the_last_gives_the_best(paced, tmp_path):
    settings = SMALL | {"train.epochs": 1}
    whole = recsys.train("tcan", paced, tmp_path / "whole", settings)
    stopped = recsys.train("tcan", paced, tmp_path / "parts", settings | {"train.max_steps": 5})
    resumed = recsys.train("tcan", paced, tmp_path / "parts", settings, resume=True)
    assert stopped["train"]["best_step"] is None
    assert whole["train"]["best_step"] > task_of("tcan", paced, settings).warmup_steps
    assert resumed["valid"] == whole["valid"]


def train_and_rank(data, out):
    settings = {"model.towers.short.dropout": 0, "train.shared_negatives": 10}
    settings |= {"train.max_steps": 4, "train.validation_rows": 1}  # so a rank has none to rank
    recsys.train("sasrec", data, out, SMALL | settings)
    return [recsys.evaluate(out, negatives=count)["mrr"] for count in (None, 5)]


def test_two_ranks_sample_and_rank_as_one_does(paced, tmp_path):
    alone = pytest.approx(train_and_rank(paced, tmp_path / "one"), abs=1e-6)
    assert on_ranks(2, train_and_rank, paced, tmp_path / "two") == [alone, alone]
