"""The one typed batch, and how it is built from rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys import stack
from recsys.data.distinct import distinct
from recsys.data.inputs import Feature, Inputs
from recsys.data.rows import Rows
from recsys.data.sources import Learned, Spans, Vectors
from recsys.data.store import POSITIVE, Array, Bags, Catalog, Histories

stack.load()

from torchrec import KeyedJaggedTensor  # noqa: E402

_FEW_OUTCOMES = 16  # listing all of them is cheaper than finding which occur


@dataclass(frozen=True)
class Batch:
    """A *slot* is an index into the batch's distinct items, each of which is looked up once."""

    item_ids: Array  # [U] ascending; stays on the host
    items: KeyedJaggedTensor  # a bag for each distinct item and part of an item's vector
    profile: KeyedJaggedTensor  # a bag for each row and user, candidate or context feature
    # A key for each source and a list for each history, which its rows share.
    slots: KeyedJaggedTensor  # int32
    times: KeyedJaggedTensor  # int64
    outcomes: KeyedJaggedTensor  # int32 rows of `outcome_codes`
    windows: dict[str, Tensor]  # source -> [2, R]: each row's start and stop in its values
    host_windows: dict[str, Array]  # the same, so that nothing waits for a GPU to tell a length
    sizes: dict[str, Tensor]  # source -> [N], where its entries are clusters
    measures: dict[str, Tensor]  # source -> [R, ...], where it gives any
    outcome_codes: Tensor  # [O, outcome columns] those that occur, and maybe more
    candidate: Tensor  # [R] slots
    shared: Tensor  # [M] slots of the items that every row is scored against
    now: Tensor  # [R] int64
    seen: Tensor  # [R] how many events precede the row
    host_seen: Array  # [R] the same
    noise: Tensor  # [R] int64
    labels: Tensor  # [R, labels] 0, 1, or NaN where there is none
    stage: str

    def __len__(self) -> int:
        return len(self.now)

    def to(self, device: torch.device) -> "Batch":
        return self.moved(lambda value: value.to(device, non_blocking=True))

    def moved(self, send: Callable[[Any], Any]) -> "Batch":
        """With `send` applied to each tensor and KeyedJaggedTensor."""

        def move(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: move(tensor) for key, tensor in value.items()}
            return send(value) if isinstance(value, Tensor | KeyedJaggedTensor) else value

        return replace(self, **{f.name: move(getattr(self, f.name)) for f in fields(self)})


