"""Generate a log in which every labelled row has a full window of history behind it.

All users have the same number of events, over long-tailed items from a large catalogue. A user's
first HISTORY events have no label, so they are history only. The log keeps just the columns that
the peer can use too, and cuts.json says where training ends.
"""

import argparse
import json
from pathlib import Path

import polars as pl

import recsys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--history", type=int, default=10_000)
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--rows", type=int, default=2_000, help="labelled rows a user")
    parser.add_argument("--items", type=int, default=1_000_000)
    args = parser.parse_args()

    length = args.history + args.rows
    recsys.generate(args.out, users=args.users, events=length, items=args.items, equal_lengths=True)

    behind = pl.col("timestamp").rank("min").over("user_id") - 1  # equal times are not history
    events = pl.read_parquet(args.out / "events.parquet").select(
        "user_id", "item_id", "timestamp", label=pl.when(behind >= args.history).then("label")
    )
    events.write_parquet(args.out / "events.parquet")
    items = pl.read_parquet(args.out / "items.parquet").select("item_id", "category", "author_id")
    items.write_parquet(args.out / "items.parquet")

    # Nearly every labelled row trains: this log is for timing, not for quality.
    times = events.drop_nulls("label")["timestamp"].sort()
    cuts = {
        "valid_from": times[len(times) * 99 // 100],
        "test_from": times[len(times) * 199 // 200],
    }
    (args.out / "cuts.json").write_text(json.dumps(cuts))


if __name__ == "__main__":
    main()
