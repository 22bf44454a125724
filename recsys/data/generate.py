"""A seeded simulation of a video feed, for demos, tests and benchmarks.

Items have a category, an author, a quality and a style. A user has lifelong favourites among
categories and authors, a liking for some styles, and in each session a mood: one category, often
carried over from the session before. The feed shows a mix of those and of what is popular, and the
user's response is a noisy function of how well the item fits.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from recsys.data.layout import staged
from recsys.data.store import Array, offsets_of
from recsys.errors import UserError

START, SPAN = 1_672_531_200, 365 * 86_400  # the year 2023, in seconds
FAVOURITES, STYLES, AGE_GROUPS = 6, 4, 6
SESSION_EVENTS = 10  # on average
BLOCK = 1_000_000  # events made at a time, in whole users
LIMITS = {"users": 10**8, "events": 10**7, "items": 10**8}


def _long_tailed(rng: np.random.Generator, count: Array | int, size: int) -> Array:
    """Ranks below `count`, with chances that fall as about 1 / (rank + 3)."""
    ranks = 3 * (1 + count / 3) ** rng.random(size) - 3
    return np.minimum(ranks.astype(np.int64), count - 1)


@dataclass(frozen=True)
class _Groups:
    """The items of each category or author, the most popular first."""

    items: Array
    offsets: Array

    @classmethod
    def by(cls, group: Array) -> "_Groups":
        return cls(np.argsort(group, kind="stable"), offsets_of(np.bincount(group)))

    def draw(self, rng: np.random.Generator, group: Array) -> Array:
        start = self.offsets[group]
        return self.items[start + _long_tailed(rng, self.offsets[group + 1] - start, len(group))]


class _World:
    """The catalogue. Items are indexed by popularity; their ids are shuffled to hide it."""

    def __init__(self, rng: np.random.Generator, items: int) -> None:
        authors, categories = max(items // 10, 1), int(np.clip(items**0.5 / 2, 1, 1000))
        self.size = items
        self.id = rng.permutation(items)
        self.author = (authors * rng.random(items) ** 2).astype(np.int64)
        usual = (categories * rng.random(authors) ** 1.5).astype(np.int64)[self.author]
        self.category = np.where(rng.random(items) < 0.8, usual, rng.permutation(usual))
        self.quality = rng.normal(0, 0.4, items) + rng.normal(0, 0.3, authors)[self.author]
        style = rng.normal(size=(authors, STYLES))[self.author] + rng.normal(size=(items, STYLES))
        self.style = (style / np.sqrt(2 * STYLES)).astype(np.float32)
        self.duration = np.clip(rng.lognormal(3.5, 0.8, items), 5, 600).astype(np.int32)
        self.age_style = rng.normal(size=(AGE_GROUPS, STYLES))
        self.by_category, self.by_author = _Groups.by(self.category), _Groups.by(self.author)

    def table(self) -> pl.DataFrame:
        columns = {
            "item_id": _names("i", self.id),
            "category": _names("c", self.category),
            "author_id": _names("a", self.author),
        }
        return pl.DataFrame(columns)[np.argsort(self.id)]


def _names(prefix: str, numbers: Array) -> pl.Series:
    return prefix + pl.Series(numbers).cast(pl.String)


def _times(rng: np.random.Generator, user: Array, starts: Array, spent: Array) -> Array:
    """Events follow each other within a session; sessions fall at random in the user's span."""
    first = np.flatnonzero(np.diff(user, prepend=-1))

    def running(values: Array) -> Array:  # the sum of the user's earlier values
        before = np.cumsum(values) - values
        return np.asarray(before - before[first][user])

    joined = SPAN * 0.9 * rng.random(len(first)) ** 4  # most were there early on
    idle = np.maximum(SPAN - joined - np.add.reduceat(spent, first), 0)
    pause = rng.exponential(size=len(user)) * starts
    whole = np.add.reduceat(pause, first) + rng.exponential(size=len(first))
    waited = (running(pause) + pause) * (idle / whole)[user]
    busy = np.add.reduceat(spent, first)
    begin = np.minimum(joined, SPAN - busy)  # a very long history began before the year did
    return START + np.floor(begin[user] + waited).astype(np.int64) + running(spent)


