"""TWIN-V2's history: older events as clusters, each shown as one virtual item.

A history is cut into blocks at fixed counts from its first event, and each is clustered alone. A
row sees a block as clusters only if all of it lies in the row's window, and every other event of
the window as a cluster of one. So no later event shapes what a row sees, and an appended event
changes no cluster.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recsys.data.rows import Rows
from recsys.data.sources import Learned, Reader, Source, Spans, Vectors
from recsys.data.store import (
    COMPLETION,
    COMPLETION_LEVELS,
    Array,
    Catalog,
    Histories,
    offsets_of,
    ranges,
)
from recsys.ops.cluster import Clustering, Split, cluster

LOOKUP = 1 << 18  # about the most items whose vectors are asked for at once

# What is learned: for each block, by user and then age, the arrays named here; and for each
# cluster, by block and then time, `size` and a virtual item in the columns of `_columns`.
_BY_BLOCK = ("user", "clusters", "cosine")


@dataclass(frozen=True)
class Clusters(Source):
    length: int  # how many events back it looks
    block: int  # events in a block
    newest: int  # events that a row always sees one by one
    gamma: int  # the most events in a cluster
    split: Split
    group_by: str | None  # the event column whose values no cluster mixes
    groups: int  # ranges that completion is cut into

    @property
    def key(self) -> str:
        return "_".join(["clusters", *map(str, vars(self).values())])

    def cost(self, lengths: Array) -> Array:
        lengths = np.minimum(lengths, self.length)
        return lengths - self._blocks(lengths) * (self.block - 2 * self.block // (self.gamma + 1))

    def learn(
        self, histories: Histories, catalog: Catalog, vectors: Vectors, part: int, parts: int
    ) -> Learned:
        user, starts = self._starts(histories)
        turns = max(1, -(-len(starts) // (parts * max(1, LOOKUP // self.block))))
        shares = np.array_split(np.arange(len(starts)), parts * turns)[part * turns :][:turns]
        return _join([self._cluster(histories, user[s], starts[s], vectors) for s in shares])

    def by_user(self, learned: Learned) -> Callable[[int], Learned]:
        ends = offsets_of(learned["clusters"])

        def share(user: int) -> Learned:
            wanted = np.array([user, user + 1], learned["user"].dtype)
            return _cut(learned, ends, *learned["user"].searchsorted(wanted))

        return share

    def extend(
        self, learned: Learned, histories: Histories, unchanged: int, vectors: Vectors
    ) -> Learned:
        user, starts = self._starts(histories)
        kept = min(len(learned["clusters"]), unchanged // self.block, len(starts))
        step = max(1, LOOKUP // self.block)
        new = [
            self._cluster(histories, user[i : i + step], starts[i : i + step], vectors)
            for i in range(kept, len(starts), step)
        ]
        old = _cut(learned, offsets_of(learned["clusters"]), 0, kept)
        return {**(_join([old, *new]) if new else old), "user": user}

    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        blocks = offsets_of(self._blocks(np.diff(histories.offsets)))  # each user's first
        ends = offsets_of(learned.get("clusters", np.zeros(0)))  # each block's first cluster
        if blocks[-1] != len(ends) - 1:
            raise RuntimeError("these histories have not been clustered: `learn` or `extend` first")
        events = _columns(histories)
        events["size"] = np.broadcast_to(np.int32(1), histories.item.shape)

        def read(rows: Rows) -> Spans:
            base = histories.offsets[rows.user]
            oldest = np.maximum(base, rows.cut - self.length)
            # A row sees blocks `first:last` as clusters. Rows of a group that agree share a piece.
            last = self._blocks(rows.cut - base)
            first = np.minimum(-((base - oldest) // self.block), last)
            group = np.repeat(np.arange(len(rows.groups) - 1), np.diff(rows.groups))
            bound = last.max() + 1
            _, row, piece = np.unique(
                (group * bound + first) * bound + last, return_index=True, return_inverse=True
            )
            low, high = oldest[row], rows.cut[row]
            np.minimum.at(low, piece, oldest)
            np.maximum.at(high, piece, rows.cut)

            # A piece is three runs: single events, clusters, single events.
            span = np.stack([first[row], last[row]])
            gap = np.where(span[0] < span[1], base[row] + span * self.block, low)
            clusters = ends[blocks[rows.user[row]] + span]
            runs = np.stack([[low, gap[0]], clusters, [gap[1], high]]).transpose(2, 0, 1)
            offsets = offsets_of((runs[..., 1] - runs[..., 0]).sum(1))
            copies = [
                (learned if i == 1 else events, slice(*run))
                for three in runs.tolist()
                for i, run in enumerate(three)
                if run[0] < run[1]
            ]
            joined = {
                name: np.concatenate([column[:0], *(table[name][run] for table, run in copies)])
                for name, column in events.items()
            }
            return Spans(
                item=joined["item"],
                time=joined["time"],
                codes={name: joined[f"code_{i}"] for i, name in enumerate(histories.codes)},
                lengths=np.diff(offsets[group[row].searchsorted(np.arange(len(rows.groups)))]),
                start=offsets[piece] + oldest - low[piece],
                stop=offsets[piece + 1] + rows.cut - high[piece],
                size=joined["size"],
            )

        return read

    def _blocks(self, lengths: Array) -> Array:
        return np.maximum(lengths - self.newest, 0) // self.block

    def _starts(self, histories: Histories) -> tuple[Array, Array]:
        """Each block's user and first position."""
        counts = self._blocks(np.diff(histories.offsets))
        user = np.repeat(np.arange(len(counts)), counts)
        return user, histories.offsets[user] + ranges(np.zeros_like(counts), counts) * self.block

    def _groups(self, histories: Histories, positions: Array) -> Array:
        if self.group_by is None:
            return np.zeros_like(positions)
        codes = histories.codes[self.group_by][positions].astype(np.int64)
        if self.group_by == COMPLETION:  # unknown, code 0, falls below the first range
            return (codes - 1) * self.groups // COMPLETION_LEVELS
        return codes

    def _cluster(
        self, histories: Histories, user: Array, starts: Array, vectors: Vectors
    ) -> Learned:
        groups = self._groups(histories, starts[:, None] + np.arange(self.block))
        order = groups.argsort(axis=1, kind="stable")
        begins = np.ones(groups.shape, bool)
        begins[:, 1:] = np.diff(np.take_along_axis(groups, order, 1)) != 0
        positions = (starts[:, None] + order).ravel()
        ids, slots = np.unique(histories.item[positions], return_inverse=True)
        segments = np.flatnonzero(np.append(begins, True))
        found = cluster(vectors(ids.astype(np.int64)), slots, segments, self.gamma, self.split)

        items, block = _virtual_items(histories, positions, found), found.bounds[:-1] // self.block
        by_time = np.lexsort((items["time"], block))
        cosine = np.bincount(block, found.cosine * items["size"], len(starts)) / self.block
        return {name: column[by_time] for name, column in items.items()} | {
            "user": user,
            "clusters": np.bincount(block, minlength=len(starts)),
            "cosine": cosine,
        }


