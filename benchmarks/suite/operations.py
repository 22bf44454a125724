"""Each of the library's functions, timed and with its work counted.

`seconds` is of the whole call, after the imports; in `train` it is of one row, and in `ask` of one
request. `flops`, `bytes` and `written` are the work done in that time.
"""

import io
import json
import time
from contextlib import redirect_stderr
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import polars as pl

import recsys
from benchmarks.suite.asking import Requests, latencies
from benchmarks.suite.work import counted
from recsys.training.engine import Engine
from recsys.training.run import Run
from recsys.training.trainer import Trainer

Figures = dict[str, Any]

# What would be imported on first use is loaded now, in the process that jobs are forked from.
import_module("torchmetrics")
for _name in ("prepare", "evaluate", "cluster", "export", "score"):
    getattr(recsys, _name)


def _timed(function: Any, *arguments: object, **named: object) -> tuple[Any, float]:
    began = time.perf_counter()
    with redirect_stderr(io.StringIO()):  # its progress
        return function(*arguments, **named), time.perf_counter() - began


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def prepare(events: Path, options: dict[str, Any], out: Path) -> Figures:
    dataset, seconds = _timed(recsys.prepare, events, out, **options)
    decoded = sum(part.estimated_size() for part in pl.scan_parquet(events).collect_batches())
    return {
        "seconds": seconds,
        "events": len(dataset.histories.item),
        "longest": int((dataset.histories.offsets[1:] - dataset.histories.offsets[:-1]).max()),
        "bytes": decoded + _size(out),
        "written": _size(out),
    }


def train(preset: str, overrides: list[str], data: Path, out: Path, seconds: float) -> Figures:
    """The trainer itself, ended after `seconds` of steps that follow a warm-up."""
    marks: list[tuple[float, int, float, float]] = []  # after each step: time, rows, FLOPs, bytes
    fit, step, trainers = Trainer.fit, Engine.step, []

    def warm() -> int:
        """The first step loads the kernels, and the next ones fault their memory in."""
        return max(i for i, mark in enumerate(marks) if mark[0] <= marks[0][0] + seconds / 6)

    def fitting(trainer: Trainer) -> object:
        trainers.append(trainer)
        return fit(trainer)

    def stepping(engine: Engine, number: int, batch: Any, *more: Any, **named: Any) -> object:
        losses = step(engine, number, batch, *more, **named)
        rows = len(batch) + (marks[-1][1] if marks else 0)
        marks.append((time.perf_counter(), rows, work.flops, work.bytes))
        if marks[-1][0] - marks[warm()][0] >= seconds:
            trainers[0].last_step, engine.leaving = number + 1, True
        return losses

    unbroken = ["train.epochs=1e4", "train.validations_per_epoch=1e-4"]
    unbroken += ["train.checkpoint_every=1000000"]
    with (
        counted() as work,
        mock.patch.object(Trainer, "fit", fitting),
        mock.patch.object(Engine, "step", stepping),
    ):
        began = time.perf_counter()
        _timed(recsys.train, preset, data, out, [*overrides, *unbroken])
    spent, rows, flops, moved = (b - a for a, b in zip(marks[warm()], marks[-1], strict=True))
    return {
        "seconds": spent / rows,
        "flops": flops / rows,
        "bytes": moved / rows,
        "first_step_s": marks[0][0] - began,
        "steps": len(marks),
    }


def learn(preset: str, overrides: list[str], data: Path, out: Path) -> Figures:
    """Train to the end, and measure the test rows."""
    trained, seconds = _timed(recsys.train, preset, data, out, overrides)
    tested, steps = recsys.evaluate(out), trained["train"]
    figures = {"seconds": seconds, "seen": steps["samples"], "rate": steps["samples_per_s"]}
    return figures | {"auc": tested["auc"], "rows": tested["rows"]}


def evaluate(run: Path) -> Figures:
    with counted() as work:
        metrics, seconds = _timed(recsys.evaluate, run)
    work.rank_catalogue(metrics["rows"])
    return {"seconds": seconds, "rows": metrics["rows"], **work.figures()}


def cluster(run: Path) -> Figures:
    """Its work is only that each clustered event's vector is read."""
    reports, seconds = _timed(recsys.cluster, run)
    events = sum(report["clustered_events"] for report in reports.values())
    widths = Run.open(run).config().model.widths
    width = widths.item + widths.author + widths.category
    return {"seconds": seconds, "events": events, "bytes": 4 * width * events}


def export(run: Path, out: Path) -> Figures:
    report, seconds = _timed(recsys.export, run, out)
    return {"seconds": seconds, "bytes": 2 * report["bytes"], "written": report["bytes"]}


def score_table(bundle: Path, rows: Path) -> Figures:
    with counted() as work:
        scores, seconds = _timed(recsys.score, bundle, rows)
    return {"seconds": seconds, "rows": len(scores), **work.figures()}


def ask(bundle: Path, folder: Path, route: str, candidates: int, seconds: float) -> Figures:
    scorer, requests = recsys.Scorer(bundle), Requests(folder, candidates)
    scorer.warm_up()
    routes = {"score": scorer.score, "recommend": scorer.recommend, "events": scorer.post}
    figures = latencies(lambda route, request: routes[route](request), requests, route, seconds)
    with counted() as work:
        routes[route](json.dumps(requests(route, requests.users[1])))
    if route == "recommend":
        work.rank_catalogue(1)
    return figures | work.figures()
