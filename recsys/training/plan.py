"""`recsys plan`: what a cluster of GPUs would hold and send, worked out without one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from torchrec import KeyedJaggedTensor

from recsys import config as configs
from recsys.config import Config
from recsys.data.batch import Batch, Batcher
from recsys.data.dataset import Dataset
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.model.ranker import Ranker
from recsys.ops.noise import keyed, uniform
from recsys.training.engine import Engine
from recsys.training.placement import GB, Cluster, Placed, place, shortage, table_bytes
from recsys.training.tasks import task_for

_SAMPLES = 8  # batches that are counted
_MAX_RANKS, _MAX_IDS = 1024, 10**12


@dataclass(frozen=True)
class Lookup:
    """What one rank asks of one collection in a step."""

    bags: int
    ids: Mapping[str, Array]  # by table

    @classmethod
    def of(cls, bags: KeyedJaggedTensor) -> "Lookup":
        return cls(bags.stride(), {key: v.values().numpy() for key, v in bags.to_dict().items()})


def plan(
    config: str | Path | Config,
    data: str | Path,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    *,
    nodes: int = 1,
    gpus: int = 8,
    items: int | None = None,
    users: int | None = None,
) -> dict[str, Any]:
    """Each table's placement, and each rank's memory and traffic, on `nodes` of `gpus` each.

    Lookups are counted in the dataset's own batches. `items` and `users` state other table sizes.
    """
    config, dataset, ranks = configs.load(config, overrides), Dataset.open(data), nodes * gpus
    if min(nodes, gpus) < 1 or ranks > _MAX_RANKS:
        raise UserError(f"--nodes times --gpus is from 1 to {_MAX_RANKS:,}, not {nodes} x {gpus}")
    for option, count in (("--items", items), ("--users", users)):
        if count is not None and not 1 <= count <= _MAX_IDS:
            raise UserError(f"{option} is from 1 to {_MAX_IDS:,}, not {count:,}")
    cluster = Cluster(ranks, "cuda", int((config.sharding.device_memory_gb or 80) * GB))
    model, stated = Ranker(config, dataset.schema), {"item_id": items, "user_id": users}
    collections = {
        name: [replace(feature, size=stated.get(feature.key) or feature.size) for feature in group]
        for name, group in model.inputs.tables.items()
    }
    placed = place(collections, config.sharding, cluster)

    batches = _batches(config, dataset, model, ranks)
    sent, buffers, looked_up = np.zeros(ranks), np.zeros(ranks), {}
    for name, features in collections.items():
        lookups = [_lookup(name, batch, model, items) for batch in batches]
        tables = [placed[feature.key] for feature in features]
        ids, vectors = np.mean([_exchange(tables, lookup, ranks) for lookup in lookups], 0)
        # Items are looked up again to be updated. Count all of them, though few are.
        passes = 2 if name == "item" else 1
        asking = passes * ids + vectors  # ids go to each owner, and so do gradients
        sent += asking.sum() - asking + (ranks - 1) * passes * vectors
        bags = np.mean([lookup.bags for lookup in lookups])
        buffers += ranks * vectors + 2 * 4 * bags * sum(feature.width for feature in features)
        for feature in features:
            looked_up[feature.key] = round(np.mean([len(x.ids[feature.key]) for x in lookups]))
    dense = 4 * sum(parameter.numel() for parameter in model.parameters())
    sent += 2 * dense * (ranks - 1) / ranks  # a ring all-reduce
    held = table_bytes(placed.values(), ranks)
    needed = [int(n) for n in held + buffers + 4 * dense]  # with gradients, and Adam's two moments
    return {
        "tables": [_describe(table, looked_up[key]) for key, table in placed.items()],
        "ranks": [
            {"table_bytes": tables, "memory_bytes": memory, "sent_bytes": int(traffic)}
            for tables, memory, traffic in zip(held, needed, sent, strict=True)
        ],
        "rows_per_rank": config.train.batch_size / ranks,
        "device_bytes": cluster.memory,
        "problem": shortage(needed, cluster),
    }


def _batches(config: Config, dataset: Dataset, model: Ranker, ranks: int) -> list[Batch]:
    """Of one rank's size."""
    config = configs.load(config, {"train.batch_size": -(-config.train.batch_size // ranks)})
    engine = SimpleNamespace(config=config, dataset=dataset, model=model)  # all that `rows` needs
    task = task_for(cast(Engine, engine), dataset.rows("train"))
    batcher = Batcher(model.inputs, dataset.histories, dataset.catalog)
    # How many clusters a history has depends little on the vectors, so random ones will do.
    batcher.adopt(batcher.learn(lambda ids: uniform(keyed(ids), 0, 16)))
    steps = range(min(_SAMPLES, max(task.steps_per_epoch - 1, 1)))  # an epoch's last is short
    return [batcher(task.rows(task.warmup_steps + step)) for step in steps]


def _lookup(collection: str, batch: Batch, model: Ranker, items: int | None) -> Lookup:
    if collection == "time":
        age = model.inputs.age
        return Lookup(age.size, {age.key: np.arange(age.size)})
    lookup = Lookup.of(batch.items if collection == "item" else batch.profile)
    if collection != "item" or not items or items <= model.inputs.items:
        return lookup
    # A larger catalogue repeats itself less. At worst, every event is of another item.
    bags = min(len(batch.slots.values()) + len(batch) + len(batch.shared), items)
    ids = {
        key: np.resize(values, len(values) * bags // lookup.bags)
        for key, values in lookup.ids.items()
    }
    return Lookup(bags, ids | {"item_id": np.random.default_rng(0).choice(items, bags, False)})


def _exchange(tables: Sequence[Placed], lookup: Lookup, ranks: int) -> Array:
    """[2, ranks]: the bytes of ids that one rank sends to each, and of vectors that it gets."""
    stripes = {
        key: np.bincount(np.unique(lookup.ids[key]) % ranks, minlength=ranks)
        for key in (table.feature.key for table in tables if table.split == "rows")
    }
    turns = max((counts.max() for counts in stripes.values()), default=0)  # as `Stripes` pads
    exchanged = np.zeros((2, ranks))
    for piece in (piece for table in tables for piece in table.pieces):
        bags, ids = lookup.bags, len(lookup.ids[piece.table])
        if piece.table in stripes:
            bags, ids = turns, stripes[piece.table][piece.rank]
        exchanged[:, piece.rank] += 8 * (bags + ids), 4 * bags * len(piece.columns)
    return exchanged


def _describe(table: Placed, lookups: int) -> dict[str, Any]:
    return {
        "table": table.feature.key,
        "rows": table.feature.size,
        "width": table.feature.width,
        "split": table.split,
        "ranks": sorted(set(table.ranks)),
        "bytes": sum(piece.bytes for piece in table.pieces),
        "lookups_per_rank": lookups,
    }
