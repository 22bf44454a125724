import importlib
import pkgutil
import subprocess
import sys

import pytest

from recsys import UserError, config
from recsys.config.towers import FUSIONS, TOWERS
from recsys.model import towers
from recsys.model.ranker import Ranker
from recsys.model.tower import Fusion, Tower
from tests.bench import SCHEMA


def test_overrides_are_typed():
    loaded = config.load("twin", ["history.max_length=1e3", "train.lr=5e-4", "loss.click=2"])
    assert (loaded.history.max_length, loaded.train.lr, loaded.loss) == (1000, 5e-4, {"click": 2})


def test_overrides_change_replace_and_remove_towers():
    changes = ["model.towers.long.k=7", "model.towers.short=null"]
    towers = config.load("twin", changes).model.model_dump()["towers"]
    assert towers == {"long": {"type": "twin", "k": 7, "heads": 4}}
    replaced = config.load("twin", ["model.towers.long.type=eta"]).model.towers["long"]
    assert replaced.model_dump() == {"type": "eta"}


@pytest.mark.parametrize(
    "text",
    [
        b"extends: twin\ntrain:\n  epochs: 5\n",
        b"\xef\xbb\xbfextends: TWIN\r\n\r\n# mine\r\ntrain: {epochs: '5'}\r\nloss:\r\n",
        b"---\nextends: twin\ntrain.epochs: 5.0",
        b'{"extends": "twin", "train": {"epochs": 5}}',
        "extends: twin\ntrain.epochs: 5".encode("utf-16"),
    ],
)
def test_files_as_people_type_them(tmp_path, text):
    (tmp_path / "mine.yaml").write_bytes(text)
    assert config.load(tmp_path / "mine.yaml") == config.load("twin", {"train.epochs": 5})


def test_an_empty_section_keeps_what_the_preset_says(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: din\nhistory:\n  # max_length: 5\n")
    assert config.load(tmp_path / "mine.yaml") == config.load("din")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: twin\ntrain: {seed: 1}\ntrain: {epochs: 2}", "'train' given twice"),
        ("extends: twin\ntrain:\n\tseed: 1", "line 3"),
        ("extends: twinn", "did you mean 'twin'"),
        ("", "must hold keys and values"),
        ("train: {seed: 1}", "model: required"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        config.load(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=1", "train.epoch: unknown key; did you mean 'epochs'"),
        ("batch_size=8", "did you mean 'train.batch_size'"),
        ("train.epoch=", "train.epoch"),
        ("train.epochs=-1", "train.epochs: .* greater than 0"),
        ("train.lr=.nan", "train.lr"),
        ("train.epochs", "is not KEY=VALUE"),
        ("model.widths.item=30", "multiple of 4"),
        ("history.max_length=2e6", "less than or equal to 1000000"),
        ("model.towers.long.head=2", "model.towers.long.head: unknown key; did you mean 'heads'"),
        ("model.towers.long.type=twinn", "did you mean 'twin'"),
        ("model.towers.long.type=nowhere:Tower", "cannot import 'nowhere'"),
        ("model.towers.long.type=clsr", "is not a tower"),
        ("model.towers.shrt=null", "did you mean 'short'"),
        ("model.towers.long.k=1e6", "long.k: .* less than or equal to 10000"),
        ("model.towers.long.heads=1e5", "long.heads: .* less than or equal to 64"),
        ("model.head.hidden=[1e9]", "hidden.0: .* less than or equal to 8192"),
        ("model.widths.item=4e9", "widths.item: .* less than or equal to 2048"),
        ("train.seed=99999999999999999999", "train.seed"),
        ("loss.gus=1", "did you mean 'gsu'"),
        ("features.context=[label]", "'label' is an outcome"),
        ("features.ignore=[color]", "did you mean 'colour'"),
    ],
)
def test_a_mistake_is_named_by_its_key(override, message):
    with pytest.raises(UserError, match=message):
        Ranker(config.load("sim-soft", [override]), SCHEMA)


@pytest.mark.parametrize("tower", ["din", "avg-pool", "attention", "clsr-long", "sdim", "dien"])
def test_a_tower_that_weighs_every_event_refuses_a_window_that_would_not_fit(tower):
    changes = {"model.towers.recent.type": tower, "history.max_length": 1_000_000}
    with pytest.raises(UserError, match=r"recent: it reads at most [\d,]+ events, not 1,000,000"):
        Ranker(config.load("din", changes), SCHEMA)


@pytest.mark.parametrize("preset", ["dien", "sim-soft", "hybrid"])
def test_a_presets_loss_weights_do_not_stop_its_towers_from_being_replaced(preset):
    towers = dict.fromkeys(config.load(preset).model.towers)
    changes = {"model.towers": towers, "model.fusion": None}
    assert Ranker(config.load(preset, changes), SCHEMA).loss_weights == {"click": 1}


def test_each_shipped_part_is_checked_against_the_settings_that_it_is_built_with():
    named = {}
    for found in pkgutil.iter_modules(towers.__path__):
        module = importlib.import_module(f"{towers.__name__}.{found.name}")
        for kind in vars(module).values():
            is_part = isinstance(kind, type) and issubclass(kind, Tower | Fusion)
            if is_part and kind.__module__ == module.__name__:
                named[found.name.replace("_", "-")] = kind.Config
    assert named == TOWERS | FUSIONS


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=1", "did you mean 'epochs'?"),
        ("model.towers.long.type=twinn", "did you mean 'twin'?"),
        ("model.towers.long.head=2", "did you mean 'heads'?"),
        ("model.towers.long.k=0", "greater than 0, not 0"),
        ("model.towers.long.type=din", "at most 5,000 events, not 10,000"),
        ("model.fusion.margn=1", "did you mean 'margin'?"),
        ("model.fusion.long=lung", "there is no tower 'lung'; did you mean 'long'?"),
    ],
)
def test_a_mistake_is_refused_before_anything_heavy_loads(override, message):
    code = (
        "import atexit, sys; from recsys.cli import main;"
        "atexit.register(lambda: print(sorted({'torch', 'polars', 'numba'} & set(sys.modules))));"
        "main()"
    )
    arguments = ["train", "hybrid", "--data", "a", "--out", "b", override]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "[]\n")
    assert message in done.stderr
