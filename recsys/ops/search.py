"""Exact top-K search of each row's window of events, without gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.ops import Array, search_cpu, search_torch
from recsys.ops.blocks_cpu import Terms
from recsys.ops.coarse_cpu import coarse
from recsys.ops.indexed import check_rows
from recsys.ops.kernels import arrays, threads
from recsys.ops.paths import path_of
from recsys.ops.simd import LANES


@dataclass(frozen=True)
class Bias:
    """What is added to an event's score whatever the query: by its age, outcome and itself."""

    now: Tensor  # [R] int64
    times: Tensor  # [N] int64, ascending wherever windows cover them
    edges: Tensor  # [B - 1] int64: the age at which each bucket but the first begins
    by_age: Tensor  # [B, H]
    outcomes: Tensor  # [N] rows of `by_outcome`
    by_outcome: Tensor  # [O, H]
    by_event: Tensor | None = None  # [N]


def window_positions(start: Tensor, stop: Tensor, width: int) -> Tensor:
    """[R], [R] -> [R, width]: `start:stop`, then padding."""
    positions = start[:, None] + torch.arange(width, device=start.device)
    return positions.masked_fill_(positions >= stop[:, None], -1)


@torch.no_grad()
def top_k(
    queries: Tensor,  # [R, H, D]
    keys: Tensor,  # [U, D]
    slots: Tensor,  # [N] each event's row of `keys`
    start: Tensor,  # [R]
    stop: Tensor,  # [R]
    k: int,
    bias: Bias | None = None,
    windows: Array | None = None,  # [2, R] `start` and `stop` on the host; saves a wait on a GPU
) -> Tensor:
    """The positions [R, at most k] of each row's best events in `start:stop`, then padding.

    Each head ranks by score, the later position first among equals. The heads take turns to add
    their next event until `k` distinct ones are held. A window of at most `k` comes back whole,
    in its own order. Neighbouring rows whose windows overlap share the work. An event whose
    score is not finite may be left out.
    """
    if windows is None:
        windows = torch.stack([start, stop]).cpu().numpy()
    longest = int((windows[1] - windows[0]).max())
    found = window_positions(start, stop, max(1, min(k, longest)))
    if longest > k:
        search = _search_for(keys, queries.shape[1], k)
        with torch.autocast(keys.device.type, enabled=False):  # coarser scores would tie
            search(queries.to(keys.dtype), keys, slots, start, stop, bias, windows, found)
    return found


def _search_for(keys: Tensor, heads: int, k: int) -> Callable[..., None]:
    path = path_of(keys)
    if path == "triton":
        from recsys.ops import search_triton

        if search_triton.serves(heads, k):
            return search_triton.search
    return _search_compiled if path == "numba" and heads <= LANES else search_torch.search


def _search_compiled(
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
    start: Tensor,
    stop: Tensor,
    bias: Bias | None,
    windows: Array,
    found: Tensor,
) -> None:
    check_rows(keys, slots)
    if (len(queries), *queries.shape[2:]) != (len(start), keys.shape[1]):
        raise ValueError(f"{len(start)} windows, queries {queries.shape}, keys {keys.shape}")
    if bias is None:
        none = torch.zeros(0, dtype=torch.int64)
        zero = torch.zeros(1, queries.shape[1])
        bias = Bias(none, none, none, zero, none, zero)
    by_event = torch.zeros(0) if bias.by_event is None else bias.by_event
    by_age, by_outcome, outcomes = bias.by_age.float(), bias.by_outcome.float(), bias.outcomes.int()
    terms = (bias.now, bias.times, bias.edges, by_age, outcomes, by_outcome, by_event.float())
    tiles = search_cpu.tiles(windows[0], windows[1], found.shape[1], LANES // queries.shape[1])
    of_queries, of_keys = arrays(queries.flatten(0, 1), keys)
    search_cpu.search(
        coarse(of_queries, signed=True),
        coarse(of_keys, signed=False),
        tuple(arrays(slots.int(), start, stop)),
        Terms(*arrays(*terms)),
        tiles,
        found.numpy(),
        threads(),
    )
