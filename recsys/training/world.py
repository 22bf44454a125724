"""The processes that train together. One process is a world of size 1, on the same path."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)


@cache
def join() -> World:
    """Join torchrun's group, or form one of this process alone."""
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if "RANK" in os.environ:
            store, rank, size = next(dist.rendezvous("env://"))
            # The agent's store outlives an attempt, and the dead attempt's keys with it.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        else:
            store, rank, size = dist.HashStore(), 0, 1
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return World(dist.get_rank(), dist.get_world_size(), device)