def _events(
    rng: np.random.Generator, world: _World, first_user: int, lengths: Array, age: Array
) -> pl.DataFrame:
    users, n = len(lengths), int(lengths.sum())
    user = np.repeat(np.arange(users), lengths)
    liked = rng.integers(world.size, size=(users, FAVOURITES))
    categories = world.category[liked]  # [users, FAVOURITES]
    authors = world.author[world.by_category.draw(rng, categories.ravel())].reshape(users, -1)
    taste = (0.5 * world.age_style[age] + rng.normal(size=(users, STYLES))).astype(np.float32)

    def favourite(table: Array, of: Array) -> Array:
        return np.asarray(table[of, _long_tailed(rng, FAVOURITES, len(of))])

    new_user = np.diff(user, prepend=-1) > 0
    starts = new_user | (rng.random(n) < 1 / SESSION_EVENTS)
    new_mood = new_user | (starts & (rng.random(n) < 0.6))
    owner = user[new_mood]
    whim = world.category[rng.integers(world.size, size=len(owner))]
    moods = np.where(rng.random(len(owner)) < 0.4, favourite(categories, owner), whim)
    mood = moods[np.cumsum(new_mood) - 1]

    source = rng.random(n)
    item = world.by_category.draw(rng, np.where(source < 0.35, mood, favourite(categories, user)))
    followed, popular = (source >= 0.55) & (source < 0.65), source >= 0.65
    item[followed] = world.by_author.draw(rng, favourite(authors, user[followed]))
    item[popular] = _long_tailed(rng, world.size, int(popular.sum()))

    category, duration = world.category[item], world.duration[item]
    fit = (
        1.2 * (categories[user] == category[:, None]).any(1)
        + 1.0 * (authors[user] == world.author[item][:, None]).any(1)
        + 1.0 * (category == mood)
        + 0.6 * np.einsum("ns,ns->n", taste[user], world.style[item])
        + world.quality[item]
        + rng.normal(-2.0, 0.5, users)[user]
    )
    label = fit + rng.logistic(size=n) > 0
    watched = np.where(label, 1 / (1 + np.exp(-fit - rng.normal(0.5, 1, n))), 0.1 * rng.random(n))
    play_time = np.rint(watched * duration).astype(np.int32)
    columns = {
        "user_id": _names("u", first_user + user),
        "item_id": _names("i", world.id[item]),
        "timestamp": _times(rng, user, starts, play_time + rng.integers(1, 10, n)),
        "label": label.astype(np.int8),
        "play_time": play_time,
        "duration": duration,
    }
    return pl.DataFrame(columns)


def generate(
    out: str | os.PathLike[str],
    *,
    users: int = 1000,
    events: int = 200,
    items: int = 5000,
    seed: int = 0,
    equal_lengths: bool = False,
) -> Path:
    """Write `events.parquet`, `items.parquet` and `users.parquet` to the new folder `out`.

    `events` is the mean for a user; with `equal_lengths`, every user has exactly that many.
    """
    for name, value in {"users": users, "events": events, "items": items}.items():
        if not 1 <= value <= LIMITS[name]:
            raise UserError(f"--{name} must be from 1 to {LIMITS[name]:,}, not {value}")
    if seed < 0:
        raise UserError(f"--seed must not be negative, but is {seed}")
    out = Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; name a new folder, or remove it")

    rng = np.random.default_rng(seed)
    world, age = _World(rng, items), rng.integers(AGE_GROUPS, size=users)
    lengths = np.full(users, events)
    if not equal_lengths:
        activity = rng.lognormal(0, 1, users)
        lengths = 1 + rng.multinomial(users * (events - 1), activity / activity.sum())
    firsts = np.flatnonzero(np.diff(offsets_of(lengths)[:-1] // BLOCK, prepend=-1)).tolist()
    blocks = (
        _events(rng, world, first, lengths[first:last], age[first:last]).to_arrow()
        for first, last in zip(firsts, [*firsts[1:], users], strict=True)
    )
    with staged(out.resolve()) as draft:
        world.table().write_parquet(draft / "items.parquet")
        profiles = {"user_id": _names("u", np.arange(users)), "age_group": age}
        pl.DataFrame(profiles).write_parquet(draft / "users.parquet")
        block = next(blocks)
        with pq.ParquetWriter(draft / "events.parquet", block.schema) as writer:
            writer.write_table(block)
            for block in blocks:
                writer.write_table(block)
    return out
