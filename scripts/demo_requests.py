"""Print a few scoring requests for a generated log: the first users, against popular items."""

import json
import sys
from pathlib import Path

import polars as pl

events = pl.read_parquet(Path(sys.argv[1]) / "events.parquet")
popular = events.group_by("item_id").len().top_k(5, by=["len", "item_id"])["item_id"].sort()
for user in events["user_id"].unique().sort().head(3):
    request = {"user_id": user, "timestamp": events["timestamp"].max(), "candidates": list(popular)}
    print(json.dumps(request))
