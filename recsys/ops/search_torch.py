"""The scan behind `search.top_k` in torch, which never waits for the device.

A *tile* is a few rows with overlapping windows. Tiles of like length go through one batched
product together, so the loop is over parts of bounded memory and not over users.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from recsys.ops import Array, search_cpu
from recsys.ops.kernels import send

if TYPE_CHECKING:
    from recsys.ops.search import Bias

_MOST_NUMBERS = 1 << 26  # scores and gathered keys of a part
_MOST_ROWS = 32  # of a tile


def search(
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
    start: Tensor,
    stop: Tensor,
    bias: "Bias | None",
    windows: Array,
    found: Tensor,
) -> None:
    (_, heads, width), k = queries.shape, found.shape[1]
    most_rows = _MOST_NUMBERS // (heads * int((windows[1] - windows[0]).max()))
    tiles = search_cpu.tiles(windows[0], windows[1], k, min(max(1, most_rows), _MOST_ROWS))
    tiles = tiles[np.argsort(tiles[:, 2] - tiles[:, 3], kind="stable")]  # the longest first
    counts, spans = tiles[:, 1] - tiles[:, 0], tiles[:, 3] - tiles[:, 2]
    on_device = send(tiles, keys.device)
    for part in _parts(counts * heads, spans, width):
        first, last, low, high = on_device[part].T[..., None]  # [G, 1]
        tile = torch.repeat_interleave((last - first)[:, 0], output_size=int(counts[part].sum()))
        place = _count(len(tile), keys) - torch.searchsorted(tile, tile)
        rows = first[tile, 0] + place  # [r]
        events = high - 1 - _count(spans[part.start], keys)  # [G, S] the newest first
        positions, events = events[tile], events.maximum(low)

        padded = (first + _count(counts[part].max(), keys)).minimum(last - 1)  # [G, M] rows
        products, column = _products(queries[padded], keys, slots[events])
        scores = products[tile, place].gather(2, column[tile, None].expand(-1, heads, -1))
        del products
        if bias is not None:
            _add_bias(scores, bias, rows, events, tile)
        outside = (positions < start[rows, None]) | (positions >= stop[rows, None])
        scores.masked_fill_(outside[:, None], -torch.inf)  # [r, H, S]
        best = _best(scores, k)
        chosen = take_turns(scores.gather(2, best), best)
        # Only scores that are not finite can let in an event from outside.
        found[rows] = positions.masked_fill_(outside, -1).gather(1, chosen)


def take_turns(scores: Tensor, events: Tensor) -> Tensor:
    """Each head's best events [R, H, K], the newest first -> [R, K] by `top_k`'s merge."""
    turns = events.gather(2, scores.argsort(dim=2, descending=True, stable=True)).mT.flatten(1)
    grouped, turn = turns.sort(dim=1, stable=True)
    leads = grouped.diff(dim=1, prepend=grouped[:, :1] - 1) != 0
    held = torch.empty_like(leads).scatter_(1, turn, leads).cumsum(1)
    wanted = (1 + _count(events.shape[2], events)).repeat(len(events), 1)
    return turns.gather(1, torch.searchsorted(held, wanted))


def _parts(lanes: Array, spans: Array, width: int) -> Iterator[slice]:
    """Runs of tiles that fit the memory when padded to the first, which is the longest."""
    first = 0
    while first < len(spans):
        each = (np.maximum.accumulate(lanes[first:]) + width) * spans[first]
        count = max(1, int((each * np.arange(1, len(each) + 1) <= _MOST_NUMBERS).sum()))
        yield slice(first, first + count)
        first += count


def _products(queries: Tensor, keys: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """[G, M, H, D], [U, D], [G, S] -> products [G, M, H, S] and each event's column [G, S].

    All repeats of an item read one column, so they tie exactly however the product rounds.
    """
    ascending = slots.sort(dim=1).values
    products = queries.flatten(1, 2) @ keys[ascending].mT
    return products.unflatten(1, queries.shape[1:3]), torch.searchsorted(ascending, slots)


def _add_bias(scores: Tensor, bias: "Bias", rows: Tensor, events: Tensor, tile: Tensor) -> None:
    age = bias.now[rows, None] - bias.times[events][tile]
    scores += bias.by_age[torch.bucketize(age, bias.edges, right=True)].mT
    scores += bias.by_outcome[bias.outcomes[events]].mT[tile]
    if bias.by_event is not None:
        scores += bias.by_event[events][tile, None]


def _best(scores: Tensor, k: int) -> Tensor:
    """[..., S] -> [..., k] ascending: the best columns, the earlier ones among equals."""
    values, columns = scores.topk(k)
    least = values[..., -1:]
    # `topk` took any of those that tie for the last places: put the earliest there.
    nth = (values == least).cumsum(-1, dtype=torch.int32)
    earliest = torch.searchsorted((scores == least).cumsum(-1, dtype=torch.int32), nth)
    return torch.where(nth > 0, earliest, columns).sort().values


def _count(count: int, like: Tensor) -> Tensor:
    return torch.arange(int(count), device=like.device)
