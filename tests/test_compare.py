import json
import re
import shutil
from html.parser import HTMLParser
from importlib import import_module

import polars as pl
import pytest
from typer.testing import CliRunner

import recsys
from recsys.cli import app
from recsys.config import comparison
from recsys.evaluation.report import figures

QUICK = {"train.max_steps": 2, "train.batch_size": 64, "model.head.hidden": [8]}
ODD = "<script>$x^$&amp;"  # a file's name, and the start of every id
OPEN, NARROW = "twin-v2:model.towers.long.k=10000", "sim-hard:model.towers.long.k=1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def trained(monkeypatch):
    """The folders of the runs trained from here on. Drawing, which is slow, is left out."""
    module, runs = import_module("recsys.training.compare"), []

    def train(config, data, out, **options):
        runs.append(out)
        return recsys.train(config, data, out, **options)

    monkeypatch.setattr(module, "train", train)
    monkeypatch.setattr(figures, "ALL", {})
    return runs


@pytest.fixture(scope="module")
def compared(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    events, items = (pl.read_parquet(log / f"{name}.parquet") for name in ("events", "items"))
    odd = (pl.lit(ODD) + pl.col("^(user|item)_id$")).name.keep()
    recsys.prepare(events.with_columns(odd), folder / "<i>data", items=items.with_columns(odd))
    (folder / ODD).write_text("extends: avg-pool")
    configs = [OPEN, "din:train.monitor=<b>", NARROW, folder / ODD]
    return folder / "out", recsys.compare(
        configs, folder / "<i>data", folder / "out", QUICK, seeds=1
    )


def test_the_results_are_those_of_evaluate_and_a_failure_loses_no_other(compared):
    out, results = compared
    assert results == json.loads((out / "results.json").read_text())
    assert len(results["models"]) == 3
    (failure,) = results["failures"]
    assert "no metric '<b>'" in failure["error"]
    best = results["models"][0]
    evaluated = recsys.evaluate(out / best["runs"] / "seed-0")
    assert {n: m["mean"] for n, m in best["metrics"].items()}.items() <= evaluated.items()
    assert all(model["metrics"]["auc"]["gap"] <= 0 for model in results["models"])


def test_a_search_that_keeps_everything_recalls_everything(compared):
    searches = {model["name"]: model["search"] for model in compared[1]["models"]}
    assert searches[ODD] == {}
    whole, narrow = searches["twin-v2 k=10000"]["long"], searches["sim-hard k=1"]["long"]
    assert [whole[key] for key in ("recall", "weight", "chance")] == pytest.approx([1, 1, 1])
    assert 0 < narrow["recall"] < 0.2
    assert narrow["empty"] > whole["empty"]


def test_the_page_stands_alone_and_users_text_stays_text(compared):
    out, results = compared
    page = Page(out / "report.html")
    assert not page.tags & {"script", "i", "link", "img"}
    assert all(link.startswith("#") for link in page.links)
    assert results["answer"][0] in page.texts
    assert results["models"][0]["attention"]["user_id"] in page.texts
    assert any("no metric '<b>'" in text for text in page.texts)
    assert ODD in Page(out / "figures" / "gaps.svg").texts
    drawn = {file.stem for file in (out / "figures").iterdir()}
    assert drawn >= {"gaps", "cost", "learning", "calibration", "search", "attention"}


def test_only_what_is_missing_or_changed_is_run(data, tmp_path, trained):
    file, out = tmp_path / "mine.yaml", tmp_path / "out"

    def again(config, **options):
        trained.clear()
        results = recsys.compare(config, data, out, QUICK, **{"seeds": 1} | options)
        return {model["name"]: model for model in results["models"]}

    file.write_text("extends: avg-pool")
    first = again(file)
    assert again(file) == first and not trained  # timings too, so nothing was measured again
    assert again(file, split="valid") != first and not trained
    assert again(file, seeds=2)["mine.yaml"]["seeds"] == [0, 1]
    assert [run.name for run in trained] == ["seed-1"]
    assert again("avg-pool").keys() == {"mine.yaml", "avg-pool"} and not trained  # equal settings

    file.write_text("extends: avg-pool\ntrain: {lr: 0.1}")
    changed = again(file)["mine.yaml"]
    assert len(trained) == 1 and changed["seeds"] == [0]
    assert changed["metrics"]["auc"]["mean"] != first["mine.yaml"]["metrics"]["auc"]["by_seed"][0]


def test_the_command_sweeps_next_item_models(log, tmp_path, trained, monkeypatch):
    monkeypatch.setattr(figures, "ALL", {"sweep": figures.sweep})
    events = pl.read_parquet(log / "events.parquet").select("user_id", "item_id", "timestamp")
    data, out = recsys.prepare(events, tmp_path / "data").path, tmp_path / "out"
    arguments = ["gru4rec", "--data", data, "--out", out, "--seeds", 1, "train.max_steps=2"]
    arguments += ["--sweep", "history.max_length=2,10", "train.batch_size=64"]
    result = CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)

    assert result.exit_code == 0
    assert re.search(r"gru4rec max_length=10 +0\.\d{4}", result.stdout)
    assert "NDCG@10" in result.stdout
    loaded = [recsys.config.load(run / "config.yaml") for run in trained]
    assert [(c.history.max_length, c.train.max_steps) for c in loaded] == [(2, 2), (10, 2)]
    assert "history.max_length" in Page(out / "figures" / "sweep.svg").texts


def test_variants_and_sweeps_combine_and_are_named_by_what_differs():
    variant = "din:model.head.hidden=[8,4],train.lr=0.5"
    asked = comparison.entries(
        ["din", variant], ["train.lr=0.1", "train.epochs=1"], {"loss.click": [1, 2]}
    )
    settings = [(c.train.lr, c.loss["click"], c.model.head.hidden[0]) for _, c in asked]
    assert settings == [(0.1, 1, 256), (0.1, 2, 256), (0.5, 1, 8), (0.5, 2, 8)]
    assert comparison.names([entry for entry, _ in asked])[1:3] == [
        "din lr=0.1 click=2",
        "din lr=0.5 hidden=[8,4] click=1",
    ]
    assert comparison.is_override("model.towers.a.type=mine:Tower") and not comparison.is_override(
        variant
    )


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        (["din", "twim"], {}, "did you mean 'twin'"),
        (["din", "din:train.lrr=1"], {}, "din:train.lrr=1: .*\n.*unknown key"),
        (["din", "sasrec"], {}, "no metric in common"),
        (["din"], {"seeds": 0}, "--seeds is from 1"),
        (["din"], {"sweep": ["train.lr=0.1,"]}, "a value is missing"),
        ([], {}, "at least one config"),
    ],
)
def test_a_mistake_is_told_before_anything_is_written(data, tmp_path, configs, options, message):
    with pytest.raises(recsys.UserError, match=message):
        recsys.compare(configs, data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_things_or_other_data_is_refused(compared, data, tmp_path):
    with pytest.raises(recsys.UserError, match="another dataset"):
        recsys.compare("din", data, compared[0])
    shutil.copy(compared[0] / "report.html", tmp_path)
    with pytest.raises(recsys.UserError, match="is not a comparison"):
        recsys.compare("din", data, tmp_path)
