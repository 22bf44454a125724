"""Several ranks compute what one does. Each fixture is one launch, which serves several tests."""

import shutil
from dataclasses import asdict

import numpy as np
import polars as pl
import pytest
import torch
from safetensors import safe_open

import recsys
from recsys.config import load, presets
from recsys.data.dataset import Dataset
from recsys.data.sampler import history_lengths, rows_at
from recsys.evaluation import click
from recsys.training import checkpoint, world
from recsys.training.accept import accept, difference
from recsys.training.engine import Engine
from recsys.training.local import on_ranks
from recsys.training.run import Run
from recsys.training.trainer import Progress
from tests.training.runs import CLUSTERED, assert_alike, fit, state_of

MIXED = {"sharding.tables": {"item_id": "rows", "category": "table", "age": "rows"}}
PLANS = {split: {"sharding.default": split} for split in ("auto", "table", "rows", "columns")}
PLANS["mixed"] = MIXED


def train_hybrid(data, folder, plans):
    for plan in plans:
        fit("hybrid", data, folder / f"{plan}-{world.join().size}", PLANS[plan])


def copy_through_engine(source, target, split):
    """Load a run's checkpoint under another plan, and save it again."""
    opened, copy = Run.open(source), Run(target)
    engine = Engine(load(opened.config(), PLANS[split]), opened.dataset(), world.join())
    opened.latest().restore(engine)
    checkpoint.save(engine, copy.checkpoint_folder(5), asdict(Progress(5)))
    if engine.world.leads:
        for name in ("run.json", "config.yaml"):
            shutil.copy(source / name, target)


def awkward_steps(data):
    """129 rows in batches of 64, and then a batch in which one rank has only empty histories."""
    ranks, dataset = world.join(), Dataset.open(data)
    torch.manual_seed(ranks.rank)
    engine = Engine(load("sim-soft", {"train.precision": "float32"}), dataset, ranks)
    positions = dataset.rows("train")
    empty = positions[history_lengths(dataset, positions) == 0]
    batches = [*np.split(positions[:1290:10], [64, 128]), np.r_[empty[:3], positions[-3:]]]
    batches.append(batches[0])

    def dense():
        return torch.cat([p.detach().flatten() for p in engine.model.parameters()]).cpu().numpy()

    facts = {"start": dense(), "rows": [], "events": [], "losses": []}
    for step, part in enumerate(batches):
        batch, weight = engine.share(rows_at(dataset, part))
        facts["rows"].append(len(batch) * (weight > 0))
        facts["events"].append(int(batch.seen.sum()))
        facts["losses"].append(engine.step(step, batch, weight))
    return facts | {"end": dense()}


def pooled_auc(data):
    """Each rank's own two rows are in the right order, and the four together are not."""
    ranks, dataset = world.join(), Dataset.open(data)
    engine = Engine(load("avg-pool"), dataset, ranks)
    mine = [[0.9, 0.8], [0.2, 0.1]][ranks.rank]
    jobs = np.split(dataset.rows("test")[:4], 2)
    scores = engine.score(jobs, lambda job: rows_at(dataset, job), lambda *_: mine)
    labels, zeros = np.array([True, False] * 2), np.zeros(4, np.int64)
    return click.report(labels, np.concatenate(scores), zeros, zeros)["auc"]


def on_two(data, folder):
    train_hybrid(data, folder, ["auto", "rows", "mixed"])
    fit("twin-v2", data, folder / "clustered-2", CLUSTERED | {"validations_per_epoch": 15})
    metrics = recsys.evaluate(folder / "auto-2", predictions=folder / "two.parquet")
    return {"awkward": awkward_steps(data), "auc": pooled_auc(data), "metrics": metrics}


def on_three(data, folder):
    train_hybrid(data, folder, ["table", "rows", "columns"])
    for split in ("table", "rows", "columns"):
        copy_through_engine(folder / "rows-2", folder / f"copy-{split}-3", split)


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    train_hybrid(data, folder, ["auto", "columns"])
    return folder


@pytest.fixture(scope="module")
def two(data, folder):
    return on_ranks(2, on_two, data, folder)


