"""`recsys export`: a run's best checkpoint, from any number of ranks, as a bundle."""

from pathlib import Path
from typing import Any

import numpy as np

from recsys.data.dataset import Dataset
from recsys.data.inputs import Feature
from recsys.data.layout import chunks, staged
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.model.ranker import Ranker
from recsys.serving import bundle
from recsys.serving.tensors import TensorFile
from recsys.training.checkpoint import Checkpoint
from recsys.training.run import Run


def export(
    run: str | Path,
    out: str | Path,
    int8: bool = False,
    *,
    data: str | Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the bundle `out`, whole or not at all."""
    out, opened = Path(out).resolve(), Run.open(run)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        if not (out / bundle.MANIFEST).is_file():
            raise UserError(f"{out} exists and is not a bundle: choose another folder")
        if not overwrite:
            raise UserError(f"{out} exists: choose another folder, or pass --overwrite")
    config, dataset, checkpoint = opened.config(), opened.dataset(data), opened.best()
    model = Ranker(config, dataset.schema).eval()
    model.load_state_dict(checkpoint.weights())
    with staged(out) as draft:
        (draft / "tables").mkdir()
        for features in model.inputs.tables.values():
            for feature in features:
                _copy_table(checkpoint, feature, bundle.table_file(draft, feature.key))
        bundle.save_parts(draft, model, checkpoint.learned(), _item_context(dataset))
        dataset.snapshot(draft / "data")
        manifest = bundle.Manifest(
            step=checkpoint.progress["step"], int8=int8, config=config.model_dump(mode="json")
        )
        manifest.seal(draft)
    return {"bundle": str(out), "version": manifest.version}


def _copy_table(checkpoint: Checkpoint, feature: Feature, path: Path) -> None:
    file = TensorFile(path, {"weight": ("F32", (feature.size, feature.width))})
    for block in checkpoint.blocks(feature.key):
        file.write("weight", block.weight.numpy(), block.rows, block.columns)


def _item_context(dataset: Dataset) -> dict[str, Array]:
    """Each item's duration as it was last logged, for requests that leave it out."""
    histories, found = dataset.histories, {}
    for name in dataset.schema.context:
        codes = np.zeros(dataset.schema.items, histories.codes[name].dtype)
        newest = np.full(dataset.schema.items, np.iinfo(np.int64).min)
        for part in chunks(len(histories.item)):
            given = part.start + np.flatnonzero(histories.codes[name][part])
            item, time = histories.item[given], histories.time[given]
            np.maximum.at(newest, item, time)
            last = time == newest[item]
            codes[item[last]] = histories.codes[name][given[last]]
        found[name] = codes
    return found
