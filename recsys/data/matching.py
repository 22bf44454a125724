"""Hard search: the newest events that share a key with the candidate, read from an index."""

from dataclasses import dataclass

import numpy as np

from recsys.data.rows import Rows, search_ranges
from recsys.data.sources import Learned, Reader, Source, Spans
from recsys.data.store import Array, Bags, Catalog, Histories, offsets_of
from recsys.ops.kernels import kernel

_PLACE_BITS = 32  # an index entry is `key << 32 | place in the user's history`


def item_keys(column: str, catalog: Catalog, items: Array) -> Bags:
    """An item is its own key, even where the catalogue has it share a row of the table."""
    return Bags.of(items) if column == "item_id" else catalog.items[column].take(items)


def spans_of(histories: Histories, found: Array, groups: Array) -> Spans:
    """Each row's own events, from their positions [R, K] in any order and -1 for none."""
    found = np.sort(found)
    real = found >= 0
    ends = offsets_of(real.sum(1))
    return Spans.at(histories, found[real], np.diff(ends[groups]), ends[:-1], ends[1:])


@dataclass(frozen=True)
class Matching(Source):
    """Levels go finest first; each adds at most its cap of events that no earlier one took."""

    levels: tuple[tuple[str, int], ...]  # (item column or `item_id`, cap)
    length: int  # how many events back it looks

    @property
    def key(self) -> str:
        return "_".join(["matching", *(f"{c}_{cap}" for c, cap in self.levels), str(self.length)])

    def cost(self, lengths: Array) -> Array:
        return np.minimum(lengths, sum(cap for _, cap in self.levels))

    def keys_of(self, column: str, catalog: Catalog, learned: Learned, items: Array) -> Bags:
        return item_keys(column, catalog, items)

    def open(self, histories: Histories, catalog: Catalog, learned: Learned) -> Reader:
        indexes = [self._index(column, histories, catalog, learned) for column, _ in self.levels]
        return _Reader(self, histories, catalog, learned, indexes)

    def reopen(
        self,
        earlier: Reader,
        histories: Histories,
        catalog: Catalog,
        learned: Learned,
        unchanged: int,
    ) -> Reader:
        assert isinstance(earlier, _Reader)
        rest = histories.item[unchanged:], histories.time[unchanged:]
        later, indexes = Histories(np.array([0, len(rest[0])]), *rest), []
        for (column, _), (_, entries) in zip(self.levels, earlier.indexes, strict=True):
            if unchanged < len(earlier.histories.item):
                entries = entries[entries & ((1 << _PLACE_BITS) - 1) < unchanged]
            new = self._index(column, later, catalog, learned)[1] + unchanged
            entries = np.insert(entries, entries.searchsorted(new), new)
            indexes.append((np.where(histories.offsets, len(entries), 0), entries))
        return _Reader(self, histories, catalog, learned, indexes)

    def _index(
        self, column: str, histories: Histories, catalog: Catalog, learned: Learned
    ) -> tuple[Array, Array]:
        """Each user's bounds [users + 1] in the entries, which are sorted within a user."""
        offsets, lengths, entries = histories.offsets, [], []
        # A few million events at a time, so that the index is all that grows with the log.
        firsts = np.unique([0, *offsets.searchsorted(np.arange(0, offsets[-1], 1 << 22))])
        for first, last in zip(firsts, [*firsts[1:], len(offsets) - 1], strict=True):
            local = offsets[first : last + 1] - offsets[first]
            items = histories.item[offsets[first] : offsets[last]]
            keys = self.keys_of(column, catalog, learned, items)
            user = np.repeat(np.arange(last - first), np.diff(local))
            place = np.repeat(np.arange(len(items)) - local[user], np.diff(keys.offsets))
            chunk = keys.values.astype(np.int64) << _PLACE_BITS | place
            bounds = keys.offsets[local]
            for u in np.flatnonzero(np.diff(bounds) > 1):
                chunk[bounds[u] : bounds[u + 1]].sort()
            lengths.append(np.diff(bounds))
            entries.append(chunk)
        return offsets_of(np.concatenate(lengths)), np.concatenate(entries)


@dataclass(frozen=True)
class _Reader:
    source: Matching
    histories: Histories
    catalog: Catalog
    learned: Learned
    indexes: list[tuple[Array, Array]]  # by level; see `Matching._index`

    @property
    def nbytes(self) -> int:
        return sum(entries.nbytes for _, entries in self.indexes)

    def __call__(self, rows: Rows) -> Spans:
        source, histories = self.source, self.histories
        base = histories.offsets[rows.user]
        cut = rows.cut - base
        oldest = np.maximum(cut - source.length, 0)
        found = np.full((len(rows), sum(cap for _, cap in source.levels)), -1, np.int64)
        counts = np.zeros(len(rows), np.int64)
        for (column, cap), (bounds, entries) in zip(source.levels, self.indexes, strict=True):
            wanted = source.keys_of(column, self.catalog, self.learned, rows.item)
            row = np.repeat(np.arange(len(rows)), np.diff(wanted.offsets))  # of each key
            key, user = wanted.values.astype(np.int64) << _PLACE_BITS, rows.user[row]
            low, high = (
                search_ranges(entries, bounds[user], bounds[user + 1], key | place[row])
                for place in (oldest, cut)
            )
            _add_newest(entries, wanted.offsets, low, high, cap, found, counts)
        return spans_of(histories, np.where(found < 0, -1, found + base[:, None]), rows.groups)


@kernel
def _add_newest(
    entries: Array, keys: Array, low: Array, high: Array, cap: int, found: Array, counts: Array
) -> None:
    """Merge each row's ranges `low:high`, one a key, from their newest ends."""
    mask = (1 << _PLACE_BITS) - 1
    for r in range(len(counts)):
        earlier = counts[r]
        while counts[r] < earlier + cap:
            newest = -1
            for key in range(keys[r], keys[r + 1]):
                if high[key] > low[key]:
                    newest = max(newest, entries[high[key] - 1] & mask)
            if newest < 0:
                break
            for key in range(keys[r], keys[r + 1]):
                if high[key] > low[key] and entries[high[key] - 1] & mask == newest:
                    high[key] -= 1
            taken = 0
            for i in range(earlier):
                taken += found[r, i] == newest
            if not taken:
                found[r, counts[r]] = newest
                counts[r] += 1
