"""Time two ranks against one, each with one thread on a core of its own.

    python benchmarks/ranks.py DATASET [--config sim-soft] [--steps 60] [KEY=VALUE]...

A rank's batch-building thread shares its core. The global batch is the same in both jobs.
"""

import argparse
import os
import tempfile
from pathlib import Path

import recsys
from recsys.training import world
from recsys.training.local import on_ranks


def rate(args: argparse.Namespace, folder: Path) -> float:
    """Rows a second, after a few steps in which the kernels load."""
    core = sorted(os.sched_getaffinity(0))[world.join().rank]
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})
    totals = []
    for steps in (3, 3 + args.steps):
        settings = [f"train.max_steps={steps}", "train.validation_rows=16", *args.overrides]
        train = recsys.train(args.config, args.data, folder, settings, resume=True)["train"]
        totals.append((train["samples"], train["samples"] / train["samples_per_s"]))
    (rows_before, seconds_before), (rows, seconds) = totals
    return (rows - rows_before) / (seconds - seconds_before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="sim-soft")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_intermixed_args()
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        one, two = (on_ranks(n, rate, args, Path(scratch, str(n)))[0] for n in (1, 2))
    print(f"one rank: {one:,.0f} rows/s; two: {two:,.0f} rows/s; {two / one:.2f}x")


if __name__ == "__main__":
    main()
