"""The real trainer, launched as users launch it."""

import json
import os
import signal
import subprocess
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

from recsys.training.run import Run
from tests.training.runs import SMALL, assert_alike, fit


def submit(data, folder, *options):
    torchx = Path(sysconfig.get_path("scripts"), "torchx")
    settings = (f"{key}={value}" for key, value in SMALL.items())
    job = ["sim-soft", "--data", data, "--out", "run", "train.checkpoint_every=2", *settings]
    command = [torchx, "run", "-s", "local_cwd", "recsys.train", *options, "--", *job]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def assert_split_and_as_one_process(data, folder):
    state = json.loads((Run.open(folder / "run").latest().folder / "state.json").read_text())
    of_items = [p for p in state["pieces"] if p["table"] in ("item_id", "author_id", "category")]
    assert len({piece["file"] for piece in of_items}) == 2
    fit("sim-soft", data, folder / "alone")
    assert_alike(folder / "run", folder / "alone", 1e-4)


def children(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended since
            found += map(int, path.read_text().split())
    return found


def test_two_nodes_split_the_tables_and_get_one_processs_weights(data, tmp_path):
    job = submit(data, tmp_path, "-j", "2x1")
    said, _ = job.communicate()
    assert job.returncode == 0, said
    assert "warn" not in said.lower()
    assert_split_and_as_one_process(data, tmp_path)


def test_so_do_two_processes_though_one_is_killed(data, tmp_path):
    run = Run(tmp_path / "run")
    run.folder.mkdir()
    os.mkfifo(brake := run.folder / ".metrics.json")  # it cannot end before it is killed
    job = submit(data, tmp_path, "-j", "1x2", "--max_retries", "1")
    while not run.steps():
        assert job.poll() is None, job.communicate()[0]
        time.sleep(0.01)
    (node,) = children(job.pid)
    os.kill(min(children(node)), signal.SIGKILL)
    brake.unlink()
    said, _ = job.communicate()
    assert job.returncode == 0, said
    assert "starting again" in said
    assert "Traceback" not in said
    assert "warn" not in said.lower()
    assert_split_and_as_one_process(data, tmp_path)
