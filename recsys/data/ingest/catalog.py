"""The features of items or of users, as bags of codes."""

import numpy as np
import polars as pl

from recsys.data.codec import values
from recsys.data.codec.features import Buckets, Encoder, encode
from recsys.data.codec.vocabulary import VocabularyBuilder
from recsys.data.dataset import Dataset
from recsys.data.ingest import fitting
from recsys.data.ingest.metadata import OWNER
from recsys.data.ingest.reading import ROW, Reader
from recsys.data.store import Array, Bags, offsets_of


class Features:
    """Of each "item" or each "user". They start as those of the `held` version."""

    def __init__(self, owner: str, size: int, reader: Reader, held: Dataset | None) -> None:
        self.owner, self.size, self.reader = owner, size, reader
        self.is_first_version = held is None
        self.encoders: dict[str, Encoder] = held.encoders(owner) if held else {}
        self.table_rows: int | None = None
        self.bags: dict[str, Bags] = {}
        for name, old in getattr(held.catalog, f"{owner}s").items() if held else ():
            offsets = np.pad(old.offsets, (0, size + 1 - len(old.offsets)), mode="edge")
            self.bags[name] = Bags(offsets, old.values)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: len(encoder) for name, encoder in self.encoders.items()}
        if self.table_rows:
            sizes[f"{self.owner}_id"] = self.table_rows
        return dict(sorted(sizes.items()))

    def add(self, table: pl.DataFrame, trained: Array, replace: bool) -> None:
        """Take in each column. It `replace`s what its rows' owners had, or only fills gaps."""
        report = self.reader.report
        table = table.filter(pl.col(OWNER) > 0).sort(OWNER)
        for name in sorted(set(table.columns) - {OWNER, ROW}):
            try:
                bags = self._encode(table.select(OWNER, ROW, name), name, trained)
            except fitting.UselessError as why:
                report.columns[f"{self.owner} {name}"] = f"left out: {why}"
                continue
            if name in self.bags:
                takes = np.zeros(self.size, bool)
                takes[table[OWNER].to_numpy()] = True
                if not replace:
                    takes &= np.diff(self.bags[name].offsets) == 0
                bags = self._combine(name, bags, takes, table)
            self.bags[name] = bags
            report.columns[f"{self.owner} {name}"] = fitting.describe(self.encoders[name])

    def _encode(self, table: pl.DataFrame, name: str, trained: Array) -> Bags:
        reader, cells, owner = self.reader, table[name], table[OWNER].to_numpy()
        options, pairs = reader.options, table.select(OWNER, name)
        is_one = name == "author_id" and name not in options.lists and not cells.dtype.is_nested()
        if not (is_one or cells.dtype.is_numeric() or isinstance(self.encoders.get(name), Buckets)):
            lists = values.as_lists(cells, options.lists.get(name, "|"))
            pairs = pairs.with_columns(lists).explode(name)
        if name not in self.encoders:
            if not self.is_first_version:
                raise fitting.UselessError("the dataset does not have it")
            names = (*options.categorical, *options.lists)
            members = pairs[name].filter(trained[pairs[OWNER].to_numpy()])
            if name == "category" and name not in names:
                fitting.refuse_unsplit_lists(values.as_texts(members))
            self.encoders[name] = fitting.fit(cells.filter(trained[owner]), names, members)
        encoder = self.encoders[name]
        if isinstance(encoder, Buckets):
            fitting.note_lost(encoder, table, name, reader)
            codes = encode(encoder, cells)
        else:
            builder = VocabularyBuilder(encoder)
            provisional = builder.add(values.as_texts(pairs[name]))
            self.encoders[name], final = builder.finish()
            owner, codes = pairs[OWNER].to_numpy(), final[provisional]
        keep = codes > 0
        if np.any(owner[1:] == owner[:-1]):  # a member counts once, where it first stands
            keep &= pl.Series(owner.astype(np.int64) << 32 | codes).is_first_distinct().to_numpy()
        return Bags(offsets_of(np.bincount(owner[keep], minlength=self.size)), codes[keep])

    def _combine(self, name: str, new: Bags, takes: Array, table: pl.DataFrame) -> Bags:
        old = self.bags[name]
        both = Bags(
            np.concatenate([old.offsets, new.offsets + old.offsets[-1]]),
            np.concatenate([old.values, new.values]),
        )
        had = np.flatnonzero(takes & (np.diff(old.offsets) > 0))
        if len(changed := had[_digests(old.take(had)) != _digests(new.take(had))]):
            row = table.filter(pl.col(OWNER) == changed[0])[ROW][0]
            what = f"{self.owner}s whose {name} changed, from this version on"
            self.reader.report.note(what, len(changed), self.reader.place(row))
        return both.take(np.arange(self.size) + takes * (self.size + 1))

    def assign_rows(
        self, counts: Array, hashes: Array, min_count: int | None, buckets: int | None
    ) -> None:
        """Each id's row in a table smaller than the vocabulary. An id that has one keeps it."""
        name, rows = f"{self.owner}_id", np.zeros(self.size, np.int64)
        if name in self.bags:
            rows[np.diff(self.bags[name].offsets) > 0] = self.bags[name].values
        new = (rows == 0) & (counts >= (min_count or 0))
        new[0] = False
        if buckets:
            rows[new] = 1 + hashes[new] % np.uint64(buckets)
        else:
            rows[new] = rows.max() + 1 + np.arange(new.sum())
        self.bags[name], self.table_rows = Bags.of(rows), 1 + (buckets or int(rows.max()))
        self.reader.report.columns[f"{self.owner} table"] = (
            f"{self.table_rows - 1:,} rows for {self.size - 1:,} ids, "
            f"of which {self.size - 1 - np.count_nonzero(rows):,} are too rare for one"
        )


def _digests(bags: Bags) -> Array:
    """[n] uint64, equal for bags with the same members."""
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(pl.Series(bags.values).hash())])
    return np.diff(sums[bags.offsets])
