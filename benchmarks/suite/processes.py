"""Runs a command or a function in a process of its own, so that the peak memory is its own."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

RECSYS = [sys.executable, "-m", "recsys"]
SCRIPTS = Path(__file__).parents[1]

# Forked from a process that has done the imports and nothing else, a job starts at once.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["benchmarks.suite.operations"])


class Failed(Exception):  # noqa: N818
    pass


class Ran(NamedTuple):
    output: str
    seconds: float
    peak_gb: float


def run(*command: object, status: int = 0) -> Ran:
    """`status` is the exit code that is expected of it."""
    arguments, began = [str(part) for part in command], time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=errors, text=True) as job,
    ):
        output = job.stdout.read()
        _, ended, usage = os.wait4(job.pid, 0)
        seconds, job.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(ended)
        if job.returncode != status:
            errors.seek(0)
            raise Failed(f"{' '.join(arguments)}: exit code {job.returncode}\n{errors.read()}")
    return Ran(output, seconds, usage.ru_maxrss * 1024 / 1e9)


def forked(function: str, *arguments: object) -> dict[str, Any]:
    """What `module.function` of this package returns, with `peak_gb`, and whether it `compiled`."""
    with ProcessPoolExecutor(1, _FORKS) as process:
        return process.submit(_call, function, *arguments).result()


def _call(function: str, *arguments: object) -> dict[str, Any]:
    from numba.core.event import install_recorder

    module, name = function.split(".")
    with install_recorder("numba:compile") as compiled:
        figures = getattr(import_module(f"{__package__}.{module}"), name)(*arguments)
    return (figures or {}) | {"peak_gb": peak_gb(os.getpid()), "compiled": bool(compiled.buffer)}


def peak_gb(pid: int) -> float:
    """The largest resident size so far, mapped files included."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9
