"""What all tasks share: the stages before the main one, which predict the next item."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from recsys.data.draws import shared_sample
from recsys.data.rows import Rows
from recsys.data.sampler import Sampler, chunks, rows_at, shared_costs
from recsys.data.store import POSITIVE, Array, items_at
from recsys.errors import UserError
from recsys.evaluation.ranking import Places
from recsys.model.ranker import Output
from recsys.training.engine import Engine


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, Any]
    positions: Array  # the logged event behind each prediction
    columns: dict[str, Array]  # the predictions
    items: Array | None = None  # of each prediction, if some were sampled
    places: Places | None = None  # of each prediction, if it was ranked


class Task(ABC):
    """The rows of a step, and so its stage, are a function of the step alone."""

    monitor: str  # the metric that picks the best checkpoint, by default
    metrics: Mapping[str, int]  # name -> +1 if higher is better, else -1

    def __init__(self, engine: Engine, training_rows: Array) -> None:
        self._engine, self._dataset, self._settings = engine, engine.dataset, engine.config.train
        self._training_rows = training_rows

    @property
    @abstractmethod
    def steps_per_epoch(self) -> int:
        """Of the main stage."""

    @property
    def warmup_steps(self) -> int:
        """How many steps come before the main stage."""
        return sum(self._stages.values())

    def rows(self, step: int) -> Rows:
        """The global batch of a step, counted from 0 through all the stages."""
        for stage, steps in self._stages.items():
            if step < steps:
                return replace(self._next_item_rows(step), stage=stage)
            step -= steps
        rows = self._main_rows(step)
        if any(source.draws_items for source in self._engine.model.inputs.sources):
            return replace(rows, shared=self._shared(step))
        return rows

    @abstractmethod
    def measure(
        self, positions: Array, *, negatives: int | None = None, predict: bool = False
    ) -> Measured:
        """Collective. Every rank holds every prediction, so the metrics are exact.

        `negatives` is how many items to sample for each row. With `predict`, rows that no metric
        counts are scored too.
        """

    @abstractmethod
    def _main_rows(self, step: int) -> Rows: ...

    @cached_property
    def _stages(self) -> dict[str, int]:
        return {
            stage: math.ceil(epochs * self._next_items.steps_per_epoch)
            for stage, epochs in self._engine.model.stages.items()
        }

    @cached_property
    def _pool(self) -> Array:
        """Negatives are items of the training period: later ones must not shape the weights."""
        dataset = self._dataset  # a continued run's own rows are only the newest of that period
        periods = dataset.rows("train"), self._training_rows
        return np.union1d(*(items_at(dataset.histories, p, dataset.schema.items) for p in periods))

    @cached_property
    def _next_items(self) -> Sampler:
        positives = self._training_rows[self._positive(self._training_rows)]
        if not len(positives):
            raise UserError(f"{self._dataset.path} has no positive training row to predict")
        return self._sampler(positives)

    def _shared(self, step: int) -> Array:
        return shared_sample(self._pool, self._settings.shared_negatives, self._settings.seed, step)

    def _next_item_rows(self, step: int) -> Rows:
        return replace(self._next_items.rows(step), shared=self._shared(step))

    def _positive(self, positions: Array) -> Array:
        labels = self._dataset.schema.labels
        if not labels:
            return np.ones(len(positions), bool)
        return self._dataset.histories.codes[labels[0]][positions] == POSITIVE

    def _sampler(self, positions: Array, copies: int = 1) -> Sampler:
        """For rows that will each be scored `copies` times."""
        settings = self._settings
        size, run = (max(n // copies, 1) for n in (settings.batch_size, settings.rows_per_history))
        return Sampler(self._dataset, positions, size, run, settings.seed)

    def _score(
        self,
        positions: Array,
        rows_of: Callable[[Array], Rows],
        pick: Callable[[Output], Tensor],
        copies: int = 1,
    ) -> Array:
        engine, rows = self._engine, rows_at(self._dataset, positions)
        costs = engine.batcher.cost(rows.cut - self._dataset.histories.offsets[rows.user])
        jobs = chunks(positions, shared_costs(costs, rows.user, rows.cut), copies)
        return np.concatenate(engine.score(jobs, rows_of, lambda _, out: pick(out).cpu().numpy()))
