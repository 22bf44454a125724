"""Columns that a config names, from the log to an exported model's answers."""

import numpy as np
import polars as pl
import pytest

import recsys
from tests.data.logs import make_log


def test_named_context_outcomes_and_weighted_labels_reach_the_answers(tmp_path):
    rng = np.random.default_rng(0)
    log = make_log(2000).with_columns(
        device=rng.choice(["tv", "phone"], 2000), price=rng.lognormal(9, 3, 2000)
    )
    log = log.with_columns(
        label=pl.col("device") == "tv", dear=pl.col("price") > 8000, scroll=rng.random(2000)
    )
    recsys.prepare(log, tmp_path / "data", labels="dear")
    settings = {
        "features.context": ["device", "price"],
        "features.outcome": ["scroll"],
        "loss.dear": 0.5,
        "history.max_length": 20,
        "train.batch_size": 128,
        "train.epochs": 4,
        "train.validations_per_epoch": 0.25,
    }
    recsys.train("avg-pool", tmp_path / "data", tmp_path / "run", settings)
    recsys.evaluate(tmp_path / "run", split="test", predictions=tmp_path / "scores.parquet")
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    scorer, row = recsys.Scorer(tmp_path / "bundle"), log.row(-1, named=True)

    def scores(context, **more):
        asked = {key: row[key] for key in ("user_id", "timestamp")} | more
        answer = scorer.score(asked | {"candidates": [row["item_id"]], "context": context})
        return [*answer["scores"], *answer["tasks"]["dear"]]

    logged = {key: row[key] for key in ("device", "price")}
    wanted = pl.read_parquet(tmp_path / "scores.parquet").sort("timestamp")[-1]
    assert scores(logged) == pytest.approx(wanted["score", "dear_score"].row(0), abs=1e-5)
    assert min(scores({"device": "tv", "price": 1e7})) > 0.5
    assert max(scores({"device": "phone", "price": 10})) < 0.5

    history = log.filter(user_id=row["user_id"])[:-1]
    stored, given, unscrolled = (
        np.log(scores({"device": "phone", "price": 10}, history=events))  # they are near 0
        for events in (None, history.to_dicts(), history.with_columns(scroll=0).to_dicts())
    )
    assert given == pytest.approx(stored, abs=1e-4)
    assert unscrolled != pytest.approx(stored, abs=1e-4)
