"""Predicting the next item: of every row, or on a log with labels of the positive ones."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from recsys.data.draws import Pairs, rivals, seen_items
from recsys.data.rows import Rows
from recsys.data.sampler import history_lengths, rows_at
from recsys.data.store import Array
from recsys.evaluation import ranking
from recsys.model.ranker import Output
from recsys.training.tasks.base import Measured, Task

_ROWS = 8192  # that a rank holds the queries of at a time
_RIVALS = 1 << 20  # and the sampled items


class NextItemTask(Task):
    monitor = "ndcg@10"
    metrics = ranking.METRICS

    @property
    def steps_per_epoch(self) -> int:
        return self._next_items.steps_per_epoch

    def _main_rows(self, step: int) -> Rows:
        return self._next_item_rows(step)

    def measure(
        self, positions: Array, *, negatives: int | None = None, predict: bool = False
    ) -> Measured:
        if not predict:
            positions = positions[self._positive(positions)]
        block = self._engine.world.size * min(_ROWS, _RIVALS // (negatives or 1))
        found = np.zeros((3, len(positions)))
        for first in range(0, len(positions), block):
            found[:, first : first + block] = self._rank(
                positions[first : first + block], negatives
            )
        scores, (above, tied) = found[0].astype(np.float32), found[1:].astype(np.int64)

        labels = self._positive(positions)
        lengths = history_lengths(self._dataset, positions[labels])
        report = ranking.report(ranking.Places(above[labels], tied[labels]), lengths)
        protocol = {"negatives": negatives or "all", "seen_left_out": self._dataset.leave_one_out}
        places = ranking.Places(above, tied)
        columns = {"label": labels, "score": scores, "rank": places.rank}
        return Measured(protocol | report, positions, columns, places=places)

    @torch.no_grad()
    def _rank(self, positions: Array, negatives: int | None) -> Array:
        """[3, R]: each row's score, and how many items beat it and tie with it."""
        dataset, world, items = self._dataset, self._engine.world, self._dataset.schema.items
        scored = self._score(positions, partial(rows_at, dataset), _score_and_query)
        mine = np.array_split(np.arange(len(positions)), world.size)[world.rank]
        rows, queries = rows_at(dataset, positions[mine]), torch.tensor(scored[mine, 1:])
        queries = queries.to(world.device)
        # The papers never recommend an item twice. On a log by time, repeats are part of the task.
        seen = Pairs(*np.zeros((2, 0), np.int64))
        if dataset.leave_one_out:
            seen = seen_items(rows, dataset.histories, items)
        if negatives:
            sampled = rivals(rows, seen, items, negatives)
            places = ranking.among(queries, rows.item, self._keys, sampled)
        else:
            places = ranking.among_all(queries, rows.item, self._keys, items, seen)
        return np.vstack([scored[:, 0], np.hstack(world.gather([places.above, places.tied]))])

    def _keys(self, item_ids: Array) -> Tensor:
        return self._engine.model.item_keys(self._engine.item_vectors(item_ids))


def _score_and_query(output: Output) -> Tensor:
    assert output.query is not None
    return torch.cat([output.logits, output.query], 1)
