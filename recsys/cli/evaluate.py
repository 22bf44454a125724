import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import recsys
from recsys.folders import require_run


def evaluate(
    run: Annotated[Path, Argument(help="A run's folder.")],
    split: Literal["valid", "test"] = "test",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    predictions: Annotated[Path | None, Option(help="A Parquet file for each row's score.")] = None,
    negatives: Annotated[
        int | None, Option(help="Rank a next item among so many sampled items (papers: 100).")
    ] = None,
    data: Annotated[Path | None, Option(help="The run's dataset, if it has moved.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the predictions.")] = False,
) -> None:
    """Measure a run's best checkpoint, overall and by history length."""
    require_run(run, data)
    metrics = recsys.evaluate(
        run, split, predictions, negatives=negatives, data=data, overwrite=overwrite
    )
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(metrics))
        return
    _show(f"{split} ({metrics['protocol']})", metrics)
    for name, task in metrics.get("tasks", {}).items():
        _show(name, task)


def _show(title: str, metrics: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"

    names = [key for key, value in metrics.items() if isinstance(value, float | None)]
    table = Table("history", title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True)
    for name in ("rows", *names):
        table.add_column(name, justify="right", min_width=len(name))
    bands = {
        f"{band['from']:,}-{band['from'] * 10 - 1:,}" if band["from"] else "0": band
        for band in metrics.get("by_history_length", ())
    }
    for label, row in ({"all": metrics} | bands).items():
        table.add_row(label, *(cell(row.get(name)) for name in ("rows", *names)))
    Console(width=100).print(table)
    if left_out := metrics.get("gauc_users_left_out"):
        print(f"GAUC leaves out {left_out:,} users whose labels are all alike.")
    if negatives := metrics.get("negatives"):
        others = "all items" if negatives == "all" else f"{negatives:,} sampled items"
        seen = ", leaving out those its user has seen" if metrics.get("seen_left_out") else ""
        print(f"Each row is measured against {others}{seen}.")
