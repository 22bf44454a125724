"""Predicting labels: the log's own, or "chosen, not sampled" where it has none."""

from functools import cached_property, partial

import numpy as np
from torch import Tensor

from recsys.data.draws import SAMPLED_LABEL, with_negatives
from recsys.data.rows import Rows
from recsys.data.sampler import Sampler, history_lengths, rows_at
from recsys.data.store import POSITIVE, Array
from recsys.errors import UserError
from recsys.evaluation import click
from recsys.model.ranker import Output
from recsys.training.tasks.base import Measured, Task

_NEGATIVES = 4  # in measuring; not `train.negatives_per_row`, so that all runs meet the same rows


class ClickTask(Task):
    monitor = "auc"
    metrics = click.METRICS

    @cached_property
    def _clicks(self) -> Sampler:
        return self._sampler(self._training_rows)

    @property
    def steps_per_epoch(self) -> int:
        return self._clicks.steps_per_epoch

    def _main_rows(self, step: int) -> Rows:
        return self._clicks.rows(step)

    def measure(
        self, positions: Array, *, negatives: int | None = None, predict: bool = False
    ) -> Measured:
        dataset = self._dataset
        if negatives:
            raise UserError("--negatives: this click model is measured on the log's own labels")
        scores = self._score(positions, partial(rows_at, dataset), self._probabilities)
        users, lengths = dataset.users_of(positions), history_lengths(dataset, positions)
        reports, columns = {}, {}
        for name, score in zip(dataset.schema.labels, scores.T, strict=True):
            codes = dataset.histories.codes[name][positions]
            known, labels = codes != 0, codes == POSITIVE
            reports[name] = click.report(labels[known], score[known], users[known], lengths[known])
            columns[name] = np.where(known, labels, np.nan)
            columns["score" if len(reports) == 1 else f"{name}_score"] = score
        main = reports.pop(dataset.schema.labels[0])
        return Measured(main | ({"tasks": reports} if reports else {}), positions, columns)

    def _probabilities(self, output: Output) -> Tensor:
        return self._engine.model.scores(output.logits)


class SampledClickTask(ClickTask):
    @cached_property
    def _clicks(self) -> Sampler:
        return self._sampler(self._training_rows, 1 + self._settings.negatives_per_row)

    def _main_rows(self, step: int) -> Rows:
        count, of_candidate = self._settings.negatives_per_row, self._dataset.schema.context
        return with_negatives(self._clicks.rows(step), self._pool, count, of_candidate)

    def measure(
        self, positions: Array, *, negatives: int | None = None, predict: bool = False
    ) -> Measured:
        dataset, count = self._dataset, negatives or _NEGATIVES
        catalogue = np.arange(1, dataset.schema.items, dtype=np.int32)

        def rows_of(chunk: Array) -> Rows:
            return with_negatives(rows_at(dataset, chunk), catalogue, count, dataset.schema.context)

        scores = self._score(positions, rows_of, self._probabilities, 1 + count)[:, 0]
        rows = rows_of(positions)
        labels = rows.codes[SAMPLED_LABEL] == POSITIVE
        lengths = rows.cut - dataset.histories.offsets[rows.user]
        metrics = {"negatives": count} | click.report(labels, scores, rows.user, lengths)
        columns = {SAMPLED_LABEL: labels, "score": scores}
        return Measured(metrics, positions.repeat(1 + count), columns, rows.item)
