"""`recsys evaluate`: a run's best checkpoint on every row of a split."""

from pathlib import Path
from typing import Any, Literal

import polars as pl

from recsys.errors import UserError
from recsys.training import world
from recsys.training.engine import Engine
from recsys.training.run import Run
from recsys.training.tasks import task_for


def evaluate(
    run: str | Path,
    split: Literal["valid", "test"] = "test",
    predictions: str | Path | None = None,
    *,
    data: str | Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """The split's metrics. `predictions` is a Parquet file to write; `data`, a moved dataset."""
    if split not in ("valid", "test"):
        raise UserError(f"the split is valid or test, not '{split}'")
    if predictions and Path(predictions).exists() and not overwrite:
        raise UserError(f"{predictions} exists: choose another file, or pass --overwrite")
    opened = Run.open(run)
    dataset, best = opened.dataset(data), opened.best()
    positions = dataset.rows(split)
    if not len(positions):
        raise UserError(f"{dataset.path} has no {split} rows")
    engine = Engine(opened.config(), dataset, world.join())
    best.restore(engine)
    measured = task_for(engine, dataset.rows("train")).measure(positions)
    if predictions and engine.world.leads:
        columns = pl.DataFrame(measured.columns, nan_to_null=True)
        labels = [name for name in dataset.schema.labels if name in measured.columns]
        frame = dataset.describe(positions).hstack(columns.cast(dict.fromkeys(labels, pl.Int8)))
        Path(predictions).parent.mkdir(parents=True, exist_ok=True)
        frame.write_parquet(predictions)
    protocol = "leave-one-out" if dataset.leave_one_out else "time split"
    return {"split": split, "protocol": protocol} | measured.metrics
