"""Small runs, and what their checkpoints hold."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import recsys
from recsys.model.ranker import Ranker
from recsys.training.accept import weights_of
from recsys.training.run import Run

SMALL = {
    "train.max_steps": 5,
    "train.batch_size": 64,
    "train.rows_per_history": 4,
    "train.validation_rows": 32,
    "train.precision": "float32",
}
# Clusters are in play even in short histories.
CLUSTERED = {"model.towers.long.block": 16, "model.towers.long.newest": 4}


def fit(preset, data, out, settings=None, **options):
    """A plain name among the settings is one of `train`'s."""
    named = {key if "." in key else f"train.{key}": v for key, v in (settings or {}).items()}
    return recsys.train(preset, data, out, SMALL | named, **options)


def state_of(run):
    """The last checkpoint's weights and both optimizers, whatever ranks and plan wrote them."""
    opened = Run.open(run)
    checkpoint = opened.latest()
    state = load_file(checkpoint.folder / "dense.safetensors") | weights_of(Path(run))
    for features in Ranker(opened.config(), opened.dataset().schema).inputs.tables.values():
        for feature in features:
            moment = state[f"moment/{feature.key}"] = torch.zeros(feature.size)
            for block in checkpoint.blocks(feature.key):
                moment[list(block.rows)] += block.moment * len(block.columns) / feature.width
    return state


def assert_alike(first, second, tolerance=0.0):
    torch.testing.assert_close(state_of(first), state_of(second), atol=tolerance, rtol=0)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
