"""Search by pretrained item vectors, which need no table and so are searched on the host."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from recsys.data.distinct import distinct
from recsys.data.matching import spans_of
from recsys.data.rows import Rows
from recsys.data.sources import Learned, Reader, Recent, Source, Spans
from recsys.data.store import Array, Catalog, Histories
from recsys.errors import UserError
from recsys.ops.search import top_k


@dataclass(frozen=True)
class Nearest(Source):
    """The `k` events of a window whose items have the greatest cosine with the candidate."""

    window: Recent
    k: int

    @property
    def key(self) -> str:
        return f"nearest_{self.k}_{self.window.length}"

    def cost(self, lengths: Array) -> Array:
        return self.window.cost(lengths)

    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        vectors, read_window = pretrained(catalog), self.window.open(histories, catalog, learned)

        def read(rows: Rows) -> Spans:
            window = read_window(rows)
            ids, places = distinct([rows.item, window.item], len(vectors))
            candidates, slots = np.split(places, [len(rows)])
            keys = F.normalize(torch.from_numpy(vectors[ids]))
            events, start, stop = map(torch.from_numpy, (slots, window.start, window.stop))
            found = top_k(keys[candidates, None], keys, events, start, stop, self.k).numpy()
            held = replace(histories, item=window.item, time=window.time, codes=window.codes)
            return spans_of(held, found, rows.groups)

        return read


def pretrained(catalog: Catalog) -> Array:
    if catalog.vectors is None:
        raise UserError(
            "the dataset has no pretrained vectors: prepare it with --item-vectors FILE"
        )
    return catalog.vectors
