"""The embedding tables: EmbeddingBagCollections, sharded by TorchRec, with a fused optimizer."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from recsys.config import Config
from recsys.data.inputs import Inputs
from recsys.errors import UserError
from recsys.ops.noise import keyed, uniform
from recsys.training import placement
from recsys.training.placement import Placed
from recsys.training.stripes import Stripes, stripe_name
from recsys.training.world import World

_BLOCK = 1 << 18  # rows initialised at a time


@dataclass(frozen=True)
class Shard:
    """The part of a table that this rank holds. Its tensors are views of the live ones."""

    table: str
    rows: range
    columns: range
    weight: Tensor  # [rows, columns]
    moment: Tensor  # [rows] Adagrad's sum of mean squared gradients: zero until the row is trained


@dataclass(frozen=True)
class _Table:
    """A table as TorchRec sees it: all of one of ours, or a stripe."""

    key: str
    rows: range
    width: int
    ranks: tuple[int, ...]  # several if it is split by columns


class Tables:
    """Every method that looks up is collective: all ranks call it, in the same order."""

    def __init__(self, inputs: Inputs, config: Config, world: World) -> None:
        self._config, self.device = config, world.device
        self.features = inputs.tables
        given = config.sharding.device_memory_gb
        memory = int(given * placement.GB) if given else world.device_memory()
        cluster = placement.Cluster(world.size, world.device.type, memory)
        self.placed = placement.place(self.features, config.sharding, cluster)
        held = placement.table_bytes(self.placed.values(), world.size)
        if message := placement.shortage(held, cluster):
            raise UserError(message)

        self._groups = _group(
            {name: [self.placed[f.key] for f in group] for name, group in self.features.items()}
        )
        self._collections = _shard(self._groups, config, world).module
        self._stripes = {
            name: Stripes(striped, world.size, self._collections[f"{name}_stripes"])
            for name, group in self.features.items()
            if (striped := [f for f in group if self.placed[f.key].split == "rows"])
        }
        buckets = inputs.age.size
        self._all_ages = KeyedJaggedTensor(
            [inputs.age.key], torch.arange(buckets), lengths=torch.ones(buckets, dtype=torch.int64)
        ).to(world.device)
        if "time" in self._collections:  # every step asks for the same rows: tell their owner once
            ages = self._collections["time"]
            context = ages.create_context()
            self._ages_asked = context, ages.input_dist(context, self._all_ages).wait().wait()
        self.start_untrained()

    def look_up(self, collection: str, bags: KeyedJaggedTensor | None = None) -> Tensor:
        """[bags, joined width]. With gradients on, `backward` on the result updates the tables."""
        bags = self._all_ages if bags is None else bags
        keys = [feature.key for feature in self.features[collection]]
        by_key: dict[str, Tensor] = {}
        if collection in self._collections:
            whole, asked = self._collections[collection], bags is self._all_ages
            pending = whole.compute_and_output_dist(*self._ages_asked) if asked else whole(bags)
            pooled = pending.wait()
            if pooled.keys() == keys:
                return pooled.values()
            by_key |= pooled.to_dict()
        if collection in self._stripes:
            by_key |= self._stripes[collection](bags)
        return torch.cat([by_key[key] for key in keys], 1)

    def shards(self) -> Iterator[Shard]:
        for group, collection in self._collections.items():
            for _, optimizer in collection.fused_optimizer.optimizers:
                for path, weights in optimizer.params.items():
                    name = path.split(".")[-2]
                    table = self._groups[group][name]
                    moments = optimizer.state[weights][f"{name}.momentum1"].local_shards()
                    for weight, moment in zip(weights.local_shards(), moments, strict=True):
                        first, held = weight.metadata.shard_offsets[1], len(table.rows)
                        columns = range(first, first + weight.tensor.shape[1])
                        tensors = weight.tensor.detach()[:held], moment.tensor[:held]
                        yield Shard(table.key, table.rows, columns, *tensors)

    def start_untrained(self) -> None:
        """Give the rows that were never trained their random start, whatever rank holds them."""
        seed, scale = self._config.train.seed, self._config.model.init_scale
        for shard, local in self._untrained():
            ids = shard.rows.start + shard.rows.step * local.cpu().numpy()
            seeds = keyed(seed, zlib.crc32(shard.table.encode()), ids)
            start = torch.from_numpy(uniform(seeds, shard.columns.start, len(shard.columns)))
            shard.weight[local] = start.mul_(scale).to(self.device)

    def clear_untrained(self) -> None:
        for shard, local in self._untrained():
            shard.weight.index_fill_(0, local, 0)

    def _untrained(self) -> Iterator[tuple[Shard, Tensor]]:
        for shard in self.shards():
            for first in range(0, len(shard.rows), _BLOCK):
                yield shard, first + (shard.moment[first : first + _BLOCK] == 0).nonzero()[:, 0]


def _group(collections: Mapping[str, Sequence[Placed]]) -> dict[str, dict[str, _Table]]:
    """What each EmbeddingBagCollection holds. Stripes are asked other bags, so they go apart."""
    groups: dict[str, dict[str, _Table]] = {}
    for name, members in collections.items():
        for placed in members:
            key, size, width = placed.feature.key, placed.feature.size, placed.feature.width
            if placed.split == "rows":
                groups.setdefault(f"{name}_stripes", {}).update(
                    (stripe_name(key, piece.rank), _Table(key, piece.rows, width, (piece.rank,)))
                    for piece in placed.pieces
                )
            else:
                groups.setdefault(name, {})[key] = _Table(key, range(size), width, placed.ranks)
    return groups


def _shard(
    groups: Mapping[str, Mapping[str, _Table]], config: Config, world: World
) -> DistributedModelParallel:
    sharder = EmbeddingBagCollectionSharder(
        fused_params={
            "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            "learning_rate": config.train.table_lr,
            "eps": 1e-8,
            "bounds_check_mode": BoundsCheckMode.FATAL,  # else a bad id silently reads row 0
        }
    )
    collections, plan = nn.ModuleDict(), {}
    for group, tables in groups.items():
        sizes = ((name, max(len(table.rows), 1), table.width) for name, table in tables.items())
        collections[group] = placement.collection_of(sizes)
        # Without `fused`, a hand-made plan silently gets a kernel that has no optimizer.
        shardings = {
            name: sharding_plan.column_wise(list(table.ranks), compute_kernel="fused")
            if len(table.ranks) > 1
            else sharding_plan.table_wise(table.ranks[0], compute_kernel="fused")
            for name, table in tables.items()
        }
        plan[group] = sharding_plan.construct_module_sharding_plan(
            collections[group], shardings, sharder, world.neighbours, world.size, world.device.type
        )
    return DistributedModelParallel(
        collections,
        env=ShardingEnv.from_process_group(dist.group.WORLD),
        device=world.device,
        plan=ShardingPlan(plan),
        sharders=[sharder],
        init_data_parallel=False,  # the dense model is not in here
    )
