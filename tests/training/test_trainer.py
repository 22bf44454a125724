"""One process: what is kept, when it stops, and what it refuses."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recsys
from recsys import UserError
from recsys.config import load
from recsys.data.dataset import Dataset
from recsys.data.sampler import rows_at
from recsys.training import world
from recsys.training.engine import Engine
from recsys.training.run import Run
from recsys.training.tasks import Measured
from recsys.training.tasks.click import ClickTask
from tests.training.runs import CLUSTERED, assert_alike, files_of, fit, state_of

EVERY_STEP = {"validations_per_epoch": 1000, "max_steps": 20, "keep_checkpoints": 1}


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    fit("avg-pool", data, folder)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def validate_as(monkeypatch, values):
    values = iter(values)

    def measure(task, positions):
        return Measured(dict.fromkeys(task.metrics, next(values)), positions, {})

    monkeypatch.setattr(ClickTask, "measure", measure)


@pytest.mark.parametrize(("monitor", "sign"), [("auc", 1), ("logloss", -1)])
def test_it_stops_early_and_keeps_the_best(data, tmp_path, monkeypatch, monitor, sign):
    validate_as(monkeypatch, [sign * value for value in (0.6, 0.5, 0.7, 0.7, 0.6, 0.9)])
    metrics = fit("avg-pool", data, tmp_path, EVERY_STEP | {"patience": 2, "monitor": monitor})
    assert (metrics["train"]["steps"], metrics["train"]["best_step"]) == (5, 3)
    assert metrics["valid"][monitor] == sign * 0.7
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-3",
        "step-5",
    ]
    assert Run.open(tmp_path).best().progress["step"] == 3


def test_an_undefined_metric_picks_no_checkpoint(data, tmp_path, monkeypatch):
    validate_as(monkeypatch, [None] * 4)
    settings = EVERY_STEP | {"max_steps": 4, "patience": 1, "monitor": "gauc"}
    metrics = fit("avg-pool", data, tmp_path, settings)
    assert (metrics["train"]["steps"], metrics["train"]["best_step"]) == (4, None)
    assert Run.open(tmp_path).best().progress["step"] == 4


def test_pre_training_picks_no_checkpoint(data, tmp_path, capsys):
    metrics = fit("avg-pool", data, tmp_path, EVERY_STEP | {"max_steps": 3, "item2vec_epochs": 1})
    assert [point["step"] for point in metrics["curve"]] == [3]
    assert metrics["train"]["best_step"] is None
    assert "during pre-training" in capsys.readouterr().err


def test_an_id_never_trained_on_scores_as_an_unknown_one(data, tmp_path):
    ignored = sorted(Dataset.open(data).schema.item_features)
    fit("din", data, tmp_path, {"max_steps": 1, "batch_size": 4, "features.ignore": ignored})
    opened = Run.open(tmp_path)
    engine = Engine(opened.config(), opened.dataset(), world.join())
    opened.best().restore(engine)
    trained = state_of(tmp_path)["moment/item_id"] > 0
    items = [0, int((~trained).nonzero()[-1]), int(trained.nonzero()[-1])]
    rows = rows_at(engine.dataset, engine.dataset.rows("test")[[0, 0, 0]])
    job = replace(rows, item=np.int32(items))
    (logits,) = engine.score(
        [job], lambda rows: rows, lambda _, output: output.logits[:, 0].tolist()
    )
    assert items[1] != 0
    assert logits[1] == pytest.approx(logits[0], abs=1e-6)
    assert logits[2] != pytest.approx(logits[0], abs=1e-6)


def test_a_restart_across_an_epochs_end_changes_nothing(data, tmp_path, monkeypatch):
    """Whether the run had ended or was stopped, with dropout on and clusters in play."""
    settings = CLUSTERED | {"batch_size": 128, "validations_per_epoch": 2, "patience": 9}
    settings |= {"model.head.dropout": 0.2, "model.head.hidden": [16], "max_steps": 20}
    whole = fit("twin-v2", data, tmp_path / "whole", settings)
    assert whole["train"]["samples"] > len(Dataset.open(data).rows("train"))
    assert not {7, 11} & {point["step"] for point in whole["curve"]}

    fit("twin-v2", data, tmp_path / "broken", settings | {"max_steps": 7})
    step, handler = Engine.step, signal.getsignal(signal.SIGINT)

    def interrupted(engine, number, *arguments, **options):
        if number == 9:
            signal.raise_signal(signal.SIGINT)
        return step(engine, number, *arguments, **options)

    monkeypatch.setattr(Engine, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit("twin-v2", data, tmp_path / "broken", settings, resume=True)
    assert Run.open(tmp_path / "broken").steps()[-1] == 11
    assert signal.getsignal(signal.SIGINT) is handler

    broken = fit("twin-v2", data, tmp_path / "broken", settings, resume=True)
    assert broken["train"]["samples"] == whole["train"]["samples"]
    assert_alike(tmp_path / "broken", tmp_path / "whole")


def test_tensorboard_shows_a_resumed_run_once(data, tmp_path):
    fit("avg-pool", data, tmp_path, EVERY_STEP | {"max_steps": 3, "keep_checkpoints": 3})
    shutil.rmtree(tmp_path / "checkpoints" / "step-3")
    metrics = fit("avg-pool", data, tmp_path, EVERY_STEP | {"max_steps": 3}, resume=True)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    shown = [(point.step, point.value) for point in board.Scalars("valid/auc")]
    assert shown == [(point["step"], pytest.approx(point["auc"])) for point in metrics["curve"]]
    assert len(shown) == 3


def test_a_log_that_cannot_be_written_saves_and_stops(data, run):
    shutil.rmtree(run / "tensorboard")
    (run / "tensorboard").touch()
    with pytest.raises(UserError, match="cannot write .*tensorboard"):
        fit("avg-pool", data, run, {"max_steps": 20}, resume=True)
    assert Run.open(run).steps() == [5, 6]
    assert not (run / "metrics.json").exists()  # or the run would seem to have ended


def test_a_run_is_never_overwritten(data, run):
    before = files_of(run)
    with pytest.raises(UserError, match="already holds a run"):
        fit("avg-pool", data, run)
    assert files_of(run) == before


def test_nor_is_one_whose_checkpoints_were_removed(data, run):
    shutil.rmtree(run / "checkpoints")
    before = files_of(run)
    with pytest.raises(UserError, match="without its checkpoints"):
        fit("avg-pool", data, run, resume=True)
    assert files_of(run) == before


def test_a_folder_may_begin_with_a_tilde(data, run, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(run.parent))
    monkeypatch.chdir(run.parent)
    assert fit("avg-pool", data, "~/run", {"max_steps": 2}, resume=True)["train"]["steps"] == 5
    assert "already at step 5" in capsys.readouterr().err
    assert Run.open("~/run").folder == run


@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
def test_nor_is_any_other_folder(data, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="is not a run"):
        fit("avg-pool", data, tmp_path, resume=True)
    assert files_of(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monitor": "auk"}, "did you mean 'auc'"),
        ({"sharding.tables.itemid": "rows"}, "did you mean 'item_id'"),
        ({"sharding.device_memory_gb": 1e-6}, "does not fit"),
    ],
)
def test_a_refused_run_leaves_nothing(data, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        fit("avg-pool", data, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_resuming_refuses_another_config_or_other_data(data, run, tmp_path):
    before = files_of(run)
    with pytest.raises(UserError, match="train.seed: 0 there, 1 here"):
        fit("avg-pool", data, run, {"seed": 1}, resume=True)
    with pytest.raises(UserError, match="model.towers.recent.type: avg-pool there, din here"):
        fit("din", data, run, resume=True)
    recsys.generate(tmp_path / "log", users=40, events=60, items=300, seed=1)
    recsys.prepare(tmp_path / "log", out=tmp_path / "other")
    with pytest.raises(UserError, match="other is not the dataset"):
        fit("avg-pool", tmp_path / "other", run, resume=True)
    assert files_of(run) == before


@pytest.mark.parametrize("file", ["state.json", "dense.safetensors", "rank-0.safetensors"])
def test_a_damaged_checkpoint_is_named(data, run, file):
    path = Run.open(run).latest().folder / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=file):
        fit("avg-pool", data, run, resume=True)


def test_a_job_resumes_its_own_run_only(data, run, tmp_path, monkeypatch):
    monkeypatch.setenv("RECSYS_JOB_ID", "first")
    fit("avg-pool", data, tmp_path / "own", {"max_steps": 2})
    fit("avg-pool", data, tmp_path / "own")
    assert Run.open(tmp_path / "own").steps() == [2, 5]
    monkeypatch.setenv("RECSYS_JOB_ID", "second")
    with pytest.raises(UserError, match="already holds a run"):
        fit("avg-pool", data, tmp_path / "own")


def test_so_does_a_rank_that_torchrun_restarts(data, run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    fit("avg-pool", data, tmp_path / "own", {"max_steps": 2})
    with pytest.raises(UserError, match="already holds a run"):
        fit("avg-pool", data, tmp_path / "own")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    fit("avg-pool", data, tmp_path / "own")
    assert Run.open(tmp_path / "own").steps() == [2, 5]
    with pytest.raises(UserError, match="already holds a run"):
        fit("avg-pool", data, run)


@pytest.mark.parametrize("split", ["table", "rows"])
def test_updating_only_the_touched_items_equals_updating_all(data, split):
    config = load("sim-soft", {"model.towers.long.k": 2, "sharding.default": split})
    states = []
    for sparse in (True, False):
        engine = Engine(config, Dataset.open(data), world.join())
        share = engine.share(rows_at(engine.dataset, engine.dataset.rows("test")[::40]))
        for step in range(2):
            engine.sparse = sparse
            engine.step(step, *share)
        states.append([(shard.weight, shard.moment) for shard in engine.tables.shards()])
    torch.testing.assert_close(*states, atol=1e-6, rtol=0)


def test_a_loss_that_is_not_finite_changes_no_weight(data):
    engine = Engine(load("avg-pool"), Dataset.open(data), world.join())
    share = engine.share(rows_at(engine.dataset, engine.dataset.rows("train")[:8]))
    engine.model.loss_weights["click"] = float("nan")

    def weights():
        tables = [shard.weight for shard in engine.tables.shards()]
        return [tensor.clone() for tensor in (*tables, *engine.model.parameters())]

    before = weights()
    with pytest.raises(UserError, match="not finite at step 1"):
        engine.step(0, *share)
    torch.testing.assert_close(weights(), before, atol=0, rtol=0)
