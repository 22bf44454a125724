"""What a command does before, and apart from, its work."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

import recsys
from recsys.cli import app

LOADED = "sorted({'torch', 'polars', 'numba'} & set(sys.modules))"
COMMAND = f"import atexit, sys; atexit.register(lambda: print({LOADED})); import recsys.__main__"
KERNEL = """
from recsys.ops.compiling import compiled

@compiled()
def twice(x):
    return 2 * x

print(twice(21), len(twice.stats.cache_hits))
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train twin --data a --out b", "a is not a dataset"),
        ("compare twin din:train.lt=1 --data a --out b", "train.lt: unknown key"),
        ("compare twin din --data a --out b", "a is not a dataset"),
        ("plan twin --data a model.towers.long.k=0", "greater than 0"),
        ("evaluate a", "a is not a run"),
        ("cluster a", "a is not a run"),
        ("export a --out b", "a is not a run"),
        ("score a b", "a is not a bundle"),
        ("recommend a --user u", "a is not a bundle"),
        ("serve a", "a is not a bundle"),
    ],
)
def test_a_slip_is_told_before_anything_heavy_loads(command, message, tmp_path):
    done = python("-c", COMMAND, *command.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "[]\n")
    assert message in done.stderr
    assert not any(tmp_path.iterdir())


def test_so_is_an_ended_run_unless_it_may_be_resumed(tmp_path, monkeypatch):
    for name in ("a/manifest.json", "b/run.json", "b/metrics.json", "b/checkpoints/step-1/x"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    command = ["train", "twin", "--data", str(tmp_path / "a"), "--out", str(tmp_path / "b")]
    done = python("-c", COMMAND, *command)
    assert (done.returncode, done.stdout) == (2, "[]\n")
    assert "b already holds a run" in done.stderr

    trained = mock.Mock(return_value={"train": {}, "valid": {}})
    monkeypatch.setitem(vars(recsys), "train", trained)
    CliRunner().invoke(app, [*command, "--resume"])
    CliRunner().invoke(app, command, env={"RECSYS_JOB_ID": "a retry"})
    assert [call.kwargs["resume"] for call in trained.call_args_list] == [True, False]


def test_loading_a_function_leaves_the_collector_as_it_was(monkeypatch):
    monkeypatch.setitem(recsys._HOMES, "missing", "no_such_module")
    frozen = gc.get_freeze_count()
    with pytest.raises(ImportError):
        _ = recsys.missing
    assert gc.isenabled() and bool(gc.get_freeze_count()) == bool(frozen)


def test_kernels_are_kept_where_they_can_be_and_run_even_if_nowhere(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    (tmp_path / "__pycache__").touch()  # a file: not even root can write below it
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}

    def run(home, *command):
        homes = {"HOME": str(tmp_path / home), "XDG_CACHE_HOME": str(tmp_path / home)}
        return python(*command or ["kernel.py"], cwd=tmp_path, env=environment | homes)

    assert [run("home").stdout for _ in range(2)] == ["42 0\n", "42 1\n"]
    upgrade = "from recsys.ops import compiling; compiling._version = lambda: '_next'; "
    upgraded = run("home", "-c", upgrade + "import kernel")
    assert upgraded.stdout == "42 0\n"
    nowhere = run("__pycache__")
    assert nowhere.stdout == "42 0\n" and "NUMBA_CACHE_DIR" in nowhere.stderr


def test_output_that_could_not_be_written_is_not_a_success(data):
    buffered = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "recsys", "inspect", data]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=buffered)
    assert done.returncode != 0
    assert "No space left" in done.stderr and "Traceback" not in done.stderr
