"""The real trainer, launched as users launch it."""

import json
import subprocess
import sysconfig
from pathlib import Path

import pytest

from recsys.training.run import Run
from tests.training.runs import SMALL, assert_alike, fit


@pytest.mark.parametrize("shape", ["1x2", "2x1"])
def test_a_job_splits_the_tables_and_gets_one_processs_weights(data, tmp_path, shape):
    torchx = Path(sysconfig.get_path("scripts"), "torchx")
    job = ["sim-soft", "--data", data, "--out", "run", *(f"{k}={v}" for k, v in SMALL.items())]
    command = [torchx, "run", "-s", "local_cwd", "recsys.train", "-j", shape, "--", *job]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "warn" not in (result.stdout + result.stderr).lower()
    state = json.loads((Run.open(tmp_path / "run").latest().folder / "state.json").read_text())
    of_items = [p for p in state["pieces"] if p["table"] in ("item_id", "author_id", "category")]
    assert len({piece["file"] for piece in of_items}) == 2
    fit("sim-soft", data, tmp_path / "alone")
    assert_alike(tmp_path / "run", tmp_path / "alone", 1e-4)
