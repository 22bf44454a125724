"""Check that no preset finds a signal where there is none. One that does has seen the answer.

Click presets get a generated log whose labels are coin flips, and must score AUC 0.5. Its play
times give each row's label away, as in a real log. Next-item presets get the same users and times
with uniformly random items, and must hit as often as chance. It exits with 1 if one does not.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import recsys
from recsys import config

ITEMS = 200
LIMIT = 3.5  # standard errors: by chance, one of 25 presets passes it about once in 85 checks
TRAINING = {
    "train.batch_size": 256,
    "train.epochs": 1,
    "train.validations_per_epoch": 1,
    "train.validation_rows": 256,
}


def datasets(folder: Path, users: int, events: int) -> dict[str, Path]:
    """By the kind of head that each is for."""
    log = recsys.generate(folder / "log", users=users, events=events, items=ITEMS)
    rows, items = (pl.read_parquet(log / f"{name}.parquet") for name in ("events", "items"))
    rng = np.random.default_rng(0)
    flips = pl.Series(rng.integers(2, size=len(rows)))
    drawn = items["item_id"].gather(rng.integers(ITEMS, size=len(rows)))
    logs = {
        "click": rows.with_columns(label=flips, play_time=flips * pl.col("duration")),
        "next-item": rows.select("user_id", "timestamp", item_id=drawn),
    }
    valid_from, test_from = (int(t) for t in np.quantile(rows["timestamp"], [0.7, 0.72]))
    for kind, frame in logs.items():
        recsys.prepare(
            frame, folder / kind, items=items, valid_from=valid_from, test_from=test_from
        )
    return {kind: folder / kind for kind in logs}


def judged(metrics: dict) -> tuple[str, float, float]:
    """The metric's name, its value by chance, and its standard error then."""
    rows = metrics["rows"]
    if "auc" in metrics:
        rate = metrics["positive_rate"]
        return "auc", 0.5, (12 * rows * rate * (1 - rate)) ** -0.5
    chance = 10 / ITEMS
    return "hr@10", chance, (chance * (1 - chance) / rows) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("presets", nargs="*", default=sorted(config.presets()))
    parser.add_argument("--users", type=int, default=150)
    parser.add_argument("--events", type=int, default=120, help="the mean for a user")
    args = parser.parse_args()

    suspects = []
    with tempfile.TemporaryDirectory() as scratch:
        data = datasets(Path(scratch), args.users, args.events)
        for number, preset in enumerate(args.presets):
            settings, run = config.load(preset, TRAINING), Path(scratch, f"run-{number}")
            recsys.train(settings, data[settings.model.head.type], run)
            metrics = recsys.evaluate(run)
            name, chance, error = judged(metrics)
            off = (metrics[name] - chance) / error
            print(
                f"{preset:12} {name:5} {metrics[name]:.4f}  chance {chance:.4f} ± {error:.4f} "
                f"on {metrics['rows']:,} rows  {off:+.1f} standard errors",
                flush=True,
            )
            suspects += [preset] * (abs(off) > LIMIT)
    if suspects:
        sys.exit(f"beyond chance: {', '.join(suspects)}")


if __name__ == "__main__":
    main()
