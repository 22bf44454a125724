"""An item drawn at random for each event of a window: the negatives of DIEN's auxiliary loss."""

from dataclasses import dataclass, replace

import numpy as np

from recsys.data.rows import Rows
from recsys.data.sources import Learned, Reader, Recent, Spans
from recsys.data.store import Catalog, Histories
from recsys.ops.noise import keyed


@dataclass(frozen=True)
class Negatives(Recent):
    """`Recent`, position for position, with each event's item swapped for another.

    The others are the rows' `shared` items, which are of the training period. Scoring has none,
    and needs no draws.
    """

    draws_items = True

    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        recent = super().open(histories, catalog, learned)

        def read(rows: Rows) -> Spans:
            spans, pool = recent(rows), rows.shared
            if not len(pool):
                return spans
            noise = np.repeat(rows.noise[rows.groups[:-1]], spans.lengths)
            pick = keyed(noise, spans.time, spans.item) % len(pool)
            pick += pool[pick] == spans.item
            return replace(spans, item=pool.take(pick, mode="wrap").astype(spans.item.dtype))

        return read
