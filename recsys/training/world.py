"""The processes that train together. One process is a world of size 1, on the same path."""

import atexit
import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from recsys.errors import UserError

T = TypeVar("T")

_TIMEOUT = 600  # seconds that a rank waits for a silent one; a dead one is noticed at once


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def neighbours(self) -> int:
        """How many ranks this node has."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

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

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks at the block's end. If one met bad input or a bad disk, all raise it.

        The block itself makes no collective call.
        """
        failure = None
        try:
            yield
        except (UserError, OSError) as error:
            if self.size == 1:
                raise
            failure = str(error) if self.leads else f"on rank {self.rank}: {error}"
        for message in filter(None, self.gather(failure)):
            raise UserError(message)

    def device_memory(self) -> int:
        """The fewest bytes that any rank has. Collective."""
        if self.device.type == "cuda":
            mine = torch.cuda.get_device_properties(self.device).total_memory
        else:
            mine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self.neighbours
        return min(self.gather(mine))


def lost_contact(error: BaseException) -> bool:
    """Whether a collective failed for want of a peer. Gloo's errors have no type of their own."""
    signs = "gloo/transport", "timeout caused pair closure"
    return isinstance(error, dist.DistError) or any(sign in str(error) for sign in signs)


def join() -> World:
    """Join torchrun's group, or form one of this process alone."""
    if not dist.is_initialized():
        if "RANK" in os.environ:
            try:
                store, rank, size = next(dist.rendezvous("env://", timeout=_timeout()))
            except ValueError as error:
                raise UserError(f"RANK is set, but not as torchrun sets it: {error}") from None
            connect(dist.PrefixStore(name_attempt(store, rank, size), store), rank, size)
        else:
            _stand_alone()
    return World(dist.get_rank(), dist.get_world_size(), _device())


def name_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that these ranks share, and no earlier ones had: torchrun's store outlives a restart.

    Its count of restarts will not do, since a node counts only those that its own ranks caused.
    So each rank draws a ticket, and the first answers every ticket with its own.
    """
    ticket = store.add("recsys/tickets", 1)
    if rank:
        name = store.get(f"recsys/answer/{ticket}").decode()
        store.add(f"{name}/joined", 1)
        return name
    name, answered = f"recsys/attempt/{ticket}", 0
    deadline = time.monotonic() + _timeout().total_seconds()
    while (joined := 1 + store.add(f"{name}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"only {joined} of {size} ranks started in time")
        while answered < store.add("recsys/tickets", 0):
            answered += 1
            store.set(f"recsys/answer/{answered}", name)
        time.sleep(0.01)
    return name


def connect(store: dist.Store, rank: int, size: int) -> None:
    backend, timeout = "nccl" if _device().type == "cuda" else "gloo", _timeout()
    hook = sys.excepthook
    with _unhurried_threads():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if size == 1:
        sys.excepthook = hook  # torch's own puts `[rank0]` before each line of a traceback
    atexit.register(_part)


def _part() -> None:
    """NCCL would wait for the node's other ranks, and so hide a crash from the launcher."""
    crashed = hasattr(sys, "last_value")
    if dist.is_initialized() and not (crashed and dist.get_backend() == "nccl"):
        dist.destroy_process_group()
        # A thread of Gloo's that lets go of a tensor while Python shuts down aborts the process.
        # They end only once the group is freed, which cycles in TorchRec and a traceback prevent.
        for name in ("last_exc", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        gc.collect()


def _timeout() -> timedelta:
    seconds = os.environ.get("RECSYS_TIMEOUT", str(_TIMEOUT))
    if not seconds.isdecimal() or int(seconds) == 0:
        raise UserError(f"RECSYS_TIMEOUT is a whole number of seconds above 0, not '{seconds}'")
    return timedelta(seconds=int(seconds))


@contextmanager
def _unhurried_threads() -> Iterator[None]:
    """Threads that start meanwhile do not interrupt others when they wake.

    Gloo's spins on a lock. With no idle core it would do so in place of the lock's holder.
    """
    with ExitStack() as undo:
        with suppress(OSError):  # some container runtimes have one policy only
            if os.sched_getscheduler(0) == os.SCHED_OTHER and not torch.cuda.is_available():
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"this node runs more processes than it has GPUs ({count})")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _stand_alone() -> None:
    """Gloo listens even so: keep it on loopback, and the environment as it was."""
    unset = "GLOO_SOCKET_IFNAME" not in os.environ
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    connect(dist.HashStore(), 0, 1)
    if unset:
        del os.environ["GLOO_SOCKET_IFNAME"]
