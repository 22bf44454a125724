"""A failure on one rank ends the job on all of them with its cause, and the checkpoint stands."""

import contextlib
import io
import os
import re
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from recsys import UserError, cli
from recsys.training import world
from recsys.training.engine import Engine
from recsys.training.local import Ranks
from recsys.training.run import Run
from recsys.training.start import claim
from tests.training.runs import SMALL, assert_alike, fit

THREADS_AT_EXIT = """
import atexit, sys
from pathlib import Path

@atexit.register  # the first, so it runs last
def show():
    print("threads:", [name.read_text() for name in Path("/proc/self/task").glob("*/comm")])

import recsys.cli
if sys.argv.pop(1) == "uncaught":
    recsys.cli.UserError = OSError
recsys.cli.main()
"""


def command(data, out, *more):
    """`recsys train` on this rank: its exit code and what it said."""
    settings = [f"{key}={value}" for key, value in SMALL.items()]
    sys.argv = ["recsys", "train", "avg-pool", "--data", str(data), "--out", str(out), *settings]
    sys.argv += ["train.checkpoint_every=2", *more]
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.raises(SystemExit) as end:
        cli.run()
    return end.value.code, said.getvalue()


def after_two_steps(data, out, mishap):
    """The second rank meets it at the start of the third."""
    step = Engine.step

    def unlucky(engine, number, *arguments, **options):
        if number == 2 and engine.world.rank == 1:
            mishap(engine)
        return step(engine, number, *arguments, **options)

    Engine.step = unlucky
    return command(data, out)


def die(engine):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(engine):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def diverge(engine):
    engine.model.loss_weights["click"] = float("inf")


def be_preempted(engine):
    os.kill(os.getpid(), signal.SIGTERM)


def outcomes(data, out, mishap):
    with Ranks(2, after_two_steps, data, out, mishap) as ranks:
        return ranks.outcomes()


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_a_dead_rank(data, tmp_path):
    (code, said), dead = outcomes(data, tmp_path, die)
    assert isinstance(dead, ChildProcessError)
    assert code == 1
    assert "lost contact with another rank" in said
    assert checkpoints(tmp_path) == ["step-2"]


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [(fill_disk, "rank-1.safetensors: .*File too large"), (diverge, "not finite at step 3")],
)
def test_a_full_disk_or_a_diverging_loss(data, tmp_path, mishap, cause):
    for code, said in outcomes(data, tmp_path, mishap):
        assert code == 2
        assert re.search(cause, said)
    assert checkpoints(tmp_path) == ["step-2"]


def test_sigterm_to_one_rank_saves_and_stops_all(data, tmp_path):
    run = tmp_path / "run"
    assert [code for code, _ in outcomes(data, run, be_preempted)] == [143, 143]
    assert Run.open(run).steps() == [2, 4]
    assert not (run / "metrics.json").exists()
    fit("avg-pool", data, run, resume=True)
    fit("avg-pool", data, tmp_path / "whole")
    assert_alike(run, tmp_path / "whole", 1e-4)


def test_two_jobs_on_one_folder(data, tmp_path):
    with claim(Run(tmp_path), world.join(), resume=False):
        with Ranks(2, command, data, tmp_path, "--resume") as ranks:
            for code, said in ranks.outcomes():
                assert code == 2
                assert "another job is training" in said
        with pytest.raises(UserError, match="another job is training"):
            fit("avg-pool", data, tmp_path)


def test_restarted_ranks_agree_on_a_new_attempt_whatever_the_last_left(monkeypatch):
    store = dist.HashStore()

    def start():
        with ThreadPoolExecutor(3) as ranks:
            (name,) = set(ranks.map(partial(world.name_attempt, store, size=3), [2, 1, 0]))
        return name

    first = start()
    with monkeypatch.context() as patch, pytest.raises(dist.DistError, match="only 1 of 3 ranks"):
        patch.setenv("RECSYS_TIMEOUT", "1")
        world.name_attempt(store, 0, 3)
    assert start() != first


def test_a_rank_without_a_launcher(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(UserError, match="RANK is set.*WORLD_SIZE"):
        world.join()


def test_a_kill_while_pruning_leaves_no_half_checkpoint(data, tmp_path, monkeypatch):
    def killed(folder, **_):
        if folder.name.endswith(".pruned"):
            (folder / "state.json").unlink()
            raise SystemExit

    settings = {"checkpoint_every": 1, "keep_checkpoints": 1}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("shutil.rmtree", killed)
        fit("avg-pool", data, tmp_path, settings)
    assert Run.open(tmp_path).steps() == [2]
    fit("avg-pool", data, tmp_path, settings, resume=True)
    assert checkpoints(tmp_path) == ["step-5"]


def test_kills_at_random_moments_change_nothing(data):
    script = Path(__file__).parents[2] / "scripts" / "kill_and_resume.py"
    arguments = [sys.executable, script, data, "--kills", "4", "--config", "avg-pool"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "4 kills" in result.stdout


@pytest.mark.parametrize(("end", "code"), [("trained", 0), ("uncaught", 1)])
def test_no_thread_of_the_group_is_left_to_abort_pythons_shutdown(end, code, data, tmp_path):
    setting = "train.max_steps=1" if end == "trained" else "train.monitor=none"
    command = [sys.executable, "-c", THREADS_AT_EXIT, end, "train", "avg-pool"]
    done = subprocess.run(
        [*command, setting, "--data", data, "--out", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    threads = done.stdout.splitlines()[-1]
    assert "threads:" in threads and "gloo" not in threads
