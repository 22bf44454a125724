"""Now and then, a search is judged against attention over all that it chose from."""

import math
import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np
import torch

from recsys.data.batch import Batcher
from recsys.data.rows import Rows
from recsys.evaluation.diagnostics import search_quality
from recsys.serving.bundle import Bundle
from recsys.serving.metrics import Metrics

EVERY = 10.0  # seconds between samples
_MOST_ENTRIES = 50_000  # that are attended over; a longer window is not sampled


class Coverage:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._next, self._rng = bundle, 0.0, np.random.default_rng(0)
        named = zip(bundle.model.names, bundle.model.towers, strict=True)
        self._towers: dict = {name: tower for name, tower in named if tower.searched}

    def sample(
        self, metrics: Metrics, batcher: Batcher, count: int, row: Callable[[int], Rows]
    ) -> None:
        """If it is time, judge one of a request's `count` rows. `batcher` is of its user alone."""
        if not (self._towers and count) or time.monotonic() < self._next:
            return
        length = np.diff(batcher.histories.offsets)
        towers = {
            name: tower
            for name, tower in self._towers.items()
            if 0 < tower.searched.cost(length)[0] <= _MOST_ENTRIES
        }
        if not towers:
            return
        self._next, wider = time.monotonic() + EVERY, copy(batcher)
        sources = (*batcher.inputs.sources, *(tower.searched for tower in towers.values()))
        wider.inputs = replace(batcher.inputs, sources=tuple(dict.fromkeys(sources)))
        with torch.inference_mode():
            batch = wider(row(int(self._rng.integers(count))))
            context = self._bundle.model.context(batch, self._bundle.tables.embed(batch))
            for name, tower in towers.items():
                full = tower.opened(context.history(tower.searched))
                quality = search_quality(tower(context).attention, full.attention)
                for of, measure in (("top_events", "recall"), ("weight", "weight")):
                    if not math.isnan(share := float(quality[measure][0])):
                        metrics.coverage.labels(name, of).observe(share)
