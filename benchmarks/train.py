"""Time training beside FuxiCTR, on the same rows and cores, and print a Markdown table.

    python benchmarks/train.py --peer .venv-peer/bin/python     # or `make benchmark`

Both sides include batch building. Ours runs at its shipped defaults but for the history's length
and the number of steps; peer_fuxictr.py says how the peer is set up. Every job is a process of its
own, one at a time, and this one stays small, so that peak memory is the job's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
RECSYS = [sys.executable, "-m", "recsys"]
PEERS = {
    "sim-soft": "SIM",
    "twin": "TWIN",
    "din": "DIN",
    "dien": "DIEN",
    "eta": "ETA",
    "sdim": "SDIM",
}
# glibc then keeps freed memory, as recsys asks it to. The peer's users would have to set these.
KEEP_MEMORY = ["env", "MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=17179869184"]
HEADER = ["ours", "events", "rows/s", "peak GB", "FuxiCTR", "its rows/s", "ratio"]
HEADER += ["its rows/s, memory kept", "ratio"]


class Case(NamedTuple):
    preset: str
    history: int | None  # None: the preset's own
    peer: str
    peer_history: int
    settings: tuple[str, ...] = ()
    steps: int = 100


CASES = [
    *(Case(p, n, PEERS[p], n) for p in ("sim-soft", "twin") for n in (10_000, 1_000, 100)),
    Case("twin", 10_000, "TWIN", 10_000, ("train.rows_per_history=1",), steps=15),
    *(Case(p, None, "TWIN", 10_000, steps=50) for p in ("hybrid", "dsin", "clsr", "tcan")),
    *(Case(p, 100, PEERS[p], 100) for p in ("din", "eta", "sdim")),
    Case("dien", 116, "DIEN", 100, steps=50),  # its windows then hold 100 events on average
]
NO_WARM_UP = ("train.item2vec_epochs=0", "model.towers.short.pretrain_epochs=0")  # of `tcan`


def run(*command: object) -> tuple[str, float]:
    """Run a job. Return its output and its peak resident memory in GB."""
    arguments = [str(part) for part in command]
    print("+", *arguments, file=sys.stderr)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as job:
        output = job.stdout.read()
        _, status, usage = os.wait4(job.pid, 0)
        job.returncode = os.waitstatus_to_exitcode(status)
    if job.returncode:
        sys.exit(f"that job failed with exit code {job.returncode}")
    return output, usage.ru_maxrss * 1024 / 1e9


def prepare(log: Path, dataset: Path) -> None:
    cuts = json.loads((log / "cuts.json").read_text())
    run(
        *(*RECSYS, "prepare", log / "events.parquet", "--items", log / "items.parquet"),
        *("--valid-from", cuts["valid_from"], "--test-from", cuts["test_from"], "--out", dataset),
    )


def ours(folder: Path, case: Case, steps: int) -> tuple[float, float]:
    """Train, and return rows a second and peak memory."""
    settings = [*case.settings, *NO_WARM_UP * (case.preset == "tcan"), f"train.max_steps={steps}"]
    settings += [f"history.max_length={case.history}"] if case.history else []
    with tempfile.TemporaryDirectory(dir=folder) as name:
        out = Path(name) / "run"
        # Validation is not timed, and ranking 10^6 items for it would take longest of all.
        command = "train", case.preset, "--data", folder / "dataset", "--out", out
        _, memory = run(*RECSYS, *command, "train.validation_rows=64", *settings)
        return json.loads((out / "metrics.json").read_text())["train"]["samples_per_s"], memory


@cache
def theirs(python: str, log: Path, model: str, history: int, seconds: float) -> list[float]:
    """Rows a second at its best settings: as installed, and with freed memory kept."""
    command = python, HERE / "peer_fuxictr.py", "train", model, log
    rates = []
    for prefix in ([], KEEP_MEMORY):
        output, _ = run(*prefix, *command, "--history", history, "--seconds", seconds)
        print(output, end="", file=sys.stderr)  # every trial, for the record
        rates.append(json.loads(output)["rows_per_s"])
    return rates


def measure(args: argparse.Namespace, folder: Path, case: Case) -> list[str]:
    rate, memory = ours(folder, case, case.steps)
    name = " ".join([case.preset, *case.settings])
    row = [f"`{name}`", f"{case.history:,}" if case.history else "default"]
    row += [f"{rate:,.0f}", f"{memory:.1f}", f"{case.peer}, {case.peer_history:,}"]
    for peer in theirs(args.peer, folder / "log", case.peer, case.peer_history, args.seconds):
        row += [f"{peer:,.0f}", f"{rate / peer:.1f}x"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", default=".venv-peer/bin/python", help="a Python with FuxiCTR")
    parser.add_argument("--presets", nargs="+", choices=sorted({case.preset for case in CASES}))
    parser.add_argument("--seconds", type=float, default=1.5, help="of each of the peer's trials")
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--items", type=int, default=1_000_000)
    args = parser.parse_args()
    if not Path(args.peer).exists():
        parser.error(f"there is no {args.peer}: `make peer` creates the peer's environment")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # One log serves every length, so all the timings are of the same rows.
        run(
            *(sys.executable, HERE / "full_windows.py", folder / "log"),
            *("--history", 10_000, "--users", args.users, "--items", args.items),
        )
        prepare(folder / "log", folder / "dataset")
        ours(folder, Case("hybrid", None, "", 0), 1)  # compiles and caches the kernels
        cases = [case for case in CASES if not args.presets or case.preset in args.presets]
        rows = (measure(args, folder, case) for case in cases)
        for row in chain([HEADER, ["---"] * len(HEADER)], rows):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
