"""An item drawn at random for each event of a window: the negatives of DIEN's auxiliary loss."""

from dataclasses import dataclass, replace

import numpy as np

from recsys.data.rows import Rows
from recsys.data.sources import Learned, Reader, Recent, Spans
from recsys.data.store import Catalog, Histories
from recsys.ops.noise import keyed


@dataclass(frozen=True)
class Negatives(Recent):
    """`Recent`, position for position, with each event's item swapped for another."""

    items: int  # the size of the catalogue

    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        recent = super().open(histories, catalog, learned)

        def read(rows: Rows) -> Spans:
            spans = recent(rows)
            noise = np.repeat(rows.noise[rows.groups[:-1]], spans.lengths)
            step = keyed(noise, spans.time, spans.item) % max(1, self.items - 2)
            other = 1 + (spans.item + step) % max(1, self.items - 1)  # round the known ids
            return replace(spans, item=other.astype(spans.item.dtype))

        return read
