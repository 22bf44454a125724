"""`recsys evaluate`: a run's best checkpoint on every row of a split."""

from pathlib import Path
from typing import Any, Literal

import polars as pl

from recsys.data.dataset import Dataset
from recsys.errors import UserError
from recsys.training import world
from recsys.training.engine import Engine
from recsys.training.run import Run
from recsys.training.tasks import Measured, task_for

_MAX_NEGATIVES = 10_000


def evaluate(
    run: str | Path,
    split: Literal["valid", "test"] = "test",
    predictions: str | Path | None = None,
    *,
    negatives: int | None = None,
    data: str | Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """The split's metrics. `predictions` is a Parquet file to write; `data`, a moved dataset.

    With `negatives`, a next item is ranked among that many sampled items, not among all.
    """
    if negatives is not None and not 1 <= negatives <= _MAX_NEGATIVES:
        raise UserError(f"--negatives is from 1 to {_MAX_NEGATIVES:,}, not {negatives:,}")
    if split not in ("valid", "test"):
        raise UserError(f"the split is valid or test, not '{split}'")
    if predictions and Path(predictions).exists() and not overwrite:
        raise UserError(f"{predictions} exists: choose another file, or pass --overwrite")
    opened = Run.open(run)
    opened.check_held_out()
    dataset, best = opened.dataset(data), opened.best()
    positions = dataset.rows(split)
    if not len(positions):
        raise UserError(f"{dataset.path} has no {split} rows")
    engine = Engine(opened.config(), dataset, world.join())
    best.restore(engine)
    task = task_for(engine, dataset.rows("train"))
    measured = task.measure(positions, negatives=negatives, predict=bool(predictions))
    if predictions and engine.world.leads:
        Path(predictions).parent.mkdir(parents=True, exist_ok=True)
        _frame(dataset, measured).write_parquet(predictions)
    protocol = "leave-one-out" if dataset.leave_one_out else "time split"
    return {"split": split, "protocol": protocol} | measured.metrics


def _frame(dataset: Dataset, measured: Measured) -> pl.DataFrame:
    rows = dataset.describe(measured.positions)
    if measured.items is not None:
        rows = rows.with_columns(item_id=dataset.codec.items.column(measured.items))
    columns = pl.DataFrame(measured.columns, nan_to_null=True)
    labels = {"label", *dataset.schema.labels} & measured.columns.keys()
    return rows.hstack(columns.cast(dict.fromkeys(labels, pl.Int8)))
