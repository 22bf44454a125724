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
from pathlib import Path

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
HEADER = [
    *("preset", "history", "rows/s", "peak GB"),
    *("FuxiCTR", "its rows/s", "its batch", "its peak GB", "ratio"),
]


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


def ours(
    folder: Path, preset: str, history: int, steps: int, more: list[str]
) -> tuple[float, float]:
    """Train, and return rows a second and peak memory."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        out = Path(name) / "run"
        _, memory = run(
            *(*RECSYS, "train", preset, "--data", folder / "dataset", "--out", out),
            *(f"history.max_length={history}", f"train.max_steps={steps}", *more),
        )
        return json.loads((out / "metrics.json").read_text())["train"]["samples_per_s"], memory


def measure(args: argparse.Namespace, folder: Path, preset: str, history: int) -> list[str]:
    rate, memory = ours(folder, preset, history, args.steps, args.set)
    output, peer_memory = run(
        *(args.peer, HERE / "peer_fuxictr.py", "train", PEERS[preset], folder / "log"),
        *("--history", history, "--seconds", args.seconds),
    )
    print(output, end="", file=sys.stderr)  # every trial, for the record
    peer = json.loads(output)
    return [
        *(f"`{preset}`", f"{history:,}", f"{rate:,.0f}", f"{memory:.1f}"),
        *(peer["model"], f"{peer['rows_per_s']:,.1f}", f"{peer['batch_size']:,}"),
        *(f"{peer_memory:.1f}", f"{rate / peer['rows_per_s']:.1f}x"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", default=".venv-peer/bin/python", help="a Python with FuxiCTR")
    parser.add_argument("--presets", nargs="+", choices=PEERS, default=["sim-soft", "twin"])
    parser.add_argument("--histories", nargs="+", type=int, default=[100, 1_000, 10_000])
    parser.add_argument("--steps", type=int, default=150, help="our training steps")
    parser.add_argument("--seconds", type=float, default=2.5, help="of each of the peer's trials")
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more for ours")
    args = parser.parse_args()
    if not Path(args.peer).exists():
        parser.error(f"there is no {args.peer}: `make peer` creates the peer's environment")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # One log serves every length, so all the timings are of the same rows.
        run(
            *(sys.executable, HERE / "full_windows.py", folder / "log"),
            *("--history", max(args.histories), "--users", args.users, "--items", args.items),
        )
        prepare(folder / "log", folder / "dataset")
        rows = []
        for preset in args.presets:
            ours(folder, preset, max(args.histories), 1, args.set)  # compiles and caches kernels
            rows += [measure(args, folder, preset, history) for history in args.histories]
    for row in (HEADER, ["---"] * len(HEADER), *rows):
        print("|", " | ".join(row), "|")
    print("\nFuxiCTR's peak is that of its largest process, over all the batch sizes tried.")


if __name__ == "__main__":
    main()
