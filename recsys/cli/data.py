"""`generate`, `prepare` and `inspect`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import recsys
from recsys.folders import require


def _option(panel: str, help: str, metavar: str | None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


Text = str | None
Texts = list[str] | None
Count = int | None
COLUMNS, SPLIT, FILES, TIMES = "Columns", "Split", "Reading files", "Reading times"
DIRT, HUGE = "Dirty rows", "Huge vocabularies"


def generate(
    out: Annotated[Path, Argument(help="A new folder.")],
    users: Annotated[int, Option(help="Users.")] = 1000,
    events: Annotated[int, Option(help="Events for each user, on average.")] = 200,
    items: Annotated[int, Option(help="Items.")] = 5000,
    seed: Annotated[int, Option(help="The same seed gives the same log.")] = 0,
    equal_lengths: Annotated[
        bool, Option("--equal-lengths", help="Give every user exactly --events.")
    ] = False,
) -> None:
    """Simulate a log: events.parquet, items.parquet and users.parquet."""
    recsys.generate(
        out, users=users, events=events, items=items, seed=seed, equal_lengths=equal_lengths
    )
    print(f"Generated {users * events:,} events of {users:,} users on {items:,} items in {out}")


def prepare(
    context: typer.Context,
    events: Annotated[
        list[str], Argument(help="CSV, TSV, Parquet or JSON Lines: files, folders or globs.")
    ],
    out: Annotated[str, Option(help="The dataset's folder.", metavar="DATASET")],
    items: Annotated[Texts, Option(help="item_id, and its features.", metavar="FILE")] = None,
    users: Annotated[Texts, Option(help="user_id, and its features.", metavar="FILE")] = None,
    item_vectors: Annotated[Texts, Option(help="item_id, and a vector.", metavar="FILE")] = None,
    append: Annotated[bool, Option("--append", help="Add to an existing dataset.")] = False,
    format: Annotated[
        Text, _option(COLUMNS, "movielens, kuairand, taobao, alimama or amazon.", "NAME")
    ] = None,
    columns: Annotated[
        Texts, _option(COLUMNS, "The column for a role: user_id=visitor.", "ROLE=NAME", "--column")
    ] = None,
    labels: Annotated[
        Texts, _option(COLUMNS, "A 0/1 column, 'rating>=4' or action=buy.", "RULE", "--label")
    ] = None,
    categorical: Annotated[Texts, _option(COLUMNS, "Its values are names.", "COLUMN")] = None,
    lists: Annotated[
        Texts, _option(COLUMNS, "Its values are lists, not joined by |.", "COLUMN=SEP", "--list")
    ] = None,
    ignore: Annotated[Texts, _option(COLUMNS, "Do not read it.", "COLUMN")] = None,
    valid_from: Annotated[Text, _option(SPLIT, "By default, at 80% of the rows.", "TIME")] = None,
    test_from: Annotated[Text, _option(SPLIT, "By default, at 90% of the rows.", "TIME")] = None,
    leave_one_out: Annotated[
        bool, _option(SPLIT, "Hold out each user's last two rows.", None, "--leave-one-out")
    ] = False,
    separator: Annotated[Text, _option(FILES, "If not , ; | or a tab.", "TEXT")] = None,
    header: Annotated[Text, _option(FILES, "For event files that have none.", "A,B,C")] = None,
    encoding: Annotated[Text, _option(FILES, "If not UTF-8.", "NAME")] = None,
    decimal_comma: Annotated[
        bool, _option(FILES, "1.234,5 is a number.", None, "--decimal-comma")
    ] = False,
    time_unit: Annotated[Text, _option(TIMES, "By default, told by size.", "s|ms|us|ns")] = None,
    date_order: Annotated[Text, _option(TIMES, "For dates like 01/02/2024.", "dmy|mdy")] = None,
    time_format: Annotated[Text, _option(TIMES, "For any other form.", "STRFTIME")] = None,
    timezone: Annotated[
        Text, _option(TIMES, "Of times that name none, if not UTC.", "ZONE")
    ] = None,
    allow: Annotated[
        Texts, _option(DIRT, "Go on past more than a trace of this kind, or of all.", "KIND")
    ] = None,
    keep_duplicates: Annotated[
        bool, _option(DIRT, "Identical rows are separate events.", None, "--keep-duplicates")
    ] = False,
    min_count: Annotated[
        Count, _option(HUGE, "Training events that an id needs for an embedding.", "N")
    ] = None,
    hash_items: Annotated[Count, _option(HUGE, "Items share N embeddings.", "N")] = None,
    hash_users: Annotated[Count, _option(HUGE, "Users share N embeddings.", "N")] = None,
) -> None:
    """Turn a log into a dataset, and report what it holds."""
    given = {name: value for name, value in context.params.items() if value not in (None, ())}
    dataset = recsys.prepare(**given, progress=lambda step: print(step, file=sys.stderr))
    print(recsys.inspect(dataset))


def inspect(
    dataset: Annotated[Path, Argument(help="What `recsys prepare` made.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a dataset's lengths, sessions, ties, cold shares and positives, and what they imply."""
    require(dataset, "dataset")
    found = recsys.inspect(dataset)
    print(found.model_dump_json() if as_json else found)
