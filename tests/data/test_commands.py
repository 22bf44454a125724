import json

import polars as pl
import pytest
from typer.testing import CliRunner

from recsys.cli import app
from recsys.data import generate as generating
from recsys.data.generate import generate
from recsys.data.inspect import inspect
from recsys.errors import UserError
from tests.data.logs import T0, prepared


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_generate_prepare_and_inspect(tmp_path):
    log, data = tmp_path / "log", tmp_path / "data"
    run("generate", log, "--users", 20, "--events", 30, "--items", 50)
    printed = run("prepare", log, "--out", data, "--label", "long:play_time>20", "--hash-items", 9)
    assert "further label: play_time>20" in printed
    assert run("inspect", data) == printed
    found = json.loads(run("inspect", data, "--json"))
    assert (found["events"], found["users"], found["items"]) == (600, 20, 50)
    assert not found["report"]["dirt"]


def test_generate_is_seeded_and_never_overwrites(tmp_path):
    a, b, c = (
        pl.read_parquet(generate(tmp_path / name, users=9, events=20, seed=seed) / "events.parquet")
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert a.equals(b)
    assert not a.equals(c)
    with pytest.raises(UserError, match="already exists"):
        generate(tmp_path / "a")


@pytest.mark.parametrize(("users", "events", "items"), [(7, 40, 30), (1, 1, 1)])
def test_generate_in_blocks_of_equal_histories(tmp_path, monkeypatch, users, events, items):
    monkeypatch.setattr(generating, "BLOCK", 100)
    generate(tmp_path / "log", users=users, events=events, items=items, equal_lengths=True)
    log = pl.read_parquet(tmp_path / "log" / "events.parquet")
    assert log["user_id"].value_counts()["count"].to_list() == [events] * users
    assert log.select(pl.col("timestamp").diff().over("user_id").fill_null(1) > 0).to_series().all()


def test_inspect_measures_a_known_log(tmp_path):
    day = pl.Series([0, 0, 1, 2, 3, 3, 3, 4, 5, 5])
    log = pl.DataFrame(
        {
            "user_id": list("aaaabbbaac"),
            "item_id": list("xyxyxyzxxw"),
            "timestamp": T0 + day * 86_400,
            "label": [1, 0, 0, 0, 1, 0, 0, 1, 1, 0],
        }
    )
    found = inspect(prepared(tmp_path, log, valid_from=T0 + 4 * 86_400, test_from=T0 + 5 * 86_400))
    assert (found.sessions, found.ties, found.lengths["most"]) == (7, 0.3, 6)
    test = found.splits["test"]
    assert (test.rows, test.users, test.cold_users, test.cold_items) == (2, 2, 0.5, 0.5)
    assert found.splits["train"].positives == {"label": 2 / 7}
    assert found.splits["valid"].median_history == 4
    assert "whole days, so sessions mean nothing" in str(found)
