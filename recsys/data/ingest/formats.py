"""The layouts of public logs, as declarations over the one reader."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Literal

import polars as pl

from recsys.errors import UserError, suggest

Kind = Literal["events", "items", "users"]


@dataclass(frozen=True)
class Table:
    """One sort of file. Column names are in the form that `column_name` gives."""

    kind: Kind
    pattern: str = "*"  # of the file's name, in lower case
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> the name in the file
    keep: tuple[str, ...] | None = None  # the other columns to read; by default, all
    header: tuple[str, ...] = ()  # for a file that has none
    separator: str | None = None
    encoding: str = "utf-8"
    derive: Mapping[str, pl.Expr] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    tables: tuple[Table, ...]
    labels: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    lists: Mapping[str, str] = field(default_factory=dict)
    allow: tuple[str, ...] = ()  # the dirt that the published files are known to have

    def table(self, kind: Kind, name: str) -> Table:
        """The declaration for a file: the one that its name matches, or else the usual one."""
        tables = [table for table in self.tables if table.kind == kind] or [Table(kind)]
        return next((t for t in tables if fnmatch(name.lower(), t.pattern)), tables[0])


PLAIN = Format((Table("events"), Table("items", "items.*"), Table("users", "users.*")))


def _dat(kind: Kind, pattern: str, *header: str) -> Table:
    return Table(kind, pattern, header=header, separator="::", encoding="latin-1")


FORMATS = {
    "movielens": Format(
        (
            Table("events", "ratings.csv*", {"item_id": "movieid"}),
            Table("items", "movies.csv*", {"item_id": "movieid", "category": "genres"}),
            _dat("events", "ratings*.dat*", "user_id", "item_id", "rating", "timestamp"),
            _dat("items", "movies*.dat*", "item_id", "title", "category"),
            _dat("users", "users*.dat*", "user_id", "gender", "age", "occupation", "zip_code"),
        ),
        labels=("rating>=4",),
        categorical=("zip_code",),
    ),
    "kuairand": Format(
        (
            Table(
                "events",
                "log_standard_*",  # log_random_* was shown by another policy: name it to add it
                {
                    "item_id": "video_id",
                    "timestamp": "time_ms",
                    "play_time": "play_time_ms",
                    "duration": "duration_ms",
                },
                keep=(
                    *("is_click", "is_like", "is_follow", "is_comment", "is_forward", "is_hate"),
                    *("long_view", "is_profile_enter", "is_rand", "tab"),
                ),
            ),
            # Not video_features_statistic_*, which averages the whole month and so leaks.
            Table("items", "video_features_basic_*", {"item_id": "video_id", "category": "tag"}),
            Table("users", "user_features_*"),
        ),
        labels=("is_click",),
        categorical=tuple(f"onehot_feat{i}" for i in range(18)),
        lists={"category": ","},
        allow=("duplicates",),
    ),
    "taobao": Format(
        (
            Table(
                "events",
                "userbehavior*",
                header=("user_id", "item_id", "category", "action", "timestamp"),
            ),
        ),
    ),
    "alimama": Format(
        (
            Table(
                "events",
                "raw_sample*",
                {"user_id": "user", "item_id": "adgroup_id"},
                keep=("clk", "pid"),
            ),
            Table(  # it names no item, so a category and a brand together stand for one
                "events",
                "behavior_log*",
                {
                    "user_id": "user",
                    "action": "btag",
                    "category": "cate",
                    "author_id": "brand",
                },
                derive={"item_id": pl.format("{}/{}", "category", "author_id")},
            ),
            Table(
                "items",
                "ad_feature*",
                {"item_id": "adgroup_id", "category": "cate_id", "author_id": "brand"},
            ),
            Table("users", "user_profile*"),
        ),
        labels=("clk",),
        categorical=("customer", "cms_segid"),
        allow=("duplicates", "no-metadata"),
    ),
    "amazon": Format(
        (
            Table(
                "events",
                "*.json*",
                {"user_id": "reviewerid", "item_id": "asin", "timestamp": "unixreviewtime"},
                keep=("overall",),
            ),
            Table("items", "meta_*", {"item_id": "asin", "author_id": "brand"}, keep=("category",)),
        ),
        allow=("duplicates", "no-metadata", "two-metadata"),
    ),
}


def format_named(name: str | None) -> Format:
    if name is None:
        return PLAIN
    if name.lower() not in FORMATS:
        raise UserError(f"unknown format {name!r}; {suggest(name, FORMATS)}")
    return FORMATS[name.lower()]
