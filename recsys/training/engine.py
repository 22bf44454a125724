"""A model on this rank's device, and the two things done with it: a step, and a pass to score."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.batch import Batch, Batcher
from recsys.data.dataset import Dataset
from recsys.data.rows import Rows
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.model.ranker import Output, Ranker
from recsys.ops.indexed import nonzero_rows
from recsys.ops.memory import reuse_freed_memory
from recsys.ops.noise import keyed
from recsys.training import averaging, transfer
from recsys.training.tables import Tables
from recsys.training.world import World

_ROW_COST = 2000  # the towers' and the head's work on a row, in events scanned

Job = TypeVar("Job")
Result = TypeVar("Result")


def ahead(make: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """`map(make, jobs)`, with the next result made in a thread while this one is in use."""
    with ThreadPoolExecutor(1) as thread:
        pending = None
        for job in jobs:
            ready, pending = pending, thread.submit(make, job)
            if ready:
                yield ready.result()
        if pending:
            yield pending.result()


class Engine:
    def __init__(self, config: Config, dataset: Dataset, world: World) -> None:
        self.config, self.dataset, self.world = config, dataset, world
        reuse_freed_memory()
        if world.device.type == "cuda":  # or cuDNN's recurrences keep only 10 bits of a float32
            torch.backends.cudnn.allow_tf32 = False
        torch.manual_seed(config.train.seed)  # every rank starts its replica alike
        self.model = Ranker(config, dataset.schema).to(world.device)
        self.batcher = Batcher(self.model.inputs, dataset.histories, dataset.catalog)
        self.tables = Tables(self.model.inputs, config, world)
        parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(
            parameters, config.train.lr, weight_decay=config.train.weight_decay, fused=True
        )
        self.averaged_from = 0  # the step at which the running mean of the weights begins
        self.leaving = False  # whether any rank asked to leave at the last step
        self.sparse = True  # whether most items got no gradient then, as they will in the next
        automatic = "bfloat16" if world.device.type == "cuda" else "float32"
        self._halved = config.train.precision.replace("auto", automatic) == "bfloat16"
        # One buffer, and so one all-reduce, takes the dense gradients and all else that ranks share
        # in a step: the losses, and two votes.
        sizes = [*(parameter.numel() for parameter in parameters), len(self.model.loss_weights) + 2]
        self._sums = torch.zeros(sum(sizes), device=world.device)
        *gradients, self._news = self._sums.split(sizes)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def share(self, rows: Rows) -> tuple[Batch, float]:
        """This rank's part of a global batch, and the weight of each of its rows in the loss.

        Ranks get whole histories, of about equal work. A rank left with none must still take part
        in the lookups, so it repeats another's with no weight.
        """
        lengths = rows.cut - self.dataset.histories.offsets[rows.user]
        work = np.add.reduceat(self.batcher.cost(lengths) + _ROW_COST, rows.groups[:-1])
        owner = (np.cumsum(work) - work // 2) * self.world.size // (work.sum() + 1)
        first, last = owner.searchsorted([self.world.rank, self.world.rank + 1])
        if first == last:
            return self._batch(rows.part(0, 1)), 0.0
        return self._batch(rows.part(first, last)), 1 / len(rows)

    def step(
        self, step: int, batch: Batch, row_weight: float, leave: bool = False
    ) -> dict[str, float]:
        """Train on this rank's `share`; the result is each loss's mean over the global batch.

        The towers see embeddings as leaves. So no table changes until the dense gradients are known
        to be finite, and items that were only scanned need no update.
        """
        self.model.train()
        torch.manual_seed(int(keyed(self.config.train.seed, step, self.world.rank)[0]))  # dropout
        looked_up = self._embed(batch)
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in looked_up.items()}
        for leaf in leaves.values():
            leaf.grad = torch.zeros_like(leaf)

        with torch.autocast(self.world.device.type, torch.bfloat16, self._halved):
            losses, weights = self.model(batch, leaves).losses, self.model.loss_weights
        means = {name: loss.float().sum() * row_weight for name, loss in losses.items()}
        self._sums.zero_()
        torch.stack([mean * weights[name] for name, mean in means.items()]).sum().backward()
        for i, name in enumerate(weights):
            self._news[i] = means[name].detach() if name in means else 0
        gradients = {name: cast(Tensor, leaf.grad) for name, leaf in leaves.items()}
        touched = nonzero_rows(gradients["item"])
        self._news[-2] = len(touched) - 2 * touched.sum()  # above 0 if most got no gradient
        self._news[-1] = leave
        self.world.add_up(self._sums)
        total, *values, idle, leavers = torch.cat([self._sums.sum()[None], self._news]).tolist()
        if not math.isfinite(total):
            raise UserError(
                f"the loss or its gradient is not finite at step {step + 1}; "
                "lower train.lr or train.table_lr"
            )
        self.optimizer.step()
        if self.config.train.average_weights:
            averaging.update(self.optimizer, max(step - self.averaged_from, 0))
        if self.sparse:
            looked_up["item"], gradients["item"] = self._only(touched, batch, gradients["item"])
        for name, output in looked_up.items():
            output.backward(gradients[name].mul_(self.world.size))  # TorchRec averages over ranks
        self.sparse, self.leaving = idle > 0, leavers > 0
        return {name: value for name, value in zip(weights, values, strict=True) if name in means}

    @contextmanager
    def as_served(self) -> Iterator[None]:
        """Meanwhile the model is what checkpoints and bundles hold.

        Its dense weights are their average, if one is kept. Table rows that were never trained
        are zero, so that no score rests on noise.
        """
        averaging.swap(self.optimizer)
        self.tables.clear_untrained()
        try:
            yield
        finally:
            self.as_trained()

    def as_trained(self) -> None:
        """From the served form, or a restored checkpoint, back to the one that steps need."""
        averaging.swap(self.optimizer)
        self.tables.start_untrained()

    @torch.no_grad()
    def score(
        self,
        jobs: Sequence[Job],
        rows_of: Callable[[Job], Rows],
        summarise: Callable[[Batch, Output], Result],
    ) -> list[Result]:
        """Deal the jobs out to the ranks; every rank gets all the summaries, in order."""
        self.model.eval()
        size, results = self.world.size, []
        turns = range(self.world.rank, len(jobs) + -len(jobs) % size, size)
        for batch in ahead(lambda i: self._batch(rows_of(jobs[i % len(jobs)])), turns):
            results.append(summarise(batch, self.model(batch, self._embed(batch))))
        by_rank = self.world.gather(results)
        return [by_rank[i % size][i // size] for i in range(len(jobs))]

    @torch.no_grad()
    def item_vectors(self, item_ids: Array) -> Tensor:
        """[n] -> [n, D]. Collective."""
        bags = self.batcher.item_bags(item_ids if len(item_ids) else np.zeros(1, np.int64))
        return self.tables.look_up("item", bags.to(self.world.device))[: len(item_ids)]

    def refresh(self) -> None:
        """Let the sources learn from the embeddings as they are now, each rank its part."""
        world = self.world
        mine = self.batcher.learn(
            lambda ids: self.item_vectors(ids).cpu().numpy(), world.rank, world.size
        )
        parts = world.gather(mine)
        self.batcher.adopt(
            {
                key: {name: np.concatenate([part[key][name] for part in parts]) for name in arrays}
                for key, arrays in mine.items()
            }
        )

    def _batch(self, rows: Rows) -> Batch:
        batch, device = self.batcher(rows), self.world.device
        return transfer.beside_step(batch, device) if device.type == "cuda" else batch

    def _embed(self, batch: Batch) -> dict[str, Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.sparse):
            embedded = {"item": self.tables.look_up("item", batch.items)}
        embedded["time"] = self.tables.look_up("time")
        if "profile" in self.tables.features:
            embedded["profile"] = self.tables.look_up("profile", batch.profile)
        return embedded

    def _only(self, touched: Tensor, batch: Batch, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The touched items, looked up again, and their gradient: less work than updating all."""
        touched[0] = True  # TorchRec cannot take an empty batch
        slots = touched.nonzero()[:, 0]
        bags = self.batcher.item_bags(batch.item_ids[slots.cpu().numpy()]).to(self.world.device)
        return self.tables.look_up("item", bags), gradient.index_select(0, slots)
