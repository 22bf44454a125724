"""Ranks on this machine that each call one function: how a set-up is checked without a launcher."""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from recsys.training import world


class Ranks:
    """They start at once, and none outlives the `with` block."""

    def __init__(self, count: int, work: Callable[..., Any], *arguments: Any) -> None:
        # Forks of one server share its imports, which take seconds. CUDA does not survive a fork.
        multiprocessing.set_forkserver_preload(["recsys.training.trainer", "recsys.cli"])
        gpus = torch.cuda.is_available()
        context: Any = multiprocessing.get_context("spawn" if gpus else "forkserver")
        self._meeting = tempfile.TemporaryDirectory()
        self.processes, self._pipes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            details = rank, count, self._meeting.name, theirs, work, arguments
            self.processes.append(context.Process(target=_be_rank, args=details))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *_: Any) -> None:
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._meeting.cleanup()

    def outcomes(self) -> list[Any]:
        """Wait for what each rank returned, or raised."""
        by_rank = dict(self.arrivals())
        return [by_rank[rank] for rank in sorted(by_rank)]

    def arrivals(self) -> Iterator[tuple[int, Any]]:
        """Each rank and its outcome, as it ends."""
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting:
            pipe: Any = wait(list(waiting))[0]
            try:
                outcome = pipe.recv()
            except EOFError:
                outcome = ChildProcessError(f"rank {waiting[pipe]} died")
            yield waiting.pop(pipe), outcome


def on_ranks(count: int, work: Callable[..., Any], *arguments: Any) -> list[Any]:
    """What each rank returned. If one fails, raise its error, not its peers' loss of contact."""
    outcomes: list[Any] = [None] * count
    with Ranks(count, work, *arguments) as ranks:
        for rank, outcome in ranks.arrivals():
            if isinstance(outcome, BaseException) and not world.lost_contact(outcome):
                raise outcome  # at once: under NCCL its peers would wait for their timeout
            outcomes[rank] = outcome
    for lost in (outcome for outcome in outcomes if isinstance(outcome, BaseException)):
        raise lost
    return outcomes


def _be_rank(
    rank: int, count: int, meeting: str, pipe: Connection, work: Callable[..., Any], arguments: Any
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # or Numba's lock outlives a killed rank
    try:
        world.connect(dist.FileStore(f"{meeting}/store", count), rank, count)
        outcome = work(*arguments)
    except BaseException as error:
        error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    pipe.send(outcome)
