"""`recsys accept`: does this machine train one model on all its devices, as one process would?"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import torch
import torch.distributed as dist
from torch import Tensor

from recsys.data.generate import generate
from recsys.data.ingest import prepare
from recsys.errors import UserError
from recsys.model.ranker import Ranker
from recsys.serving.offline import score
from recsys.training import world
from recsys.training.evaluate import evaluate
from recsys.training.export import export
from recsys.training.local import on_ranks
from recsys.training.run import Run
from recsys.training.trainer import train

_SMALL = (
    "train.max_steps=5",
    "train.batch_size=64",
    "train.rows_per_history=4",
    "train.validation_rows=32",
    "train.precision=float32",
)
_MAX_RANKS = 64
_WEIGHTS, _SCORES = 2e-4, 1e-5  # one step moves a weight by about its learning rate, 2e-3 or more


def accept(ranks: int | None = None) -> dict[str, Any]:
    """Train `hybrid` on a small generated log. By default on every GPU, or on two CPU ranks.

    It starts processes, so a script that calls it needs `if __name__ == "__main__":`.
    """
    gpus = torch.cuda.device_count()
    ranks, most = (gpus or 2) if ranks is None else ranks, gpus or _MAX_RANKS
    if not 1 <= ranks <= most:
        raise UserError(f"--ranks is from 1 to {most} on this machine, not {ranks}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        generate(folder / "log", users=40, events=60, items=300, seed=0)
        prepare(folder / "log", out=folder / "data")
        on_ranks(1, _train_alone, folder)
        setups = on_ranks(ranks, _train_together, folder)
        checks = [
            {"check": name, "difference": found, "limit": limit, "passed": found <= limit}
            for name, found, limit in _compare(folder)
        ]
    passed = all(check["passed"] for check in checks)
    return {"ranks": setups, "checks": checks, "passed": passed}


def weights_of(run: Path) -> dict[str, Tensor]:
    """The dense weights and the tables, made whole, of a small run's last checkpoint."""
    opened = Run.open(run)
    checkpoint, inputs = opened.latest(), Ranker(opened.config(), opened.dataset().schema).inputs
    weights = checkpoint.weights()
    for feature in (feature for group in inputs.tables.values() for feature in group):
        whole = weights[feature.key] = torch.full((feature.size, feature.width), torch.nan)
        for block in checkpoint.blocks(feature.key):
            rows, columns = (slice(r.start, r.stop, r.step) for r in (block.rows, block.columns))
            whole[rows, columns] = block.weight
    return weights


def difference(first: Path, second: Path) -> float:
    """Between two runs' weights: the mean, in the tensor where that is largest.

    Not the largest of any one weight, since Adam magnifies the rounding of a gradient near zero.
    """
    a, b = weights_of(first), weights_of(second)
    return float(torch.stack([(a[name] - b[name]).abs().float().mean() for name in a | b]).max())


def _train(folder: Path, name: str, split: str, *overrides: str) -> None:
    settings = *_SMALL, f"sharding.default={split}", *overrides
    train("hybrid", folder / "data", folder / name, settings, resume=True)


def _train_alone(folder: Path) -> None:
    _train(folder, "alone", "table")
    _train(folder, "alone-columns", "columns")  # each slice has its own Adagrad sum
    _train(folder, "resumed", "table", "train.max_steps=2")


def _train_together(folder: Path) -> dict[str, str]:
    for split in ("table", "columns", "rows"):
        _train(folder, split, split)
    _train(folder, "resumed", "rows")
    _train(folder, "bfloat16", "auto", "train.precision=bfloat16")
    for name in ("rows", "bfloat16"):
        evaluate(folder / name, predictions=folder / f"{name}.parquet")
    return {"device": str(world.join().device), "backend": dist.get_backend()}


def _compare(folder: Path) -> Iterator[tuple[str, float, float]]:
    for run, reference, name in (
        ("table", "alone", "whole tables give one process's weights"),
        ("columns", "alone-columns", "tables split by columns give them"),
        ("rows", "alone", "tables split by rows give them"),
        ("resumed", "alone", "a run that resumes on more ranks gives them"),
    ):
        yield name, difference(folder / run, folder / reference), _WEIGHTS
    exact, halved = (pl.read_parquet(folder / f"{name}.parquet") for name in ("rows", "bfloat16"))
    drift = (exact["score"] - halved["score"]).abs().to_numpy().mean()
    yield "training in bfloat16 gives nearly the same scores", float(drift), 0.02

    export(folder / "rows", folder / "bundle")
    log = pl.read_parquet(folder / "log" / "events.parquet")
    rows = log.join(exact, ["user_id", "item_id", "timestamp"])
    served = score(folder / "bundle", rows.select(log.columns))
    drift = (served["score"] - rows["score"]).abs().to_numpy().max()
    yield "the bundle scores as the trainer did", float(drift), _SCORES
