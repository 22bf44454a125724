"""Trainer, bundle and server give one score."""

import json
import subprocess

import polars as pl
import pytest

import recsys
from tests.bench import PRESETS
from tests.serving.helpers import RECSYS, close, differ, post, request_for, server_process


def predictions(run, folder):
    recsys.evaluate(run, predictions=folder / "predictions.parquet")
    return pl.read_parquet(folder / "predictions.parquet")


@pytest.mark.parametrize(
    "config", [*PRESETS, "twin-v2 history.events=positive", "sim-hard history.events=positive"]
)
def test_cold_warm_and_after_posted_events(config, trained, shop, serving, tmp_path):
    model = trained(*config.split())
    held_out = predictions(model.run, tmp_path)
    assert held_out["score"].std() > 1e-3  # or the tolerance would hide everything
    close(recsys.score(model.bundle, held_out)["score"], held_out["score"])

    some = held_out.group_by("user_id", maintain_order=True).tail(3).tail(9)
    some = pl.concat([some, held_out.filter(user_id="long").tail(3)])
    requests = [request_for(row) for row in some.iter_rows(named=True)]
    uncached = recsys.Scorer(model.bundle, cache_mb=0)
    close([uncached.score(request)["scores"][0] for request in requests], some["score"])

    recsys.export(model.run, tmp_path / "newest", newest=True, data=shop.appended)
    newest = recsys.Scorer(tmp_path / "newest")
    with serving(model.bundle) as client:
        for _ in ("cold", "warm"):
            close([post(client, "score", each)["scores"][0] for each in requests], some["score"])
        later = shop.later.to_dicts()
        for part in (later[:3], later[40:], later[3:40]):  # the last of them come late
            post(client, "events", {"events": part})
            post(client, "score", requests[-1])
        close([post(client, "score", each)["scores"][0] for each in requests], some["score"])
        for user in {"long", *shop.later["user_id"].unique().sort().tail(2)}:
            request = {"user_id": user, "timestamp": shop.now, "candidates": shop.items[:40]}
            wanted = newest.score(request)["scores"]
            close(post(client, "score", request)["scores"], wanted)
            if user == "long" and config not in ("popularity", "bpr-mf"):  # which read no history
                differ(uncached.score(request)["scores"], wanted)
            history = pl.concat([shop.before, shop.later]).filter(user_id=user).reverse().to_dicts()
            close(uncached.score(request | {"history": history})["scores"], wanted)


def test_in_new_processes(trained, tmp_path):
    model = trained("twin-v2")
    held_out = predictions(model.run, tmp_path)
    assert len(held_out) >= 200
    requests = [request_for(row) for row in held_out.iter_rows(named=True)]
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = subprocess.run(
        [*RECSYS, "score", model.bundle, "-"], input=lines, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    close([json.loads(line)["scores"][0] for line in done.stdout.splitlines()], held_out["score"])
    with server_process(model.bundle, tmp_path / "events") as (_, client):
        close([post(client, "score", each)["scores"][0] for each in requests], held_out["score"])


@pytest.mark.parametrize("preset", ["sim-soft", "twin-v2", "hybrid", "tcan"])
@pytest.mark.parametrize("length", [0, 1, 10_000])
def test_no_shape_is_frozen(preset, length, trained, shop):
    scorer = recsys.Scorer(trained(preset).bundle)
    items = shop.items
    history = [
        {"item_id": items[i * i % 500], "timestamp": shop.now - 9 * i - 1} for i in range(length)
    ]
    request = {"user_id": "long", "timestamp": shop.now, "history": history}
    many = scorer.score(request | {"candidates": items[:500]})["scores"]
    assert len(many) == 500
    close(scorer.score(request | {"candidates": [items[321]]})["scores"], [many[321]])


def test_rows_of_a_table_see_posted_events(trained, shop):
    scorer = recsys.Scorer(trained("hybrid").bundle)
    scorer.post({"events": shop.later.filter(user_id="long").to_dicts()})
    rows = shop.later.sample(30, seed=0, shuffle=True).with_columns(
        timestamp=pl.lit(shop.now, pl.Int64)
    )
    rows = pl.concat([rows, shop.before.sample(30, seed=0, shuffle=True)]).drop("duration")
    wanted = [scorer.score(request_for(row))["scores"][0] for row in rows.iter_rows(named=True)]
    close(recsys.score(scorer, rows)["score"], wanted)


@pytest.mark.parametrize(
    "options", [{"hash_items": 64, "hash_users": 8}, {"min_count": 3}, {"ignore": "label"}]
)
def test_hashed_ids_rare_ids_and_a_log_without_labels(options, shop, tmp_path):
    items = shop.root / "log" / "items.parquet"
    recsys.prepare(shop.before, tmp_path / "data", items=items, **shop.cuts, **options)
    recsys.train("hybrid", tmp_path / "data", tmp_path / "run", ["train.max_steps=1"])
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    held_out, scorer = predictions(tmp_path / "run", tmp_path), recsys.Scorer(tmp_path / "bundle")
    close(recsys.score(scorer, held_out)["score"], held_out["score"])
    asked = {"user_id": "long", "timestamp": shop.now}
    best = scorer.recommend(asked)
    asked["candidates"] = best["items"]
    close(scorer.score(asked)["scores"], best["scores"])

    scorer.post({"events": shop.later.to_dicts()})
    recsys.prepare(shop.later, tmp_path / "data", append=True)
    recsys.export(tmp_path / "run", tmp_path / "newest", newest=True)
    close(recsys.score(tmp_path / "newest", asked)["scores"], scorer.score(asked)["scores"])
    recsys.export(tmp_path / "run", tmp_path / "int8", int8=True, newest=True)
    best = recsys.recommend(tmp_path / "int8", {"user_id": "long", "timestamp": shop.now}, 5, True)
    exact = scorer.score(asked | {"candidates": best["items"]})["scores"]
    assert best["scores"] == pytest.approx(exact, abs=0.02)