@pytest.fixture(scope="module")
def three(data, folder, two):
    on_ranks(3, on_three, data, folder)


@pytest.mark.parametrize("run", ["auto-2", "rows-2", "mixed-2", "table-3", "rows-3", "columns-3"])
def test_hybrid_gets_one_processs_weights_and_optimizers(folder, three, run):
    assert_alike(folder / run, folder / ("columns-1" if run == "columns-3" else "auto-1"), 1e-4)


def test_so_it_does_on_two_ranks_under_each_sharding_by_the_acceptance_command(folder):
    report = accept(2)
    assert len(report["ranks"]) == 2
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert len(report["checks"]) == 6
    # Its measure tells apart runs that differ only in how Adagrad groups the columns.
    assert difference(folder / "auto-1", folder / "columns-1") > report["checks"][0]["limit"]


def test_ranks_cluster_as_one_process_does(data, folder, two):
    fit("twin-v2", data, folder / "clustered-1", CLUSTERED | {"validations_per_epoch": 15})
    assert Run.open(folder / "clustered-2").latest().learned()
    assert_alike(folder / "clustered-2", folder / "clustered-1", 1e-4)


def test_no_rank_saves_the_whole_of_a_split_table(data, folder, two):
    saved, items = Run.open(folder / "rows-2").latest(), Dataset.open(data).schema.items
    assert [block.rows for block in saved.blocks("item_id")] == [range(i, items, 2) for i in (0, 1)]
    for rank in (0, 1):
        with safe_open(saved.folder / f"rank-{rank}.safetensors", "pt") as file:
            assert max(file.get_slice(key).get_shape()[0] for key in file.offset_keys()) < items


@pytest.mark.parametrize("split", ["table", "rows", "columns"])
def test_a_checkpoint_of_two_ranks_loads_on_three_and_on_one(folder, three, split):
    copy_through_engine(folder / f"copy-{split}-3", folder / f"copy-{split}-1", "table")
    saved = state_of(folder / "rows-2")
    assert saved["moment/item_id"].max() > 0
    for copy in (f"copy-{split}-3", f"copy-{split}-1"):
        rounding = 1e-6 if split == "columns" else 0  # of the mean of the slices' moments
        torch.testing.assert_close(state_of(folder / copy), saved, rtol=rounding, atol=0)


def test_uneven_batches_count_each_row_once(data, two):
    alone, (first, second) = awkward_steps(data), (rank["awkward"] for rank in two)
    assert np.add(first["rows"], second["rows"]).tolist() == [64, 64, 1, 6, 64]
    assert first["events"][3] == 0 < second["events"][3]
    assert first["losses"] == [pytest.approx(losses, abs=1e-5) for losses in alone["losses"]]
    np.testing.assert_allclose(first["end"], alone["end"], atol=1e-4)


def test_replicas_start_and_stay_equal(two):
    first, second = (rank["awkward"] for rank in two)
    assert np.array_equal(first["start"], second["start"])
    assert np.array_equal(first["end"], second["end"])
    assert not np.array_equal(first["start"], first["end"])


def test_metrics_are_of_all_ranks_rows_together(folder, two):
    assert [rank["auc"] for rank in two] == [0.75, 0.75]
    alone = recsys.evaluate(folder / "auto-2", predictions=folder / "one.parquet")
    assert two[0]["metrics"]["auc"] == pytest.approx(alone["auc"], abs=1e-4)
    one, both = (pl.read_parquet(folder / f"{name}.parquet") for name in ("one", "two"))
    assert one.drop("score").equals(both.drop("score"))
    np.testing.assert_allclose(both["score"], one["score"], atol=1e-5)


def train_every_preset(data, folder):
    settings = {"max_steps": 2, "batch_size": 16, "validation_rows": 8, "precision": "bfloat16"}
    return {name: fit(name, data, folder / name, settings)["train"]["steps"] for name in presets()}


def test_every_preset_trains_on_two_ranks_in_bfloat16(data, tmp_path):
    assert on_ranks(2, train_every_preset, data, tmp_path) == [dict.fromkeys(presets(), 2)] * 2
