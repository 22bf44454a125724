"""Time `recsys prepare` on generated Parquet logs with text ids, and an append of 1% more.

    python benchmarks/prepare.py FOLDER --events 10000000 100000000

A log has a user for every 100 events and an item for every 10. Logs are generated once and kept in
FOLDER, beside their datasets.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path


def run(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak resident gigabytes of a command, in a process of its own."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "recsys", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def generated(folder: Path, events: int, items: int, seed: int) -> Path:
    log = folder / f"log-{events}-{items}-{seed}"
    if not log.exists():
        sizes = ["--users", events // 100, "--events", 100, "--items", items]
        seconds, memory = run("generate", log, *sizes, "--seed", seed)
        print(f"generate {events:>13,} events {seconds:7.1f} s {memory:5.2f} GB", flush=True)
    return log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--events", type=int, nargs="+", default=[10**7, 10**8])
    parser.add_argument("--generate-only", action="store_true")
    options = parser.parse_args()
    for events in options.events:
        log = generated(options.folder, events, events // 10, seed=0)
        more = generated(options.folder, events // 100, events // 10, seed=1) / "events.parquet"
        if options.generate_only:
            continue
        dataset = options.folder / f"dataset-{events}"
        shutil.rmtree(dataset, ignore_errors=True)
        steps = [("prepare", events, [log]), ("append", events // 100, [more, "--append"])]
        for name, count, arguments in steps:
            seconds, memory = run("prepare", *arguments, "--out", dataset)
            print(f"{name:<8} {count:>13,} events {seconds:7.1f} s {memory:5.2f} GB", flush=True)


if __name__ == "__main__":
    main()
