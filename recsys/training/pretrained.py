"""Starting the item table at pretrained vectors."""

import torch
import torch.nn.functional as F

from recsys.data.nearest import pretrained
from recsys.errors import UserError
from recsys.training.engine import Engine

_BLOCK = 1 << 16  # rows at a time
_BARELY = 1e-30  # a moment that marks a row as trained, and that no step notices


def start_from_vectors(engine: Engine) -> None:
    """Rows not yet trained keep their vector's direction, even if training never meets them.

    A fixed orthogonal map fits the width, so that items added later land in the same space.
    """
    catalog, width = engine.dataset.catalog, engine.config.model.widths.item
    vectors = pretrained(catalog)
    if "item_id" in catalog.items:
        raise UserError("model.start_from_vectors needs a row for each item: no hashing or minimum")
    projection = torch.empty(vectors.shape[1], width)
    torch.nn.init.orthogonal_(projection, generator=torch.Generator().manual_seed(0))
    length = engine.config.model.init_scale * width**0.5
    for shard in (shard for shard in engine.tables.shards() if shard.table == "item_id"):
        for first in range(0, len(shard.rows), _BLOCK):
            block, ids = slice(first, first + _BLOCK), shard.rows[first : first + _BLOCK]
            given = torch.tensor(vectors[ids.start : ids.stop : ids.step])
            start = (length * F.normalize(given @ projection)).to(shard.weight.device)
            wanted = start.any(1) & (shard.moment[block] == 0)
            shard.weight[block][wanted] = start[wanted, shard.columns.start : shard.columns.stop]
            shard.moment[block][wanted] = _BARELY
