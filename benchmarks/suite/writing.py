"""Writes the generated logs, and the requests that are made of a dataset."""

import json
from pathlib import Path

import numpy as np
import polars as pl

import recsys
from benchmarks.suite.cases import Log
from recsys.data.dataset import Dataset


def write_log(log: Log, out: Path) -> None:
    """Events and items, and split.json, which holds `prepare`'s `valid_from` and `test_from`."""
    sizes = {"users": log.users, "events": log.events, "items": log.items}
    recsys.generate(out, **sizes, seed=log.seed, equal_lengths=log.equal)
    events, items = out / "events.parquet", out / "items.parquet"
    if log.unlabelled:
        behind = pl.col("timestamp").rank("min").over("user_id") - 1  # equal times are not history
        label = pl.when(behind >= log.unlabelled).then("label")
        pl.read_parquet(events).with_columns(label=label).write_parquet(events)
    if log.bare:
        kept = ["user_id", "item_id", "timestamp", "label"]
        pl.read_parquet(events, columns=kept).write_parquet(events)
        pl.read_parquet(items, columns=["item_id", "category", "author_id"]).write_parquet(items)
        (out / "users.parquet").unlink()
    labelled = pl.scan_parquet(events).drop_nulls("label").select("timestamp")
    newest = labelled.top_k(log.valid_rows + log.test_rows, by="timestamp").collect()
    times = newest["timestamp"].sort()
    split = {"valid_from": times[0], "test_from": times[log.valid_rows]}
    (out / "split.json").write_text(json.dumps(split))


def write_requests(data: Path, out: Path) -> None:
    """rows.parquet, the test rows; and asked.json, from which `asking.Requests` draws."""
    dataset, rng = Dataset.open(data), np.random.default_rng(0)
    rows = dataset.describe(dataset.rows("test")).select("user_id", "item_id", "timestamp")
    rows.write_parquet(out / "rows.parquet")
    logged, last = dataset.histories.item, rows["timestamp"].max()
    asked = {
        # Active users come first more often, as they would at a server.
        "users": rows["user_id"].shuffle(0).unique(maintain_order=True).head(100).to_list(),
        "items": dataset.codec.items.decode(logged[rng.integers(len(logged), size=100_000)]),
        "event": {"timestamp": last, **dict.fromkeys(dataset.schema.labels, 1)},
        "now": last + 1 if isinstance(last, int | float) else None,
    }
    (out / "asked.json").write_text(json.dumps(asked, default=str))
