"""Small logs, and a dataset's content in a form that tests can compare."""

import numpy as np
import polars as pl

from recsys.data.ingest import prepare
from recsys.data.ingest.report import Report

T0 = 1_700_000_000


def make_log(rows=200, seed=0):
    """Events 1,000 seconds apart, in order."""
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "user_id": rng.choice(["007", "7", "José", "用户", "u 5"], rows),
            "item_id": rng.choice([*map(str, range(20)), str(2**53 + 1), "NA"], rows),
            "timestamp": T0 + 1000 * np.arange(rows),
            "label": rng.integers(2, size=rows),
        }
    )


def prepared(tmp_path, events, **options):
    """A new dataset each time. Text or bytes are saved as a CSV file first."""
    out = tmp_path / f"dataset{len(list(tmp_path.glob('dataset*')))}"
    if isinstance(events, bytes) or (isinstance(events, str) and "\n" in events):
        events = saved(tmp_path / "log.csv", events)
    return prepare(events, out, **options)


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def report(dataset):
    return Report.model_validate(dataset.meta.report)


def table(dataset):
    """Every event, with its ids as the log had them and its codes, in a fixed order."""
    events = dataset.histories
    rows = dataset.describe(np.arange(len(events.item)))
    return rows.with_columns(known=events.time, **events.codes).sort(pl.all())


def history(dataset, user):
    """The positions of a user's events."""
    code = dataset.codec.users.encode([user])[0]
    return np.arange(*dataset.histories.offsets[code : code + 2])


def feature(dataset, name, item):
    """An item's values of a text feature."""
    codes = dataset.catalog.items[name].take(dataset.codec.items.encode([item])).values
    return dataset.encoders("item")[name].texts(codes).to_list()