class Batcher:
    """Reads rows' histories into batches. It holds the indexes over one set of histories."""

    def __init__(
        self,
        inputs: Inputs,
        histories: Histories,
        catalog: Catalog,
        learned: Mapping[str, Learned] | None = None,
    ) -> None:
        self.inputs, self.catalog = inputs, catalog
        codes = {feature.column: histories.codes[feature.column] for feature in inputs.outcomes}
        self.histories = replace(histories, codes=codes)  # as the sources see them
        self._kept = None
        if inputs.positive_only:
            self._kept = kept = np.flatnonzero(histories.codes[inputs.labels[0]] == POSITIVE)
            self.histories = Histories(
                kept.searchsorted(histories.offsets),
                histories.item[kept],
                histories.time[kept],
                {name: column[kept] for name, column in codes.items()},
            )
        self.learned: dict[str, Learned] = {}
        self._readers: dict[str, Any] = {}
        self.adopt(learned or {})

    def learn(self, vectors: Vectors, part: int = 0, parts: int = 1) -> dict[str, Learned]:
        """One part of what each source learns from the embeddings; see `Source.learn`."""
        given = self.histories, self.catalog, vectors, part, parts
        by_key = {source.key: source.learn(*given) for source in self.inputs.sources}
        return {key: learned for key, learned in by_key.items() if learned}

    def adopt(self, learned: Mapping[str, Learned]) -> None:
        """Read with what the sources have learned from now on."""
        self.learned.update(learned)
        self._readers = {key: read for key, read in self._readers.items() if key not in learned}

    def extend(self, unchanged: int, vectors: Vectors, earlier: "Batcher | None" = None) -> None:
        """Bring what was learned up to date, in a batcher that holds one user's whole history.

        It was learned from a history that began with the same `unchanged` events. The indexes
        of `earlier`, the batcher of that history, are then added to instead of built again.
        """
        if self._kept is not None:
            unchanged = int(self._kept.searchsorted(unchanged))
        self.adopt(
            {
                source.key: source.extend(learned, self.histories, unchanged, vectors)
                for source in self.inputs.sources
                if (learned := self.learned.get(source.key))
            }
        )
        for source in self.inputs.sources:
            if earlier and (reader := earlier._readers.get(source.key)):
                self._readers[source.key] = source.reopen(
                    reader,
                    self.histories,
                    self.catalog,
                    self.learned.get(source.key, {}),
                    unchanged,
                )

    @property
    def nbytes(self) -> int:
        """Of what it has made: indexes, and a copy of the positive events."""
        made = list(self._readers.values())
        if self._kept is not None:
            kept = self.histories
            made += [self._kept, kept.item, kept.time, *kept.codes.values()]
        return sum(getattr(each, "nbytes", 0) for each in made)

    def cost(self, lengths: Array) -> Array:
        """About how many entries the towers read for rows with histories of these lengths."""
        return sum((source.cost(lengths) for source in self.inputs.sources), np.zeros_like(lengths))

    def item_bags(self, item_ids: Array) -> KeyedJaggedTensor:
        return _bags({f.key: self._feature(f, item_ids) for f in self.inputs.item_parts})

    def __call__(self, rows: Rows) -> Batch:
        if self._kept is not None:
            rows = replace(rows, cut=self._kept.searchsorted(rows.cut))
        spans = dict(self._read(rows))
        item_ids, places = distinct(
            [rows.item, rows.shared, *(span.item for span in spans.values())], self.inputs.items
        )
        candidate, shared, slots = np.split(places, [len(rows), len(rows) + len(rows.shared)])
        outcome_codes, outcomes = self._outcomes(list(spans.values()))
        lengths = [span.lengths for span in spans.values()]
        labels = np.zeros((len(rows), len(self.inputs.labels)), np.float32)
        for i, name in enumerate(self.inputs.labels):
            labels[:, i] = np.array([np.nan, 0, 1])[rows.codes.get(name, 0)]
        windows = {key: np.stack([span.start, span.stop]) for key, span in spans.items()}
        seen = rows.cut - self.histories.offsets[rows.user]
        return Batch(
            item_ids=item_ids,
            items=self.item_bags(item_ids),
            profile=_bags({f.key: self._row_feature(f, rows) for f in self.inputs.profile}),
            slots=_jagged(list(spans), slots, lengths),
            times=_jagged(list(spans), _joined([span.time for span in spans.values()]), lengths),
            outcomes=_jagged(list(spans), outcomes, lengths),
            windows={key: torch.from_numpy(pair) for key, pair in windows.items()},
            host_windows=windows,
            sizes={key: torch.tensor(s.size) for key, s in spans.items() if s.size is not None},
            measures={
                k: torch.from_numpy(s.measures) for k, s in spans.items() if s.measures is not None
            },
            outcome_codes=torch.from_numpy(outcome_codes),
            candidate=torch.from_numpy(candidate).long(),
            shared=torch.from_numpy(shared).long(),
            now=torch.tensor(rows.time),
            seen=torch.from_numpy(seen),
            host_seen=seen,
            noise=torch.tensor(rows.noise),
            labels=torch.from_numpy(labels),
            stage=rows.stage,
        )

    def _read(self, rows: Rows) -> Iterator[tuple[str, Spans]]:
        for source in self.inputs.sources:
            if source.key not in self._readers:
                learned = self.learned.get(source.key, {})
                self._readers[source.key] = source.open(self.histories, self.catalog, learned)
            yield source.key, self._readers[source.key](rows)

    def _outcomes(self, spans: list[Spans]) -> tuple[Array, Array]:
        """Combinations [O, columns] of outcome codes, and each event's row there."""
        events = sum(len(span.item) for span in spans)
        if not (events and self.inputs.outcomes):
            return np.zeros((1, len(self.inputs.outcomes)), np.int64), np.zeros(events, np.int32)
        table, rows = np.zeros((1, 0), np.int64), np.zeros(0, np.int32)
        for feature in self.inputs.outcomes:
            codes = [span.codes[feature.column] for span in spans]
            if table.size:
                codes = [rows * np.int64(feature.size) + np.concatenate(codes)]
            if (possible := len(table) * feature.size) <= _FEW_OUTCOMES:
                values, rows = np.arange(possible), np.concatenate(codes, dtype=np.int32)
            else:
                values, rows = distinct(codes, possible)
            table = np.column_stack([table[values // feature.size], values % feature.size])
        return table, rows

    def _feature(self, feature: Feature, ids: Array) -> Bags:
        """Of items or of users. An id is its own row unless the catalogue gives it another."""
        known = self.catalog.items if feature.owner == "item" else self.catalog.users
        return known[feature.column].take(ids) if feature.column in known else Bags.of(ids)

    def _row_feature(self, feature: Feature, rows: Rows) -> Bags:
        if feature.owner == "event":
            return Bags.of(rows.codes.get(feature.column, np.zeros(len(rows), np.int32)))
        return self._feature(feature, rows.item if feature.owner == "item" else rows.user_id)


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate(arrays or [np.zeros(0, np.int64)], dtype=np.int64)


def _bags(by_key: Mapping[str, Bags]) -> KeyedJaggedTensor:
    values = _joined([bags.values for bags in by_key.values()])
    return _jagged(list(by_key), values, [np.diff(bags.offsets) for bags in by_key.values()])


def _jagged(keys: list[str], values: Array, lengths: list[Array]) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(
        keys=keys,
        values=torch.from_numpy(values),
        lengths=torch.from_numpy(_joined(lengths)),
        length_per_key=[int(each.sum()) for each in lengths],
    )
