"""Exact top-K search of each row's window of events, without gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.ops import search_cpu
from recsys.ops.simd import LANES, compiled, threads

_MOST_SCORES = 1 << 25  # held at once by the torch path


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
) -> Tensor:
    """The positions [R, at most k] of each row's best events in `start:stop`, then padding.

    Each head ranks by score, the later position first among equals. The heads take turns to add
    their next event until `k` distinct ones are held. A window of at most `k` comes back whole,
    in its own order. Neighbouring rows whose windows overlap share the work.
    """
    longest = int((stop - start).max())
    found = window_positions(start, stop, max(1, min(k, longest)))
    if longest > k:
        fast = compiled(keys) and queries.shape[1] <= LANES
        search = _search_compiled if fast else _search_torch
        with torch.autocast(keys.device.type, enabled=False):  # coarser scores would tie
            search(queries.to(keys.dtype), keys, slots, start, stop, bias, found)
    return found


def _search_compiled(
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
    start: Tensor,
    stop: Tensor,
    bias: Bias | None,
    found: Tensor,
) -> None:
    if bias is None:
        none = torch.zeros(0, dtype=torch.int64)
        zero = torch.zeros(1, queries.shape[1])
        bias = Bias(none, none, none, zero, none, zero)
    by_event = torch.zeros(0) if bias.by_event is None else bias.by_event
    scan = (queries, keys, slots.int(), start, stop)
    by_age, by_outcome, outcomes = bias.by_age.float(), bias.by_outcome.float(), bias.outcomes.int()
    terms = (bias.now, bias.times, bias.edges, by_age, outcomes, by_outcome, by_event.float())
    tiles = search_cpu.tiles(start.numpy(), stop.numpy(), found.shape[1], LANES // queries.shape[1])
    search_cpu.search(
        search_cpu.Scan(*(tensor.detach().contiguous().numpy() for tensor in scan)),
        search_cpu.Terms(*(tensor.detach().contiguous().numpy() for tensor in terms)),
        tiles,
        found.numpy(),
        threads(),
    )


def _search_torch(
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
    start: Tensor,
    stop: Tensor,
    bias: Bias | None,
    found: Tensor,
) -> None:
    heads, k = queries.shape[1], found.shape[1]
    starts, stops = start.cpu().numpy(), stop.cpu().numpy()
    most_rows = max(1, _MOST_SCORES // (heads * int((stops - starts).max())))
    for first, last, low, high in search_cpu.tiles(starts, stops, k, most_rows).tolist():
        rows, events = slice(first, last), slice(low, high)
        # One product for each distinct item, so that its repeats tie exactly.
        distinct, slot = slots[events].unique(return_inverse=True)
        scores = (queries[rows] @ keys[distinct].T)[..., slot]  # [rows, H, events]
        if bias is not None:
            age = bias.now[rows, None] - bias.times[events]
            scores += bias.by_age[torch.bucketize(age, bias.edges, right=True)].mT
            scores += bias.by_outcome[bias.outcomes[events]].T
            if bias.by_event is not None:
                scores += bias.by_event[events]
        position = torch.arange(low, high, device=scores.device)
        outside = (position < start[rows, None]) | (position >= stop[rows, None])
        scores.masked_fill_(outside[:, None], -torch.inf)
        ranking = scores.flip(-1).argsort(dim=-1, descending=True, stable=True)[..., :k]
        turns = ranking.mT.flatten(1)  # [rows, k * H], counted back from the newest
        turn = torch.arange(turns.shape[1], device=turns.device).expand_as(turns)
        first_turn = torch.full_like(outside, turns.shape[1], dtype=torch.int64)
        first_turn.scatter_reduce_(1, turns, turn, "amin")
        found[rows] = high - 1 - first_turn.topk(k, largest=False).indices
