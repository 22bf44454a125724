"""The users and items of a version: their final codes, and what is known of each."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from recsys.data.codec.vocabulary import Vocabulary
from recsys.data.dataset import Dataset
from recsys.data.ingest import metadata
from recsys.data.ingest.catalog import Features
from recsys.data.ingest.metadata import OWNER, listed
from recsys.data.ingest.reading import ROW, Reader
from recsys.data.ingest.sources import Source
from recsys.data.ingest.spill import ITEM, USER, Spill
from recsys.data.ingest.survey import Survey
from recsys.data.ingest.vectors import read_vectors, vector_column
from recsys.data.layout import Arrays, Split
from recsys.data.store import Array
from recsys.data.views import training_counts
from recsys.errors import UserError


class Entities:
    def __init__(
        self,
        sources: Mapping[str, list[Source]],
        reader: Reader,
        spill: Spill,
        held: Dataset | None,
    ) -> None:
        self.reader, self.spill, self.held = reader, spill, held
        self.tables = {
            "user": metadata.read_metadata(reader, sources["users"], "user_id", spill.users),
            "item": metadata.read_metadata(reader, sources["items"], "item_id", spill.items),
            "vector": metadata.read_metadata(reader, sources["vectors"], "item_id", spill.items),
        }
        items = self.tables["item"]
        if items is not None and (name := vector_column(items)):
            self.tables["item"] = items.drop(name)
            if sources["vectors"]:
                reader.report.columns[f"item {name}"] = "left out: --item-vectors gives the vectors"
            else:
                self.tables["vector"] = items.select(OWNER, ROW, name)
        self.vocabularies: dict[str, Vocabulary] = {}
        self.vectors: Array | None = None

    def settle(self, survey: Survey) -> tuple[Array, Array]:
        """The final code of each provisional user and item."""
        spill, report, options = self.spill, self.reader.report, self.reader.options
        users, items = survey.user_rows > 0, survey.item_is_used
        profiled = listed(self.tables["user"], len(users))
        described = listed(self.tables["item"], len(items))
        known_items = np.arange(len(items)) < len(spill.items.base)
        self.tables["carried"] = carried = metadata.carried_metadata(
            survey, described | known_items
        )
        if carried is not None:
            stated = carried.filter(pl.any_horizontal(pl.col(survey.roles).is_not_null()))
            known_items |= listed(stated, len(items))

        if (bare := items & ~described & ~known_items).any():
            count, example = int(bare.sum()), metadata.first_use(survey, ITEM, bare)
            if self.tables["item"] is not None:
                report.found("no-metadata", count, example, of=int(items.sum()))
            elif self.held and self.held.encoders("item"):
                report.note("new items with no metadata", count, example)
        bare = users & ~profiled & (np.arange(len(users)) >= len(spill.users.base))
        if self.tables["user"] is not None and bare.any():
            example = metadata.first_use(survey, USER, bare)
            report.note("users that are not in the users file", int(bare.sum()), example)
        vectors = None if self.held else self.tables["vector"]
        if vectors is not None and not (items & listed(vectors, len(items))).any():
            raise UserError("no item of the log has a vector: the files' ids do not match")
        for role, column, used in (("user_id", USER, users), ("item_id", ITEM, items)):
            metadata.note_odd_ids(survey, role, column, used)
        report.check(options.allow)

        # Under leave-one-out, the papers rank only the items that have events.
        keep = items if options.leave_one_out else items | described
        self.vocabularies["user_id"], user_codes = spill.users.finish(users | profiled)
        self.vocabularies["item_id"], item_codes = spill.items.finish(keep)
        for name, table in self.tables.items():
            if table is not None:
                codes = (user_codes if name == "user" else item_codes)[table[OWNER].to_numpy()]
                self.tables[name] = table.with_columns(pl.Series(OWNER, codes))
        return user_codes, item_codes

    def build(self, view: Arrays, split: Split) -> tuple[Features, Features]:
        """The features of users and of items; it also sets `vectors`."""
        held, options = self.held, self.reader.options
        counts = training_counts(view, split, len(self.vocabularies["item_id"]))
        built = []
        for owner, count, buckets in zip(
            ("user", "item"), counts, (options.hash_users, options.hash_items), strict=True
        ):
            features = Features(owner, len(count), self.reader, held)
            if (table := self.tables[owner]) is not None:
                features.add(table, count > 0, replace=True)
            if owner == "item" and (table := self.tables["carried"]) is not None:
                new = pl.col(OWNER) >= len(self.spill.items.base)
                features.add(table.filter(new), count > 0, replace=False)
            if options.min_count or buckets:
                hashes = self.vocabularies[f"{owner}_id"].hashes()
                features.assign_rows(count, hashes, options.min_count, buckets)
            built.append(features)

        size, earlier = len(counts[1]), held.catalog.vectors if held else None
        if (table := self.tables["vector"]) is not None:
            self.vectors = read_vectors(table, self.reader, size, earlier)
            what = "vectors of items that are in neither the log nor the items file, left out"
            self.reader.note(what, table.filter(pl.col(OWNER) == 0))
        elif earlier is not None:
            self.vectors = np.pad(earlier, ((0, size - len(earlier)), (0, 0)))
        if self.vectors is not None:
            have = f"{np.count_nonzero(self.vectors.any(axis=1)):,} of {size - 1:,} items"
            self.reader.report.columns["item vectors"] = f"{self.vectors.shape[1]} wide, for {have}"
        return built[0], built[1]

    def id_types(self) -> dict[str, str]:
        """Ids go back as the integers that they came as, if every one of them can."""
        types = {}
        for role, vocabulary in self.vocabularies.items():
            met = {self.held.meta.id_types[role]} if self.held else self.spill.id_types[role] - {""}
            types[role] = "String"
            if "String" not in met:
                texts = vocabulary.texts(np.arange(1, len(vocabulary)))
                for name in [*sorted(met), "Int64"]:
                    numbers = texts.cast(getattr(pl, name), strict=False)
                    if numbers.cast(pl.String).eq_missing(texts).all():
                        types[role] = name
                        break
        return types
