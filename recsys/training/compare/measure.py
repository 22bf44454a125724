"""All that a comparison wants to know of one finished run."""

import json
from typing import Any, Literal

import numpy as np

from recsys.data.dataset import Dataset
from recsys.errors import UserError
from recsys.evaluation import diagnostics
from recsys.evaluation.bootstrap import Bootstrap
from recsys.training import world
from recsys.training.compare import probes
from recsys.training.engine import Engine
from recsys.training.run import Run
from recsys.training.tasks import task_for


def measure(run: Run, dataset: Dataset, split: Literal["valid", "test"]) -> dict[str, Any]:
    """Metrics come from every row of the split, and all else from small fixed samples."""
    config, positions = run.config(), dataset.rows(split)
    if run.facts()["fingerprint"] != dataset.fingerprint:
        raise UserError(f"{dataset.path} changed during the comparison: choose another --out")
    engine = Engine(config, dataset, world.join())
    run.best().restore(engine)
    measured = task_for(engine, dataset.rows("train")).measure(positions)

    bootstrap, calibration = Bootstrap(dataset.users_of(measured.positions)), None
    if measured.places is None:
        labels = measured.columns[engine.model.inputs.labels[0]]
        resampled = bootstrap.clicks(labels, measured.columns["score"])
        calibration = diagnostics.calibration(labels, measured.columns["score"])
    else:
        resampled = bootstrap.next_items(measured.places)

    trained = json.loads((run.folder / "metrics.json").read_bytes())
    speed = trained["train"]["samples_per_s"]
    milliseconds, diversity = probes.requests(engine, positions)
    return {
        "seed": config.train.seed,
        "users": bootstrap.users,
        "metrics": measured.metrics,
        "resampled": {
            name: [None if np.isnan(value) else value for value in values.tolist()]
            for name, values in resampled.items()
        },
        "cost": {
            "train_seconds": trained["train"]["samples"] / speed,
            "samples_per_s": speed,
            "request_ms": milliseconds,
        },
        "curve": trained["curve"],
        "calibration": calibration,
        "diversity": diversity,
        "attention": probes.attention(engine, positions),
        "search": probes.searches(engine, positions),
    }
