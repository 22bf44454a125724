"""Compare a run that is continued on appended events with one trained on everything.

    python benchmarks/new_day.py LOG --valid-from TIME --test-from TIME [KEY=VALUE]...

LOG is a folder with events.parquet and items.parquet. The first run has the oldest 80% of the
events, split as usual, and has never seen the ids of the rest.
"""

import argparse
import tempfile
import time
from pathlib import Path

import polars as pl

import recsys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="sim-soft")
    parser.add_argument("--valid-from")
    parser.add_argument("--test-from")
    args = parser.parse_intermixed_args()
    events, items = (pl.read_parquet(args.log / f"{name}.parquet") for name in ("events", "items"))
    old = pl.col("timestamp") < events["timestamp"].sort()[len(events) * 4 // 5]

    with tempfile.TemporaryDirectory() as scratch:
        data, cuts = (
            Path(scratch, "data"),
            {"valid_from": args.valid_from, "test_from": args.test_from},
        )

        def train(name: str, init: Path | None = None) -> Path:
            run, began = Path(scratch, name), time.process_time()
            metrics = recsys.train(args.config, data, run, args.overrides, init=init)
            seconds = time.process_time() - began
            print(f"{name}: {metrics['train']['samples']:,} rows, {seconds:.0f} CPU s", flush=True)
            return run

        known = items.join(events.filter(old), "item_id", "semi")
        recsys.prepare(events.filter(old), out=data, items=known)
        first = train("first")
        recsys.prepare(events.filter(~old), out=data, items=items, append=True, **cuts)
        for run in (train("continued", first), train("whole")):
            print(f"{run.name}: test AUC {recsys.evaluate(run)['auc']:.4f}", flush=True)


if __name__ == "__main__":
    main()
