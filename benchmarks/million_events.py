"""Train, score and cluster with twin-v2 on users of 10^6 events each, and print peak memory.

    python benchmarks/million_events.py

The log is generated. Its last few thousand events are the validation and test rows.
"""

import argparse
import tempfile
from pathlib import Path

import polars as pl
from train import RECSYS, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, data, out = (Path(folder) / name for name in ("log", "data", "run"))
        sizes = ("--users", arguments.users, "--events", 10**6, "--items", 10**6)
        run(*RECSYS, "generate", log, *sizes, "--equal-lengths")
        last = pl.scan_parquet(log / "events.parquet").select(pl.col("timestamp").top_k(4096))
        times = last.collect().to_series().sort()
        run(
            *RECSYS,
            "prepare",
            log,
            "--out",
            data,
            "--valid-from",
            times[0],
            "--test-from",
            times[2048],
        )
        steps = f"train.max_steps={arguments.steps}"
        for command in (
            ("train", "twin-v2", "--data", data, "--out", out, steps),
            ("evaluate", out),
            ("cluster", out),
        ):
            output, peak = run(*RECSYS, *command)
            print(f"{output}{command[0]}: peak {peak:.2f} GB\n", flush=True)


if __name__ == "__main__":
    main()
