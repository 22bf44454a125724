"""The embedding tables: EmbeddingBagCollections, sharded by TorchRec, with a fused optimizer."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingEnv

from recsys.config import Config
from recsys.data.inputs import Feature, Inputs
from recsys.ops.noise import keyed, uniform
from recsys.training.world import World

_BLOCK = 1 << 18  # rows initialised at a time


@dataclass(frozen=True)
class Shard:
    """The part of a table that this rank holds. Its tensors are views of the live ones."""

    table: str
    rows: range
    columns: range
    weight: Tensor  # [rows, columns]
    moment: Tensor  # [rows] Adagrad's sum of squared gradients: zero until the row is trained


class Tables:
    """Every method that looks up is collective: all ranks call it, in the same order."""

    def __init__(self, inputs: Inputs, config: Config, world: World) -> None:
        self._config, self.device = config, world.device
        self.features = inputs.tables
        self._sharded = _shard(self.features, config, world)
        self._collections = self._sharded.module
        buckets = inputs.age.size
        self._all_ages = KeyedJaggedTensor(
            [inputs.age.key], torch.arange(buckets), lengths=torch.ones(buckets, dtype=torch.int64)
        ).to(world.device)
        self.start_untrained()

    def look_up(self, collection: str, bags: KeyedJaggedTensor | None = None) -> Tensor:
        """[bags, joined width]. With gradients on, `backward` on the result updates the tables."""
        pooled = self._collections[collection](self._all_ages if bags is None else bags).wait()
        keys = [feature.key for feature in self.features[collection]]
        if pooled.keys() == keys:
            return pooled.values()
        by_key = pooled.to_dict()
        return torch.cat([by_key[key] for key in keys], 1)

    def shards(self) -> Iterator[Shard]:
        for collection in self._collections.values():
            for _, optimizer in getattr(collection.fused_optimizer, "optimizers", ()):
                for name, weights in optimizer.params.items():
                    table = name.split(".")[-2]
                    moments = optimizer.state[weights][f"{table}.momentum1"].local_shards()
                    for weight, moment in zip(weights.local_shards(), moments, strict=True):
                        place = zip(weight.metadata.shard_offsets, weight.tensor.shape, strict=True)
                        rows, columns = (range(first, first + size) for first, size in place)
                        yield Shard(table, rows, columns, weight.tensor.detach(), moment.tensor)

    def start_untrained(self) -> None:
        """Give the rows that were never trained their random start, whatever rank holds them."""
        seed, scale = self._config.train.seed, self._config.model.init_scale
        for shard, local in self._untrained():
            ids = shard.rows.start + shard.rows.step * local.cpu().numpy()
            seeds = keyed(seed, zlib.crc32(shard.table.encode()), ids)
            start = torch.from_numpy(uniform(seeds, shard.columns.start, len(shard.columns)))
            shard.weight[local] = start.mul_(scale).to(self.device)

    @contextmanager
    def as_served(self) -> Iterator[None]:
        """Meanwhile rows that were never trained are zero, so that no score rests on noise."""
        self.clear_untrained()
        try:
            yield
        finally:
            self.start_untrained()

    def clear_untrained(self) -> None:
        for shard, local in self._untrained():
            shard.weight.index_fill_(0, local, 0)

    def _untrained(self) -> Iterator[tuple[Shard, Tensor]]:
        for shard in self.shards():
            for first in range(0, len(shard.rows), _BLOCK):
                yield shard, first + (shard.moment[first : first + _BLOCK] == 0).nonzero()[:, 0]


def _shard(
    features: Mapping[str, tuple[Feature, ...]], config: Config, world: World
) -> DistributedModelParallel:
    collections = nn.ModuleDict()
    for name, members in features.items():
        tables = [
            EmbeddingBagConfig(
                name=f.key,
                num_embeddings=f.size,
                embedding_dim=f.width,
                feature_names=[f.key],
                init_fn=lambda weight: weight,  # `start_untrained` does it, the same in any plan
            )
            for f in members
        ]
        collections[name] = EmbeddingBagCollection(tables, device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder(
        fused_params={
            "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            "learning_rate": config.train.table_lr,
            "eps": 1e-8,
            "bounds_check_mode": BoundsCheckMode.FATAL,  # else a bad id silently reads row 0
        }
    )
    allowed = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        topology=Topology(world_size=world.size, compute_device=world.device.type),
        batch_size=config.train.batch_size,
        constraints={f.key: allowed for members in features.values() for f in members},
    )
    return DistributedModelParallel(
        collections,
        env=ShardingEnv.from_process_group(dist.group.WORLD),
        device=world.device,
        plan=planner.collective_plan(collections, [sharder], dist.group.WORLD),
        sharders=[sharder],
        init_data_parallel=False,  # the dense model is not in here
    )
