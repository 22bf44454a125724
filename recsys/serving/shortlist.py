"""A user's best items in a catalogue that is too large to rank whole.

A ranker is not an inner product, but for one request it is near one. So some items are ranked, a
query is fitted to their logits, and the items with the largest product with it are ranked next.
Among items new to the user, much of what is left is a liking for a category or an author.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from numba import prange
from torch import Tensor

from recsys.data.store import Array, Bags
from recsys.model.ranker import Output
from recsys.ops.compiling import compiled
from recsys.ops.kernels import parallel_kernel, threads
from recsys.serving.bundle import Bundle

_OWN, _RANDOM = 512, 192  # items ranked first: the user's most frequent, and a fixed sample
_ROUNDS, _EACH = 3, 384  # of fitting, and the items that each adds at least
_EACH_UNSEEN = 768  # with no repeats among them, the best are harder to find
_PAST = 20_000  # the newest events, in which items are counted
_RIDGE = 0.05
_PRIOR = 2  # items of no error that each feature value starts with
_BLOCK = 1 << 16  # items looked up at a time
_STRIDE = 64  # of the sample that the best items must beat

Rank = Callable[[Array], Iterator[Output]]  # the model on these candidates, for one request


class Catalogue:
    """An item's vector here joins all of the model's features that the candidate decides."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._tables, self.size = bundle.tables, bundle.dataset.schema.items
        inputs, known = bundle.model.inputs, bundle.dataset.catalog.items
        self._bags: dict[str, Bags | None] = {}  # None: an item's code is its row
        for feature in (*inputs.item_parts, *inputs.profile):
            if feature.owner == "item":
                self._bags[feature.key] = known.get(feature.column)
            elif feature.owner == "event" and feature.column in bundle.item_context:
                self._bags[feature.key] = Bags.of(bundle.item_context[feature.column])
        rng = np.random.default_rng(0)
        self._sample = 1 + rng.choice(self.size - 1, min(_RANDOM, self.size - 1), replace=False)

    def best(self, rank: Rank, past: Array, k: int, exclude_seen: bool) -> tuple[Array, Tensor]:
        """The `k` best items that it finds, the best first, and their logits [k, labels]."""
        allowed = np.ones(self.size, bool)
        allowed[0] = False
        if exclude_seen:
            allowed[past] = False
        each = max(_EACH_UNSEEN if exclude_seen else _EACH, k)
        if np.count_nonzero(allowed) <= _OWN + _RANDOM + _ROUNDS * each:
            items = np.flatnonzero(allowed)
            logits = self._logits(rank, items)
        elif self._bundle.model.next_item:  # it is an inner product, so this is exact
            query = next(rank(self._sample[:1])).query
            assert query is not None
            items = _largest((self._keys @ query[0]).numpy(), allowed, k)
            logits = self._logits(rank, items)
        else:
            items, logits = self._search(rank, past, allowed, each, exclude_seen)
        order = np.lexsort((items, -logits[:, 0].numpy()))
        order = order[allowed[items[order]]][:k]
        return items[order], logits[order]

    def _search(
        self, rank: Rank, past: Array, allowed: Array, each: int, unseen: bool
    ) -> tuple[Array, Tensor]:
        threads()
        seen, counts = np.unique(past[-_PAST:], return_counts=True)
        # Rankers favour repeats, which no item's own vector can tell of: [seen, 2]
        familiar = np.column_stack([np.ones(len(seen)), np.log1p(counts)]).astype(np.float32)
        items = np.union1d(seen[np.argsort(-counts, kind="stable")[:_OWN]], self._sample)
        logits, unranked = self._logits(rank, items), allowed.copy()
        for _ in range(_ROUNDS):
            unranked[items] = False
            own, known = (
                np.zeros((len(items), 2), np.float32),
                np.isin(items, seen, assume_unique=True),
            )
            own[known] = familiar[seen.searchsorted(items[known])]
            vectors = torch.cat([self._vectors(items), torch.from_numpy(own)], 1)
            query = _fit(vectors, logits[:, 0], torch.from_numpy(allowed[items]))
            products = self._products(query[:-2])
            products[seen] += familiar @ query[-2:].numpy()
            if unseen:
                self._correct(products, items, logits[:, 0].numpy())
            more = _largest(products, unranked, each)
            items, logits = np.r_[items, more], torch.cat([logits, self._logits(rank, more)])
        return items, logits

    def _correct(self, products: Array, items: Array, logits: Array) -> None:
        """Add to each item the fit's mean error on the ranked `items` that share its features."""
        logits = logits - (logits - products[items]).mean()
        for key, all_bags in self._bags.items():
            if all_bags is not None:
                bags, size = all_bags.take(items), len(self._tables.weights[key])
                errors = np.repeat(logits - products[items], np.diff(bags.offsets))
                sums, counts = (np.bincount(bags.values, each, size) for each in (errors, None))
                means = (sums / (counts + _PRIOR)).astype(np.float32)
                _add_sums(means, all_bags.offsets, all_bags.values, products)

    def _logits(self, rank: Rank, items: Array) -> Tensor:
        nothing = torch.empty(0, self._bundle.outputs)
        return torch.cat([nothing, *(output.logits for output in rank(items))])

    @cached_property
    def _keys(self) -> Tensor:
        """[items, D]"""
        bundle, keys = self._bundle, torch.empty(self.size, self._bundle.model.shapes.item)
        for part in np.array_split(np.arange(self.size), -(-self.size // _BLOCK)):
            keys[part] = bundle.model.item_keys(
                self._tables.look_up(bundle.batcher.item_bags(part))
            )
        return keys

    def _products(self, query: Tensor) -> Array:
        """[items]. Each table is read once, as it lies; no item's vector is ever joined."""
        products = np.zeros(self.size, np.float32)
        widths = [self._tables.weights[key].shape[1] for key in self._bags]
        for (key, bags), part in zip(self._bags.items(), query.split(widths), strict=True):
            weight, scale = self._tables.weights[key].numpy(), self._tables.scales.get(key)
            by_row = products if bags is None else np.zeros(len(weight), np.float32)
            _add_products(weight, None if scale is None else scale.numpy(), part.numpy(), by_row)
            if bags is not None:
                _add_sums(by_row, bags.offsets, bags.values, products)
        return products

    def _vectors(self, items: Array) -> Tensor:
        parts = []
        for key, all_bags in self._bags.items():
            bags = Bags.of(items) if all_bags is None else all_bags.take(items)
            ids, starts = torch.from_numpy(bags.values).long(), torch.from_numpy(bags.offsets[:-1])
            parts.append(self._tables.sums(key, ids, starts))
        return torch.cat(parts, 1)


def _largest(products: Array, allowed: Array, count: int) -> Array:
    """More than `count` items are allowed. A sample's best give a floor that few of them pass."""
    sample = products[::_STRIDE][allowed[::_STRIDE]]
    floor = np.partition(sample, -count)[-count] if len(sample) >= count else -np.inf
    items = np.flatnonzero(allowed & ~(products < floor))
    return np.sort(items[products[items].argpartition(-count)[-count:]])


def _fit(vectors: Tensor, logits: Tensor, wanted: Tensor) -> Tensor:
    """[n, D], [n], [n] -> [D] by ridge regression, in which the best wanted items count most."""
    places = 1 + logits.argsort(stable=True).argsort().double()
    weights = places.square() * torch.where(wanted, 1.0, 0.3)
    centred = vectors - weights @ vectors.double() / weights.sum()
    weighted = centred.T * weights
    gram = weighted @ centred
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-9)
    return torch.linalg.solve(gram, weighted @ logits.double()).float()


@compiled(parallel=True, fastmath={"reassoc", "contract"})
def _add_products(weight: Array, scale: Array | None, query: Array, out: Array) -> None:
    """Unlike torch's product of a matrix and a vector, it uses every core, and takes int8."""
    for i in prange(len(out)):
        total = np.float32(0)
        for j in range(len(query)):
            total += np.float32(weight[i, j]) * query[j]
        if scale is not None:
            total *= scale[i]
        out[i] += total


@parallel_kernel
def _add_sums(by_row: Array, offsets: Array, values: Array, out: Array) -> None:
    for i in prange(len(out)):
        start, stop = np.uint64(offsets[i]), np.uint64(offsets[i + 1])  # unsigned: no wrapping
        if stop - start == 1:  # as most are, and twice as quick without the loop
            out[i] += by_row[np.uint32(values[start])]
        else:
            for j in range(start, stop):
                out[i] += by_row[np.uint32(values[j])]
