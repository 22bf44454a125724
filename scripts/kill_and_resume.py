"""Kill a run with SIGKILL again and again, and check that it ends as an unbroken one does.

python scripts/kill_and_resume.py DATASET [--kills 20] [--ranks 2] [--config hybrid]
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import recsys
from recsys.training.accept import difference
from recsys.training.local import Ranks, on_ranks
from recsys.training.run import Run

SETTINGS = {
    "train.epochs": 10**6,
    "train.patience": 10**6,
    "train.batch_size": 64,
    "train.rows_per_history": 4,
    "train.validation_rows": 64,
    "train.checkpoint_every": 2,
}


def train(config: str, data: Path, run: Path, steps: int | None) -> None:
    recsys.train(config, data, run, SETTINGS | {"train.max_steps": steps}, resume=True)


def kill_once(job: argparse.Namespace, run: Run, aim_at_save: bool) -> bool:
    """Let it save once, then kill a rank or all. Returns whether a save was under way."""

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if not all(process.is_alive() for process in ranks.processes):
                sys.exit(f"the run did not resume: {ranks.outcomes()}")
            time.sleep(0.001)

    def saving() -> bool:
        return any(run.folder.glob("checkpoints/.*.partial"))

    before = run.steps()[-1:]
    with Ranks(job.ranks, train, job.config, job.data, run.folder, None) as ranks:
        wait_for(lambda: run.steps()[-1:] > before and not saving())
        began = time.monotonic()
        wait_for(saving)
        cycle = time.monotonic() - began
        time.sleep(random.uniform(0, 0.005 if aim_at_save else 2 * cycle))
        during_save = saving()
        for process in random.sample(ranks.processes, random.randint(1, job.ranks)):
            process.kill()
        ranks.outcomes()  # the others end by themselves
    return during_save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--config", default="hybrid")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    job = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        broken, whole = Path(scratch, "broken"), Path(scratch, "whole")
        in_saves = sum(kill_once(job, Run(broken), i % 2 == 0) for i in range(job.kills))
        steps = Run(broken).steps()[-1] + 3
        for run in (broken, whole):
            on_ranks(job.ranks, train, job.config, job.data, run, steps)
        gap = difference(broken, whole)
    print(
        f"{job.kills} kills, {in_saves} during a save; after {steps} steps weights differ by {gap}"
    )
    sys.exit(gap != 0)


if __name__ == "__main__":
    main()
