"""How long training takes to finish its first step on a prepared dataset, and in how much memory.

    python benchmarks/first_step.py DATASET [PRESET]

Memory is the process's own (RssAnon, so Linux only): the dataset's mapped pages belong to the
page cache, which the kernel takes back at need.
"""

import re
import sys
import time
from pathlib import Path

STEPS = 30


def own_gb() -> float:
    return (
        int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    )


def main(data: str, preset: str = "hybrid") -> None:
    began = time.perf_counter()  # before the imports, which a user also waits for
    from recsys import config
    from recsys.data.dataset import Dataset
    from recsys.training import world
    from recsys.training.engine import Engine
    from recsys.training.tasks import task_for

    dataset = Dataset.open(data)
    engine = Engine(config.load(preset), dataset, world.join())
    task, most = task_for(engine, dataset.rows("train")), 0.0
    engine.refresh()
    for step in range(STEPS):
        engine.step(step, *engine.share(task.rows(step)))
        if step == 0:
            first = time.perf_counter() - began
        most = max(most, own_gb())
    tables = sum(shard.weight.nbytes + shard.moment.nbytes for shard in engine.tables.shards())
    print(
        f"{preset}, {len(dataset.histories.item):,} events: first step after {first:.1f} s; "
        f"at most {most:.2f} GB in {STEPS} steps, of which tables {tables / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
