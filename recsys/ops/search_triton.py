# mypy: allow-untyped-defs
"""The scan behind `search.top_k` in Triton, which never holds more than a block of scores.

A program takes a *tile*: a few rows with overlapping windows, whose heads fill its lanes. It scores
events newest first, and appends those above a lane's floor to that lane's list. When a list might
overflow, all are cut to their best K, which raises the floors. Lists stay in order of age, and
every score is the same chain of operations, so among equals the newest stay.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys.ops import Array, search_cpu
from recsys.ops.search_torch import take_turns

if TYPE_CHECKING:
    from recsys.ops.search import Bias

_LANES = tl.constexpr(16)
_BLOCK = tl.constexpr(128)  # events scored at once
_DEPTH = tl.constexpr(16)  # columns multiplied at once
_NOTHING = tl.constexpr(-(2**31))  # below every grade
_MOST_K = 768  # the lists must fit the registers


@triton.jit
def _grade(scores):
    """Integers in the order of the scores, with -0.0 equal to 0.0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _products(queries, keys, lane, used, slot, width: tl.constexpr):
    sums = tl.zeros((_LANES, _BLOCK), tl.float32)
    for first in range(0, width, _DEPTH):
        d = first + tl.arange(0, _DEPTH)
        real = used[:, None] & (d[None, :] < width)
        query = tl.load(queries + lane[:, None] * width + d[None, :], real, other=0.0)
        key = tl.load(keys + slot[None, :] * width + d[:, None], d[:, None] < width, other=0.0)
        sums = tl.dot(query, key, sums, input_precision="ieee")
    return sums


@triton.jit
def _bucket(age, edges, count: tl.constexpr, steps: tl.constexpr):
    """How many of the ascending edges are at most `age`."""
    bucket = tl.zeros(age.shape, tl.int32)
    for step in tl.static_range(steps):
        trial = bucket + (1 << (steps - 1 - step))
        edge = tl.load(edges + tl.minimum(trial, count) - 1)
        bucket = tl.where((trial <= count) & (edge <= age), trial, bucket)
    return bucket


@triton.jit
def _append(grades, positions, held, grade, position, passed):
    """Put what passed behind the `held` entries of each list, and return the new lengths."""
    ones = passed.to(tl.int32)
    place = held[:, None] + tl.cumsum(ones, 1) - 1
    tl.store(grades[:, None] + place, grade, passed)
    tl.store(positions[:, None] + place, position, passed)
    return held + tl.sum(ones, 1)


@triton.jit
def _cut(grades, positions, held, k, room: tl.constexpr):
    """Keep each list's best `k`; return the lengths, and the grades that a newcomer must exceed."""
    place = tl.arange(0, room)[None, :]
    real = place < held[:, None]
    tl.debug_barrier()  # other threads of this program wrote the lists
    grade = tl.load(grades[:, None] + place, real, other=_NOTHING)
    position = tl.load(positions[:, None] + place, real, other=0)
    tl.debug_barrier()  # and will now overwrite them
    # The k-th grade, bit by bit from the sign down.
    floor = tl.where(tl.sum((grade >= 0).to(tl.int32), 1) >= k, 0, _NOTHING).to(tl.int32)
    for bit in range(31):
        trial = floor | (1 << (30 - bit))
        floor = tl.where(tl.sum((grade >= trial[:, None]).to(tl.int32), 1) >= k, trial, floor)
    above, tied = grade > floor[:, None], real & (grade == floor[:, None])
    left = k - tl.sum(above.to(tl.int32), 1)
    kept = above | (tied & (tl.cumsum(tied.to(tl.int32), 1) <= left[:, None]))
    held = _append(grades, positions, tl.zeros_like(held), grade, position, kept)
    tl.debug_barrier()
    return held, floor


@triton.jit(do_not_specialize=["k"])
def _scan(
    queries, keys, slots, start, stop, tiles, grades, positions, k,
    now, times, edges, by_age, outcomes, by_outcome, by_event,
    heads: tl.constexpr, width: tl.constexpr, room: tl.constexpr,
    edge_count: tl.constexpr, edge_steps: tl.constexpr,
):  # fmt: skip
    tile = tiles + 4 * tl.program_id(0)
    low, high = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    lane = tl.load(tile) * heads + tl.arange(0, _LANES)
    row, head = lane // heads, lane % heads
    used = row < tl.load(tile + 1)
    oldest = tl.load(start + row, used, other=0).to(tl.int32)
    end = tl.load(stop + row, used, other=0).to(tl.int32)
    grades, positions = grades + lane * room, positions + lane * room
    held, floor = tl.zeros((_LANES,), tl.int32), tl.full((_LANES,), _NOTHING, tl.int32)

    for back in range(0, high - low, _BLOCK):
        position = high - 1 - back - tl.arange(0, _BLOCK)
        event = tl.maximum(position, low)
        scores = _products(queries, keys, lane, used, tl.load(slots + event).to(tl.int64), width)
        if by_age is not None:
            age = tl.load(now + row, used, other=0)[:, None] - tl.load(times + event)[None, :]
            bucket = _bucket(age, edges, edge_count, edge_steps)
            scores += tl.load(by_age + bucket * heads + head[:, None])
            outcome = tl.load(outcomes + event)
            scores += tl.load(by_outcome + outcome[None, :] * heads + head[:, None])
        if by_event is not None:
            scores += tl.load(by_event + event)[None, :]
        grade = _grade(scores)
        inside = (position[None, :] >= oldest[:, None]) & (position[None, :] < end[:, None])
        passed = inside & (grade > floor[:, None])
        held = _append(grades, positions, held, grade, position[None, :], passed)
        if (tl.max(held, 0) > room - _BLOCK) | (back + _BLOCK >= high - low):
            held, floor = _cut(grades, positions, held, k, room)


def serves(heads: int, k: int) -> bool:
    return heads <= _LANES.value and k <= _MOST_K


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
    (rows, heads, width), k = queries.shape, found.shape[1]
    tiles = torch.from_numpy(search_cpu.tiles(windows[0], windows[1], k, _LANES.value // heads))
    room = triton.next_power_of_2(k + 2 * _BLOCK.value)
    grades, positions = found.new_empty(2, rows, heads, room, dtype=torch.int32)
    # Rows that are not searched go through the merge too, which needs K distinct events.
    positions[..., :k] = torch.arange(k, device=found.device)
    scan = [queries.float(), keys.float(), slots, start, stop]
    terms: list[Tensor | None] = [None] * 7
    if bias is not None:
        by_age, by_outcome = bias.by_age.float(), bias.by_outcome.float()
        by_event = None if bias.by_event is None else bias.by_event.float()
        terms = [bias.now, bias.times, bias.edges, by_age, bias.outcomes, by_outcome, by_event]
    edges = 0 if bias is None else len(bias.edges)
    _scan[(len(tiles),)](
        *(tensor.contiguous() for tensor in scan),
        *(tiles.to(found.device, non_blocking=True), grades, positions, k),
        *(None if tensor is None else tensor.contiguous() for tensor in terms),
        *(heads, width, room, edges, edges.bit_length()),
        num_warps=8,
        num_stages=1,  # no load may be moved ahead of a barrier
    )
    chosen = take_turns(grades[..., :k], positions[..., :k])
    found.copy_(torch.where((stop - start > k)[:, None], chosen, found))
