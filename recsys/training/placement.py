"""Which rank holds what of each table. Training and `recsys plan` both ask `place`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError

from recsys.config import ShardingConfig
from recsys.data.inputs import Feature
from recsys.errors import UserError, suggest

GB = 10**9
_LARGE = GB
_MOST_SLICES = 4
_BAGS = {"item": 10_000, "profile": 500, "time": 32}  # roughly, a rank and step

Split = Literal["table", "columns", "rows"]


@dataclass(frozen=True)
class Cluster:
    ranks: int
    device: str  # cpu or cuda
    memory: int  # bytes a rank


@dataclass(frozen=True)
class Piece:
    table: str
    rank: int
    rows: range
    columns: range

    @property
    def bytes(self) -> int:
        return 4 * len(self.rows) * (len(self.columns) + 1)  # and Adagrad's one number a row


@dataclass(frozen=True)
class Placed:
    feature: Feature
    split: Split
    ranks: tuple[int, ...]  # of each piece

    @property
    def pieces(self) -> Iterator[Piece]:
        size, width, count = self.feature.size, self.feature.width, len(self.ranks)
        for i, rank in enumerate(self.ranks):
            if self.split == "rows":
                rows, columns = range(i, size, count), range(width)
            else:
                rows, columns = range(size), range(i * width // count, (i + 1) * width // count)
            yield Piece(self.feature.key, rank, rows, columns)


def place(
    collections: Mapping[str, Sequence[Feature]], settings: ShardingConfig, cluster: Cluster
) -> dict[str, Placed]:
    """By table. It depends on its arguments alone, so every rank works out the same."""
    keys = [feature.key for features in collections.values() for feature in features]
    for key in settings.tables.keys() - keys:
        raise UserError(f"sharding.tables.{key}: the model has no such table; {suggest(key, keys)}")
    placed, whole, turn = {}, {}, 0
    for name, features in collections.items():
        for feature in features:
            pinned = settings.tables.get(feature.key, settings.default)
            split = _choose(name, features, cluster) if pinned == "auto" else pinned
            if split == "rows":
                placed[feature.key] = Placed(feature, split, tuple(range(cluster.ranks)))
            elif split == "columns" and (count := _slices(feature.width)) > 1:
                ranks = tuple((turn + i) % cluster.ranks for i in range(count))
                placed[feature.key], turn = Placed(feature, split, ranks), turn + count
            else:
                whole[feature] = _BAGS[name]
    free = cluster.memory - max(table_bytes(placed.values(), cluster.ranks))
    placed |= _place_whole(whole, cluster, free)
    return {key: placed[key] for key in keys}


def table_bytes(placed: Iterable[Placed], ranks: int) -> list[int]:
    """On each rank."""
    held = [0] * ranks
    for table in placed:
        for piece in table.pieces:
            held[piece.rank] += piece.bytes
    return held


def shortage(needed: Sequence[int], cluster: Cluster) -> str | None:
    """What to tell the user if some rank needs more bytes than it has."""
    most = max(needed)
    if most <= cluster.memory:
        return None
    return (
        f"the model does not fit: rank {needed.index(most)} needs {most / GB:.3g} GB and has "
        f"{cluster.memory / GB:.3g} GB; add ranks, split large tables by rows, narrow "
        "model.widths, or prepare the data with hashed ids"
    )


def collection_of(tables: Iterable[tuple[str, int, int]]) -> EmbeddingBagCollection:
    """Tables by name, rows and width, as yet without memory."""
    configs = [
        EmbeddingBagConfig(
            name=name,
            num_embeddings=rows,
            embedding_dim=width,
            feature_names=[name],
            init_fn=lambda weight: weight,  # `Tables.start_untrained` does it, the same in any plan
        )
        for name, rows, width in tables
    ]
    return EmbeddingBagCollection(configs, device=torch.device("meta"))


def _choose(collection: str, features: Sequence[Feature], cluster: Cluster) -> Split:
    """The owner of a whole table answers every rank, so its traffic grows with the cluster.

    Whole tables are the quickest while there are enough to give each rank one of a collection's,
    and none is large. The time table is a few rows.
    """
    if cluster.ranks == 1 or collection == "time":
        return "table"
    large = max(4 * f.size * f.width for f in features) > min(_LARGE, cluster.memory // 8)
    return "rows" if large or len(features) < cluster.ranks else "table"


def _slices(width: int) -> int:
    """Each slice has its own Adagrad sum, so their number must not depend on the ranks'."""
    return max(n for n in range(1, _MOST_SLICES + 1) if width % (4 * n) == 0)


def _place_whole(features: Mapping[Feature, int], cluster: Cluster, free: int) -> dict[str, Placed]:
    """By TorchRec's planner, from their bags a step. What does not fit is left to `shortage`."""
    if not features:
        return {}
    module = nn.ModuleDict({"whole": collection_of((f.key, f.size, f.width) for f in features)})
    constraints = {
        feature.key: ParameterConstraints(["table_wise"], ["fused"], batch_sizes=[bags])
        for feature, bags in features.items()
    }

    def within(memory: int) -> dict[str, Placed]:
        planner = EmbeddingShardingPlanner(
            topology=Topology(cluster.ranks, cluster.device, hbm_cap=memory, ddr_cap=memory),
            storage_reservation=FixedPercentageStorageReservation(0),
            constraints=constraints,
            stats=[],
        )
        plan = planner.plan(module, [EmbeddingBagCollectionSharder()]).plan["whole"]
        return {f.key: Placed(f, "table", tuple(plan[f.key].ranks)) for f in features}

    try:
        return within(max(free, 1))
    except PlannerError:
        return within(1 << 60)