def _columns(histories: Histories) -> dict[str, Array]:
    """By names that are safe in a checkpoint, whatever the log called them."""
    codes = {f"code_{i}": column for i, column in enumerate(histories.codes.values())}
    return {"item": histories.item, "time": histories.time, **codes}


def _virtual_items(histories: Histories, positions: Array, found: Clustering) -> dict[str, Array]:
    """The member nearest the centroid, with the cluster's mean time and completion."""
    members, size = positions[found.members], np.diff(found.bounds)
    items = {name: column[positions[found.nearest]] for name, column in _columns(histories).items()}

    def sums(values: Array) -> Array:
        return np.add.reduceat(values, found.bounds[:-1], dtype=np.int64)

    whole, rest = np.divmod(histories.time[members], np.repeat(size, size))  # no sum overflows
    items["time"] = sums(whole) + sums(rest) // size
    if COMPLETION in histories.codes:
        codes = histories.codes[COMPLETION][members]
        known = np.maximum(sums(codes != 0), 1)
        column = items[f"code_{list(histories.codes).index(COMPLETION)}"]
        column[:] = (sums(codes) + known // 2) // known
    return items | {"size": size.astype(np.int32)}


def _cut(learned: Learned, ends: Array, first: int, last: int) -> Learned:
    """Blocks `first:last`."""
    blocks, clusters = slice(first, last), slice(ends[first], ends[last])
    return {name: a[blocks if name in _BY_BLOCK else clusters] for name, a in learned.items()}


def _join(parts: list[Learned]) -> Learned:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
