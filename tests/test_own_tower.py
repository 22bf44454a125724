"""The example in docs/towers.md, as it is written there."""

import re
from pathlib import Path

import polars as pl
import pytest

import recsys

PAGE = (Path(__file__).parents[1] / "docs" / "towers.md").read_text()


def test_the_documented_tower_trains_exports_and_scores(data, tmp_path, monkeypatch):
    for language, name in (("python", "fading.py"), ("yaml", "mine.yaml")):
        (tmp_path / name).write_text(re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    recsys.train(tmp_path / "mine.yaml", data, tmp_path / "run", ["train.max_steps=2"])
    recsys.evaluate(tmp_path / "run", predictions=tmp_path / "test.parquet")
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    row = pl.read_parquet(tmp_path / "test.parquet").row(-1, named=True)
    request = {key: row[key] for key in ("user_id", "timestamp")} | {"candidates": [row["item_id"]]}
    answer = recsys.Scorer(tmp_path / "bundle").score(request)
    assert answer["scores"] == pytest.approx([row["score"]], abs=1e-5)
