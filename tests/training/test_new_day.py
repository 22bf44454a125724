"""`train --init`: going on from a run, on a dataset that has grown."""

import sys

import numpy as np
import polars as pl
import pytest
import torch

import recsys
from recsys import UserError
from recsys.data.dataset import Dataset
from recsys.training.engine import Engine
from recsys.training.run import Run
from tests.training.runs import CLUSTERED, assert_alike, fit, state_of

PRETRAINED = {"item2vec_epochs": 0.05}


def two_days(log, folder, preset, settings, **options):
    """A run on the first half of the log, and its dataset, which has since got the rest."""
    events = pl.read_parquet(log / "events.parquet").sort("timestamp")
    first, rest = events[: len(events) // 2], events[len(events) // 2 :]
    first, rest = (part.with_columns(action=pl.lit(a)) for part, a in ((first, "a"), (rest, "b")))
    recsys.prepare(first, out=folder / "data", **options)
    fit(preset, folder / "data", folder / "run", settings)
    recsys.prepare(rest, out=folder / "data", append=True)
    return folder / "data", folder / "run"


@pytest.fixture(scope="module")
def days(log, tmp_path_factory):
    return two_days(log, tmp_path_factory.mktemp("days"), "avg-pool", PRETRAINED)


@pytest.fixture
def trained_times(monkeypatch):
    times, share = [], Engine.share

    def noting(engine, rows):
        assert rows.stage == "main"
        times.extend(rows.time)
        return share(engine, rows)

    monkeypatch.setattr(Engine, "share", noting)
    return times


def test_tables_grow_and_keep_what_they_had(days, tmp_path):
    data, earlier = days
    frozen = {"max_steps": 1, "lr": 1e-30, "table_lr": 1e-30, "sharding.default": "rows"}
    fit("avg-pool", data, tmp_path, frozen, init=earlier)
    old, new = state_of(earlier), state_of(tmp_path)
    assert len(new["item_id"]) == Dataset.open(data).schema.items > len(old["item_id"])
    assert any(len(new[name]) > len(old[name]) for name in old if name.startswith("outcomes."))
    for name in (name for name in old if name.startswith("model/")):
        torch.testing.assert_close(new[name][: len(old[name])], old[name])
    trained = old["moment/item_id"].nonzero()[:, 0]
    torch.testing.assert_close(new["item_id"][trained], old["item_id"][trained])
    assert (new["moment/item_id"][trained] >= old["moment/item_id"][trained]).all()
    assert new["step/outcomes.0"] == old["step/outcomes.0"] + 1


def test_it_trains_on_what_came_after_the_cut(days, tmp_path, trained_times):
    data, earlier = days
    settings = PRETRAINED | {"max_steps": None, "epochs": 1, "batch_size": 256}
    metrics = fit("avg-pool", data, tmp_path, settings, init=earlier)
    dataset, cut = Dataset.open(data), Dataset.open(data, 1).valid_from
    times = dataset.request_time[dataset.rows("train")]
    assert sorted(trained_times) == sorted(times[times >= cut])
    assert metrics["valid"]["auc"] > 0


def test_to_the_end_it_trains_once_on_the_newest_and_measures_nothing(
    days, tmp_path, trained_times
):
    data, earlier = days
    settings = {"max_steps": None, "batch_size": 256}
    metrics = fit("avg-pool", data, tmp_path / "all", settings, init=earlier, to_end=True)
    times = Dataset.open(data).request_time
    assert sorted(trained_times) == sorted(times[times >= Dataset.open(data, 1).valid_from])
    assert np.max(trained_times) == times.max()
    assert metrics["valid"] == {}
    with pytest.raises(UserError, match="trained to the end of the log"):
        recsys.evaluate(tmp_path / "all")
    with pytest.raises(UserError, match="append newer events"):
        fit("avg-pool", data, tmp_path / "again", init=tmp_path / "all", to_end=True)

    parts = tmp_path / "parts"
    fit("avg-pool", data, parts, settings | {"max_steps": 2}, init=earlier, to_end=True)
    fit("avg-pool", data, parts, settings, resume=True)
    assert_alike(parts, tmp_path / "all")


@pytest.mark.parametrize(
    ("preset", "settings", "options"),
    [
        ("twin-v2", CLUSTERED, {}),
        ("hybrid", {}, {"hash_items": 64, "hash_users": 8}),
        ("sasrec", {"average_weights": True}, {"min_count": 3}),
    ],
)
def test_any_model_goes_on_from_its_weights(log, tmp_path, preset, settings, options):
    data, earlier = two_days(log, tmp_path, preset, settings | {"max_steps": 2}, **options)
    frozen = {"max_steps": 1, "lr": 1e-30, "table_lr": 1e-30}
    frozen |= {"history.max_length": 500} if preset == "twin-v2" else {}  # it names the clusters
    fit(preset, data, tmp_path / "next", settings | frozen, init=earlier)
    old, new = state_of(earlier), state_of(tmp_path / "next")
    for name in (name for name in old if name.startswith("model/")):
        before = old.get(name.replace("model/", "spare/"), old[name])  # as trained, not the mean
        torch.testing.assert_close(new[name][: len(before)], before)
    trained = old["moment/item_id"].nonzero()[:, 0]
    torch.testing.assert_close(new["item_id"][trained], old["item_id"][trained])
    assert len(Run(tmp_path / "next").latest().learned()) == (preset == "twin-v2")


def test_a_towers_weights_do_not_grow_with_the_history(log, tmp_path):
    data, earlier = two_days(log, tmp_path, "sasrec", {"max_steps": 1, "history.max_length": 8})
    with pytest.raises(UserError, match="places. Some towers' shapes follow history.max_length"):
        fit("sasrec", data, tmp_path / "next", {"history.max_length": 9}, init=earlier)


def test_a_run_killed_before_its_first_checkpoint_resumes_as_it_began(days, tmp_path, monkeypatch):
    data, earlier = days
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Engine, "step", lambda *_, **__: sys.exit())
        fit("avg-pool", data, tmp_path / "broken", init=earlier, to_end=True)
    fit("avg-pool", data, tmp_path / "broken", resume=True)
    fit("avg-pool", data, tmp_path / "whole", init=earlier, to_end=True)
    assert_alike(tmp_path / "broken", tmp_path / "whole")


def test_it_refuses_other_data_and_another_model(days, data, tmp_path):
    grown, earlier = days
    with pytest.raises(UserError, match="its ids have other rows"):
        fit("avg-pool", data, tmp_path / "run", init=earlier)
    with pytest.raises(UserError, match="model.widths.item: 32 there, 64 here"):
        fit("avg-pool", grown, tmp_path / "run", {"model.widths.item": 64}, init=earlier)
    assert not (tmp_path / "run").exists()
