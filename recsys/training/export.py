"""`recsys export`: a run's best checkpoint, from any number of ranks, as a bundle."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from recsys.config import Config
from recsys.data.batch import Batcher
from recsys.data.dataset import Dataset
from recsys.data.layout import chunks, staged, sync
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.model.ranker import Ranker
from recsys.serving import bundle
from recsys.serving.tensors import TensorFile
from recsys.training.checkpoint import Checkpoint
from recsys.training.quantise import quantise_tables
from recsys.training.run import Run


def export(
    run: str | Path,
    out: str | Path,
    int8: bool = False,
    *,
    newest: bool = False,
    data: str | Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the bundle `out`, whole or not at all, and describe it.

    With `newest` it holds the dataset's newest version instead of the one that the run trained on.
    """
    opened = Run.open(run)
    with _replacing(Path(out).expanduser().resolve(), overwrite) as draft:
        config, trained_on, checkpoint = opened.config(), opened.dataset(data), opened.best()
        dataset = Dataset.open(trained_on.path) if newest else trained_on
        model = _model(config, checkpoint, trained_on, dataset)
        _copy_tables(checkpoint, model, draft)
        batcher = Batcher(model.inputs, dataset.histories, dataset.catalog)
        if dataset.version == trained_on.version:
            batcher.adopt(checkpoint.learned())
        else:
            look_up = bundle.load_tables(draft, model).look_up
            batcher.adopt(batcher.learn(lambda ids: look_up(batcher.item_bags(ids)).numpy()))
        report = {"int8": quantise_tables(draft, config, dataset, model, batcher)} if int8 else {}
        bundle.save_parts(draft, model, batcher.learned, _item_context(dataset))
        dataset.snapshot(draft / "data")
        step, settings = checkpoint.progress["step"], config.model_dump(mode="json")
        manifest = bundle.Manifest(step=step, int8=int8, config=settings)
        manifest.seal(draft)
        size = sum((draft / name).stat().st_size for name in manifest.files)
    return {"bundle": str(out), "version": manifest.version, "step": step, "bytes": size} | report


@contextmanager
def _replacing(out: Path, overwrite: bool) -> Iterator[Path]:
    """A folder that becomes `out`. The old bundle stands until the new one is on disk."""
    new, old, lock = (out.with_name(f".{out.name}.{end}") for end in ("new", "old", "lock"))
    try:
        held = FileLock(lock, blocking=False).acquire()
    except Timeout:
        raise UserError(f"another export is writing {out}") from None
    with held:
        try:
            if old.exists() and not out.exists():  # an export was killed between the two renames
                old.rename(out)
            if out.exists() and (not out.is_dir() or any(out.iterdir())):
                if not (out / bundle.MANIFEST).is_file():
                    raise UserError(f"{out} exists and is not a bundle: choose another folder")
                if not overwrite:
                    raise UserError(f"{out} exists: choose another folder, or pass --overwrite")
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            with staged(new) as draft:
                yield draft
            if out.exists():
                out.rename(old)
            new.rename(out)
            sync(out.parent)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            lock.unlink(missing_ok=True)


def _model(config: Config, checkpoint: Checkpoint, trained_on: Dataset, dataset: Dataset) -> Ranker:
    """Codes that are newer than the run get zeros, as those that it never trained did."""
    before, now = trained_on.schema, dataset.schema
    if changed := (before.item_features.keys() ^ now.item_features.keys()) or (
        before.user_features.keys() ^ now.user_features.keys()
    ):
        raise UserError(f"--newest: the run was not trained with the column {min(changed)!r}")
    model, weights = Ranker(config, now).eval().requires_grad_(False), checkpoint.weights()
    for name, tensor in model.state_dict().items():
        tensor.zero_()[tuple(map(slice, weights[name].shape))] = weights[name]
    return model


def _copy_tables(checkpoint: Checkpoint, model: Ranker, folder: Path) -> None:
    (folder / "tables").mkdir()
    for feature in (feature for group in model.inputs.tables.values() for feature in group):
        shape = feature.size, feature.width
        file = TensorFile(bundle.table_file(folder, feature.key), {"weight": ("F32", shape)})
        for block in checkpoint.blocks(feature.key):
            file.write("weight", block.weight.numpy(), block.rows, block.columns)


def _item_context(dataset: Dataset) -> dict[str, Array]:
    """For requests that give none: each item's first logged duration. No later event moves it."""
    histories, found = dataset.histories, {}
    for name in dataset.schema.context:
        codes = np.zeros(dataset.schema.items, histories.codes[name].dtype)
        oldest = np.full(dataset.schema.items, np.iinfo(np.int64).max)
        for part in chunks(len(histories.item)):
            given = part.start + np.flatnonzero(histories.codes[name][part])
            item, time = histories.item[given], histories.time[given]
            np.minimum.at(oldest, item, time)
            first = time == oldest[item]
            codes[item[first]] = histories.codes[name][given[first]]
        found[name] = codes
    return found
