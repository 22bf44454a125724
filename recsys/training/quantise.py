"""`export --int8`: a bundle's tables as a byte a number, and what that costs on validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.batch import Batch, Batcher
from recsys.data.dataset import Dataset
from recsys.data.rows import Rows
from recsys.data.sampler import fixed_sample
from recsys.data.store import Array
from recsys.model.ranker import Output, Ranker
from recsys.model.tables import PlainTables, quantise
from recsys.serving import bundle
from recsys.serving.tensors import TensorFile
from recsys.training.engine import Engine
from recsys.training.tasks import task_for

_BLOCK = 1 << 18  # rows at a time


@dataclass
class _Mapped:
    """As much of an `Engine` as measuring needs, over mapped tables in this process alone."""

    config: Config
    dataset: Dataset
    model: Ranker
    batcher: Batcher
    tables: PlainTables
    world = SimpleNamespace(rank=0, size=1, device=torch.device("cpu"), gather=lambda one: [one])

    def score(
        self,
        jobs: Sequence[Any],
        rows_of: Callable[[Any], Rows],
        summarise: Callable[[Batch, Output], Any],
    ) -> list[Any]:
        batches = (self.batcher(rows_of(job)) for job in jobs)
        return [summarise(b, self.model(b, self.tables.embed(b))) for b in batches]

    def item_vectors(self, item_ids: Array) -> Tensor:
        return self.tables.look_up(self.batcher.item_bags(item_ids))


def quantise_tables(
    folder: Path, config: Config, dataset: Dataset, model: Ranker, batcher: Batcher
) -> dict[str, Any]:
    """Rewrite the tables of an unsealed bundle, and report their size and quality either way."""
    engine = _Mapped(config, dataset, model, batcher, bundle.load_tables(folder, model))
    task = task_for(cast(Engine, engine), dataset.rows("train"))
    rows = fixed_sample(dataset, dataset.rows("valid"), config.train.validation_rows)
    files = [bundle.table_file(folder, key) for key in engine.tables.weights]
    sizes, before = [sum(file.stat().st_size for file in files)], task.measure(rows)
    for key, weight in engine.tables.weights.items():
        if key != model.inputs.age.key:  # tiny, and read whole by every request
            _rewrite(bundle.table_file(folder, key), *weight.shape)
    engine.tables = bundle.load_tables(folder, model)
    sizes.append(sum(file.stat().st_size for file in files))
    after, name = task.measure(rows), task.monitor
    exact, rounded = before.metrics[name], after.metrics[name]
    moved = np.abs(before.columns["score"] - after.columns["score"])
    return {
        "table_bytes": {"float32": sizes[0], "int8": sizes[1]},
        "valid_rows": before.metrics["rows"],
        name: {"float32": exact, "int8": rounded, "cost": exact and exact - rounded},
        "largest_score_change": float(moved.max(initial=0)),
    }


def _rewrite(path: Path, size: int, width: int) -> None:
    new = path.with_suffix(".int8")
    file = TensorFile(new, {"scale": ("F32", (size,)), "weight": ("I8", (size, width))})
    for first in range(0, size, _BLOCK):
        rows = range(first, min(first + _BLOCK, size))
        # Mapped anew for each block, so that what was read does not stay in memory.
        weight, scale = quantise(bundle.load(path)["weight"][first : rows.stop])
        file.write("weight", weight.numpy(), rows)
        file.write("scale", scale.numpy(), rows)
    new.replace(path)
