"""Pretrained vectors and smaller tables, from `prepare` through to a score."""

import numpy as np
import polars as pl
import pytest
import torch
import torch.nn.functional as F

import recsys
from recsys.training.run import Run
from tests.bench import catalog
from tests.towers.equations import best_first, check
from tests.towers.test_sim import exact_search


def test_search_by_pretrained_vectors():
    vectors = F.normalize(torch.tensor(catalog().vectors).double())

    def equations(tower, row):
        cosines = vectors[row.item_ids] @ vectors[row.candidate_id]
        return exact_search(tower.esu, row, best_first(cosines)[:5])

    check({"type": "sim-vectors", "k": 5}, equations)


def item_table(run):
    return torch.cat([block.weight for block in Run(run).best().blocks("item_id")])


def test_items_start_from_their_vectors(log, tmp_path):
    items = pl.read_parquet(log / "items.parquet")
    vectors = np.random.default_rng(0).normal(size=(len(items), 32))
    items = items.with_columns(vector=pl.Series(vectors.tolist()))
    dataset = recsys.prepare(log / "events.parquet", out=tmp_path / "data", items=items)
    settings = ["model.start_from_vectors=true", "train.max_steps=1", "train.table_lr=1e-9"]
    recsys.train("din", dataset, tmp_path / "run", settings)
    held = item_table(tmp_path / "run")[dataset.codec.items.encode(items["item_id"].to_list())]
    held, given = F.normalize(held), F.normalize(torch.tensor(vectors).float())
    torch.testing.assert_close(held @ held.T, given @ given.T, atol=1e-4, rtol=0)


def test_missing_vectors_are_named(data, tmp_path):
    with pytest.raises(recsys.UserError, match="--item-vectors"):
        recsys.train("din", data, tmp_path / "run", ["model.start_from_vectors=true"])


@pytest.mark.parametrize("option", [{"hash_items": 16, "hash_users": 4}, {"min_count": 8}], ids=str)
def test_smaller_tables_score_in_a_bundle_as_in_the_trainer(log, tmp_path, option):
    dataset = recsys.prepare(log, out=tmp_path / "data", **option)
    recsys.train("sim-hard", dataset.path, tmp_path / "run", ["train.max_steps=2"])
    assert len(item_table(tmp_path / "run")) < dataset.schema.items / 2
    recsys.evaluate(tmp_path / "run", predictions=tmp_path / "test.parquet")
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    rows = pl.read_parquet(log / "events.parquet").join(
        pl.read_parquet(tmp_path / "test.parquet"), ["user_id", "item_id", "timestamp"]
    )
    scored = recsys.score(
        tmp_path / "bundle", rows.select("user_id", "item_id", "timestamp", "duration")
    )
    np.testing.assert_allclose(scored["score"], rows["score"], atol=1e-5)
