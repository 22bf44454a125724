"""Which of a dataset's columns a model reads, and as what."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from recsys.config import Config
from recsys.data.sources import Source
from recsys.data.store import Schema
from recsys.errors import UserError, suggest

AGE_BUCKETS = 32  # bucket b holds ages from 2^b - 1 seconds; the last begins at 68 years
_ROLES = {"item": ("item_id", "author_id", "category"), "user": ("user_id",), "time": ("age",)}


@dataclass(frozen=True)
class Feature:
    """A column and its embedding table."""

    owner: Literal["item", "user", "event", "time"]
    column: str
    size: int
    width: int

    @property
    def key(self) -> str:
        """Its name among tables and in KeyedJaggedTensors; a column may be called anything."""
        if self.column in _ROLES.get(self.owner, ()):
            return self.column
        safe = re.sub(r"[^A-Za-z0-9_]", lambda found: f"_{ord(found[0]):x}_", self.column)
        return f"{self.owner}__{safe}"


@dataclass(frozen=True)
class Inputs:
    items: int  # the size of the catalogue
    item_parts: tuple[Feature, ...]  # joined, they are an item's vector
    profile: tuple[Feature, ...]  # of the row: the user's first, then the candidate's and context
    age: Feature
    outcomes: tuple[Feature, ...]  # of each past event
    labels: tuple[str, ...]
    positive_only: bool
    sources: tuple[Source, ...] = ()

    @property
    def tables(self) -> dict[str, tuple[Feature, ...]]:
        """The features that are looked up together, by collection."""
        groups = {"item": self.item_parts, "profile": self.profile, "time": (self.age,)}
        return {name: features for name, features in groups.items() if features}

    @classmethod
    def of(cls, config: Config, schema: Schema) -> "Inputs":
        """All but the sources, which the towers name."""
        chosen, widths, events = config.features, config.model.widths, schema.event_features
        _check(chosen.context, events, "context")
        _check(chosen.outcome, events, "outcome")
        _check(chosen.ignore, [*events, *schema.item_features, *schema.user_features], "ignore")
        if late := set(chosen.context) & {*schema.outcomes, *chosen.outcome, "play_time"}:
            raise UserError(
                f"features.context: '{min(late)}' is an outcome, unknown at the request"
            )

        def features(
            owner: Literal["item", "user", "event"],
            columns: Iterable[str],
            sizes: Mapping[str, int],
            width: int = widths.feature,
        ) -> list[Feature]:
            kept = [c for c in dict.fromkeys(columns) if c in sizes and c not in chosen.ignore]
            return [Feature(owner, column, sizes[column], width) for column in kept]

        items, users = dict(schema.item_features), dict(schema.user_features)
        item_rows, user_rows = (
            items.pop("item_id", schema.items),
            users.pop("user_id", schema.users),
        )
        context = [c for c in (*schema.context, *chosen.context) if c not in chosen.outcome]
        return cls(
            items=schema.items,
            item_parts=(
                Feature("item", "item_id", item_rows, widths.item),
                *features("item", ["author_id"], items, widths.author),
                *features("item", ["category"], items, widths.category),
            ),
            profile=(
                *[Feature("user", "user_id", user_rows, widths.user)] * chosen.user_id,
                *features("user", users, users),
                *features("item", (c for c in items if c not in ("author_id", "category")), items),
                *features("event", context, events),
            ),
            age=Feature("time", "age", AGE_BUCKETS, widths.time),
            outcomes=tuple(
                features("event", (*schema.outcomes, *chosen.outcome), events, widths.time)
            ),
            labels=schema.labels,
            positive_only=config.history.events == "positive" and bool(schema.labels),
        )


def _check(columns: Iterable[str], known: Iterable[str], key: str) -> None:
    for column in columns:
        if column not in known:
            hint = suggest(column, known)
            raise UserError(f"features.{key}: the dataset has no column '{column}'; {hint}")
