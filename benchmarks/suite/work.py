"""The machine's peak speeds, and the work that a model's equations ask for.

The count is from shapes alone, whatever kernels do the work:

- A multiply-add for each weight of the head and the towers, for each row; three in training.
- A multiply-add for each dimension of each event in a tower's window; in TWIN, one for each head.
  None in `counts`, DSIN and ETA, which go through their windows by keys, times and bits.
- A tower that does not see the candidate is counted once for rows that share a moment.
- A next-item head is counted against each item that it scores.
- Bytes are a batch's distinct item vectors, 4 for each of its events, and the weights, read once.
"""

import os
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

from recsys.data.batch import Batch
from recsys.model.ranker import Ranker
from recsys.model.tower import Tower
from recsys.model.towers.counts import Counts
from recsys.model.towers.dsin import DeepSession
from recsys.model.towers.eta import HashSearch
from recsys.model.towers.twin import Twin
from recsys.ops import dense


@dataclass
class Work:
    flops: float = 0
    bytes: float = 0
    model: Ranker | None = None

    def add(self, model: Ranker, batch: Batch) -> None:
        self.model = model
        rows, width, passes = len(batch), model.shapes.item, 3 if model.training else 1
        moments = len(np.unique(batch.now.numpy()))
        products = passes * rows * (_weights(model.head) + len(batch.shared) * width)
        for tower in model.towers:
            each = passes * _weights(tower) + _vectors_read(tower, batch) * width
            products += each * (rows if tower.sees_candidate else moments)
        self.flops += 2 * products
        numbers = len(batch.item_ids) * width + len(batch.slots.values()) + _weights(model)
        self.bytes += 4 * numbers

    def rank_catalogue(self, queries: int) -> None:
        """Only a next-item model scores every item."""
        if self.model and self.model.next_item:
            numbers = self.model.inputs.items * self.model.shapes.item
            self.flops += 2 * queries * numbers
            self.bytes += 4 * numbers

    def figures(self, over: int = 1) -> dict[str, float]:
        return {"flops": self.flops / over, "bytes": self.bytes / over}


def _vectors_read(tower: Tower, batch: Batch) -> float:
    """For the mean row."""
    if isinstance(tower, Counts | DeepSession | HashSearch):
        return 0
    windows = [batch.host_windows[source.key] for source in tower.sources]
    events = max((float((stop - start).mean()) for start, stop in windows), default=0)
    return events * (tower.config.heads if isinstance(tower, Twin) else 1)


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def counted() -> Iterator[Work]:
    """Adds up the batches that any model is given meanwhile."""
    work, forward = Work(), Ranker.forward

    def counting(model: Ranker, batch: Batch, *more: object, **named: object) -> object:
        work.add(model, batch)
        return forward(model, batch, *more, **named)

    with mock.patch.object(Ranker, "forward", counting):
        yield work


def peaks(folder: Path) -> dict[str, float]:
    """Float32 FLOPs, bytes through memory, and bytes onto the disk, each a second."""

    def least(action: Callable[[], object]) -> float:
        return min(timeit.repeat(action, number=1, repeat=5, timer=time.perf_counter))

    def write() -> None:
        with (folder / "written").open("wb") as file:
            file.write(target[: len(target) // 2].numpy())
            os.fsync(file.fileno())
        (folder / "written").unlink()

    square, source, target = torch.rand(2048, 2048), torch.rand(1 << 26), torch.zeros(1 << 26)
    # Which library's matrix product is fastest depends on the processor.
    ways = (torch.mm, square), (dense.matmul, square), (np.matmul, square.numpy())
    product = min(least(partial(multiply, matrix, matrix)) for multiply, matrix in ways)
    return {
        "flops_per_s": 2 * len(square) ** 3 / product,
        "bytes_per_s": 2 * source.nbytes / least(lambda: target.copy_(source)),
        "written_per_s": target.nbytes / 2 / least(write),
        "threads": torch.get_num_threads(),
    }
