"""What is being predicted: it decides the rows of a step, and how a model is measured."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from recsys.data.rows import Rows
from recsys.data.sampler import Sampler, chunks, history_lengths, rows_at
from recsys.data.store import POSITIVE, Array
from recsys.errors import UserError
from recsys.evaluation import click
from recsys.training.engine import Engine


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, Any]
    columns: dict[str, Array]  # the predictions, a value for each row


class ClickTask:
    monitor = "auc"
    metrics = click.METRICS  # name -> +1 if higher is better, else -1

    def __init__(self, engine: Engine, training_rows: Array) -> None:
        self._engine, settings = engine, engine.config.train
        if not engine.dataset.schema.labels:
            raise UserError(f"{engine.dataset.path} has no labels")
        self._sampler = Sampler(
            engine.dataset,
            training_rows,
            settings.batch_size,
            settings.rows_per_history,
            settings.seed,
        )
        self.steps_per_epoch = self._sampler.steps_per_epoch

    def rows(self, step: int) -> Rows:
        return self._sampler.rows(step)

    def measure(self, positions: Array) -> Measured:
        """Collective. Every rank holds every prediction, so the metrics are exact."""
        engine, dataset = self._engine, self._engine.dataset
        lengths = history_lengths(dataset, positions)
        scores = np.concatenate(
            engine.score(
                chunks(positions, engine.batcher.cost(lengths)),
                lambda chunk: rows_at(dataset, chunk),
                lambda _, output: output.logits.sigmoid().cpu().numpy(),
            )
        )  # [rows, labels]
        users = dataset.histories.offsets.searchsorted(positions, side="right")
        reports, columns = {}, {}
        for name, score in zip(dataset.schema.labels, scores.T, strict=True):
            codes = dataset.histories.codes[name][positions]
            known, labels = codes != 0, codes == POSITIVE
            reports[name] = click.report(labels[known], score[known], users[known], lengths[known])
            columns[name] = np.where(known, labels, np.nan)
            columns["score" if len(reports) == 1 else f"{name}_score"] = score
        main = reports.pop(dataset.schema.labels[0])
        return Measured(main | ({"tasks": reports} if reports else {}), columns)


def task_for(engine: Engine, training_rows: Array) -> ClickTask:
    return ClickTask(engine, training_rows)
