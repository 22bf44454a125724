import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file

import recsys
from recsys import UserError
from recsys.model.tables import quantise
from recsys.serving.tensors import TensorFile
from tests.serving.helpers import close, differ


def test_a_table_is_joined_from_stripes_and_columns(tmp_path):
    table = np.random.default_rng(0).normal(size=(11, 8)).astype(np.float32)
    file = TensorFile(tmp_path / "table", {"weight": ("F32", (13, 8))})
    for stripe in range(3):
        for left in (4, 0):
            block = table[stripe::3, left : left + 4]
            file.write("weight", block, range(stripe, 11, 3), range(left, left + 4))
    assert np.array_equal(load_file(tmp_path / "table")["weight"], np.pad(table, [(0, 2), (0, 0)]))


def test_any_damaged_file_is_refused_by_name(trained, tmp_path):
    copy = shutil.copytree(trained("twin-v2").bundle, tmp_path / "bundle")
    for path in [path for path in copy.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[len(whole) * 3 // 4] ^= 1
        for damaged in (flipped, whole[:-1], None):
            path.write_bytes(damaged) if damaged else path.unlink()
            with pytest.raises(UserError, match=path.name):
                recsys.Scorer(copy)
        path.write_bytes(whole)
    assert recsys.Scorer(copy).version == recsys.Scorer(trained("twin-v2").bundle).version


def test_a_newer_format_or_another_folder_is_refused(bundle, shop, tmp_path):
    manifest = json.loads((bundle / "bundle.json").read_text())
    (tmp_path / "bundle.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(UserError, match="format 99, newer"):
        recsys.Scorer(tmp_path)
    with pytest.raises(UserError, match="is not a bundle"):
        recsys.Scorer(shop.data)


def test_it_needs_nothing_else_and_holds_no_pickle(data, tmp_path):
    own = shutil.copytree(data, tmp_path / "data")
    recsys.train("din", own, tmp_path / "run", ["train.max_steps=1"])
    recsys.evaluate(tmp_path / "run", predictions=tmp_path / "wanted.parquet")
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    shutil.rmtree(own)
    shutil.rmtree(tmp_path / "run")
    moved, wanted = (
        (tmp_path / "bundle").rename(tmp_path / "moved"),
        pl.read_parquet(tmp_path / "wanted.parquet"),
    )
    close(recsys.score(moved, wanted)["score"], wanted["score"])
    assert {path.suffix for path in moved.rglob("*.*")} == {".json", ".npy", ".safetensors"}


def test_nothing_is_overwritten_unasked_or_by_a_failure(trained, tmp_path, monkeypatch):
    run, out = trained("din").run, tmp_path / "bundle"
    version = recsys.export(run, out)["version"]
    with pytest.raises(UserError, match="--overwrite"):
        recsys.export(run, out)
    with pytest.raises(UserError, match="is not a bundle"):
        recsys.export(run, run, overwrite=True)

    def full(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr("os.posix_fallocate", full)
        with pytest.raises(OSError, match="no space"):
            recsys.export(run, out, overwrite=True)
    assert recsys.Scorer(out).version == version
    assert recsys.export(trained("twin").run, out, overwrite=True)["version"] != version
    assert list(tmp_path.iterdir()) == [out]


def test_quantising_is_off_by_half_a_step_at_most():
    weight = torch.randn(50, 16, generator=torch.manual_seed(0)) * torch.arange(50)[:, None]
    codes, scale = quantise(weight)
    assert ((codes * scale[:, None] - weight).abs() <= 0.5001 * scale[:, None]).all()


@pytest.mark.parametrize(("preset", "metric"), [("twin-v2", "auc"), ("sasrec", "ndcg@10")])
def test_int8_reports_its_cost(preset, metric, trained, shop, tmp_path):
    model = trained(preset)
    report = recsys.export(model.run, tmp_path / "bundle", int8=True)["int8"]
    exact = recsys.evaluate(model.run, "valid", tmp_path / "rows.parquet")[metric]
    assert report[metric]["float32"] == pytest.approx(exact, abs=1e-6)
    assert report["table_bytes"]["int8"] < 0.35 * report["table_bytes"]["float32"]
    rows = pl.read_parquet(tmp_path / "rows.parquet")
    moved = (recsys.score(tmp_path / "bundle", rows)["score"] - rows["score"]).abs()
    if metric != "auc":
        moved = moved.filter(rows["label"] == 1)
    assert 0 < moved.max() == pytest.approx(report["largest_score_change"], abs=1e-5)
    assert moved.max() < 0.1
    exact, rounded = (
        set(recsys.recommend(bundle, {"user_id": "long", "timestamp": shop.now, "k": 20})["items"])
        for bundle in (model.bundle, tmp_path / "bundle")
    )
    assert len(exact & rounded) >= 16


def test_ids_newer_than_the_run_score_as_unknown_ones(trained, shop, tmp_path):
    model, data = trained("twin-v2"), shutil.copytree(shop.data, tmp_path / "data")
    events = [
        {"user_id": "newcomer", "item_id": item, "timestamp": shop.now - 9, "label": 1}
        for item in ("novelty", shop.items[0])
    ]
    recsys.prepare(pl.DataFrame(events), data, append=True, **shop.cuts)
    recsys.export(model.run, tmp_path / "bundle", newest=True, data=data)
    asked = {"user_id": "newcomer", "timestamp": shop.now, "candidates": ["novelty", shop.items[1]]}
    answer = recsys.score(tmp_path / "bundle", asked)
    assert "unknown" not in answer
    close(answer["scores"], recsys.score(model.bundle, asked | {"history": events})["scores"])
    differ(answer["scores"], recsys.score(model.bundle, asked)["scores"])


def test_a_later_duration_does_not_move_an_earlier_score(trained, shop, tmp_path):
    model, data = trained("sim-hard"), shutil.copytree(shop.data, tmp_path / "data")
    recsys.prepare(shop.later.with_columns(duration=1), data, append=True, **shop.cuts)
    recsys.export(model.run, tmp_path / "bundle", newest=True, data=data)
    asked = {"user_id": "long", "timestamp": shop.later["timestamp"].min()}
    asked["candidates"] = shop.before["item_id"].unique().to_list()
    assert recsys.score(tmp_path / "bundle", asked) == recsys.score(model.bundle, asked)
