"""One version of a prepared log, memory-mapped."""

import os
import shutil
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from recsys.data import views
from recsys.data.codec import Codec, Ids
from recsys.data.codec.features import Buckets, Encoder
from recsys.data.codec.vocabulary import PARTS, Vocabulary, pack
from recsys.data.layout import Arrays, Manifest, chunks, staged, version_folder, view_folder
from recsys.data.store import Array, Bags, Catalog, Histories, items_at
from recsys.errors import UserError, suggest


class Dataset:
    """Everything is mapped on opening, so later appends change nothing under a reader."""

    @classmethod
    def open(cls, path: str | os.PathLike[str], version: int | None = None) -> "Dataset":
        """The newest version, unless one is named."""
        path = Path(path).expanduser()
        versions = Manifest.read(path).versions
        if version is not None and not 1 <= version <= len(versions):
            raise UserError(f"{path} has no version {version}: its newest is {len(versions)}")
        return cls(path, Manifest(versions=versions[:version]))

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.meta = meta = manifest.versions[-1]
        self.version, self.fingerprint, self.schema = meta.number, meta.fingerprint, meta.sizes
        self.lineage = tuple(version.fingerprint for version in manifest.versions)
        self.leave_one_out, self.end = meta.split.leave_one_out, meta.end
        self.valid_from, self.test_from = meta.split.valid_from, meta.split.test_from

        self.tables = tables = Arrays(version_folder(path, meta.number))
        self.view = view = Arrays(view_folder(path, meta.number))
        if not view.folder.exists():
            views.rebuild(path, manifest.versions, view.folder)
        self.columns = columns = {name: view[name] for name in meta.columns}
        for name, column in columns.items():
            if column.shape != (meta.events,):
                raise UserError(f"the dataset is damaged: {view.path(name)} has the wrong length")
        codes = {name: columns[f"code.{name}"] for name in self.schema.event_features}
        self.histories = Histories(view["offsets"], columns["item"], columns["time"], codes)
        self.request_time = columns.get("request_time", columns["time"])
        self._rows = {name: view[f"rows.{name}"] for name in views.SPLITS}
        self.event_index: list[Array] | None = None
        if "event_key" in columns:
            self.event_index = [view["index.keys"], view["index.positions"], view["event_check"]]

        self.catalog = Catalog(
            {name: self._bags(f"item.{name}") for name in self.schema.item_features},
            {name: self._bags(f"user.{name}") for name in self.schema.user_features},
            tables["item_vectors"] if meta.has_vectors else None,
            cache(partial(items_at, self.histories, self._rows["train"], self.schema.items)),
        )
        users, items = (
            Ids(*self._vocabulary(role), meta.id_types[role]) for role in ("user_id", "item_id")
        )
        self.codec = Codec(
            users, items, meta.rules, self.encoders("event"), self.schema.event_features, meta.start
        )

    def __fspath__(self) -> str:
        """So that what `prepare` returns serves wherever a dataset's folder does."""
        return str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.open, (self.path, self.version)  # another process maps it, not copies it

    def __repr__(self) -> str:
        return f"Dataset({str(self.path)!r}, version={self.version}, events={self.meta.events})"

    def _bags(self, name: str) -> Bags:
        return Bags(self.tables[f"bags.{name}.offsets"], self.tables[f"bags.{name}.values"])

    def _vocabulary(self, name: str) -> tuple[Array, Array, Array]:
        offsets, text, table = (self.tables[f"vocabulary.{name}.{part}"] for part in PARTS)
        return offsets, text, table

    def encoders(self, owner: str) -> dict[str, Encoder]:
        """How the features of an "event", "item" or "user" got their codes."""
        return {
            key.removeprefix(f"{owner}."): (
                Vocabulary(*self._vocabulary(key))
                if kind == "text"
                else Buckets(self.tables[f"edges.{key}"], exact=kind == "exact")
            )
            for key, kind in self.meta.encoders.items()
            if key.startswith(f"{owner}.")
        }

    def rows(self, split: Literal["train", "valid", "test"]) -> Array:
        """Ascending positions of the rows to score: the labelled ones, or all if none is.

        A row that was shown before a cut, but whose outcome came after it, is in no split.
        """
        if split not in self._rows:
            raise UserError(f"unknown split {split!r}; {suggest(split, self._rows)}")
        return self._rows[split]

    def rows_between(self, start: int, stop: int) -> Array:
        """Ascending positions of the rows to score that became known in [start, stop)."""
        time, label = self.histories.time, self.histories.codes.get("label")
        pieces = []
        for part in chunks(len(time)):
            inside = (time[part] >= start) & (time[part] < stop)
            if self.schema.labels and label is not None:
                inside &= label[part] != 0
            pieces.append(part.start + np.flatnonzero(inside))
        return np.concatenate(pieces)

    def users_of(self, positions: Array) -> Array:
        return np.searchsorted(self.histories.offsets, positions, side="right") - 1

    def describe(self, positions: Sequence[int] | Array) -> pl.DataFrame:
        """`user_id`, `item_id` and `timestamp`, with the values and types that the log had."""
        at = np.asarray(positions, np.int64)
        times = self.meta.time_style.write(self.request_time[at], self.meta.rules.clock)
        return pl.DataFrame(
            {
                "user_id": self.codec.users.column(self.users_of(at)),
                "item_id": self.codec.items.column(self.histories.item[at]),
                "timestamp": times,
            }
        )

    def find_events(self, event_ids: Sequence[str | int]) -> Array:
        """The position of each logged `event_id`, or -1 if it is not held."""
        if self.event_index is None:
            return np.full(len(event_ids), -1)
        return views.find_events(self.event_index, *views.event_keys(pack(event_ids)))

    def snapshot(self, folder: str | os.PathLike[str]) -> None:
        """Write this version alone to a new folder, which `Dataset.open` reads."""
        folder = Path(folder)
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} already exists")
        source = self if self.view.folder.exists() else Dataset.open(self.path, self.version)
        with staged(folder) as draft:
            for arrays in (source.tables, source.view):
                target = draft / arrays.folder.relative_to(self.path)
                target.mkdir(parents=True)
                for path in arrays.folder.glob("*.npy"):
                    shutil.copyfile(path, target / path.name)
            self.manifest.write(draft)
