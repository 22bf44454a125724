"""The third pass: the new events, encoded, sorted and placed among those already held."""

import numpy as np
import polars as pl

from recsys.data import views
from recsys.data.codec.rules import KNOWN_AT, Rules
from recsys.data.dataset import Dataset
from recsys.data.ingest import fitting
from recsys.data.ingest.features import EventFeatures
from recsys.data.ingest.reading import ROW, Reader
from recsys.data.ingest.spill import EVENT_CHECK, EVENT_KEY, ITEM, USER
from recsys.data.ingest.survey import Survey, shared_event_id
from recsys.data.layout import Arrays, Column
from recsys.data.order import insertion_points, supersedes
from recsys.data.store import Array, offsets_of
from recsys.errors import UserError

_KEPT_COPIES = "rows equal to one that is already held, kept"


def column_names(survey: Survey, features: EventFeatures, held: Dataset | None) -> list[str]:
    """The arrays with a value for each event, in the order that events are sorted by."""
    earlier = held.columns if held else {}
    names = ["time", "item", *(f"code.{name}" for name in features.sizes)]
    if KNOWN_AT in survey.spill.schema or "request_time" in earlier:
        names.append("request_time")
    if EVENT_KEY in survey.spill.schema or "event_key" in earlier:
        names += views.EVENT_ID
    return names


def write_segment(
    segment: Arrays,
    survey: Survey,
    codes: tuple[Array, Array],
    features: EventFeatures,
    rules: Rules,
    held: Dataset | None,
) -> list[str]:
    """`codes` are the final ones of the spill's users and items. Returns the columns' names."""
    reader, names = survey.reader, column_names(survey, features, held)
    order = ["user", "time", ROW] if reader.options.leave_one_out else ["user", *names]
    lengths = np.zeros(int(codes[0].max()) + 1, np.int64)
    files: dict[str, Column] = {}
    replaced = []
    for part in survey.parts():
        for name in features.encoders.keys() & part.columns:
            fitting.note_lost(features.encoders[name], part, name, reader)
        events = _encode(part, codes, features, rules).sort(order)
        if held:
            events, gone = _place(events, names, held, reader)
            replaced.append(gone)
        np.add.at(lengths, events["user"].to_numpy(), 1)
        for name in [*names, "inserted_at"] if held else names:
            values = events[name].to_numpy()
            if name not in files:
                files[name] = segment.column(name, values.dtype)
            files[name].append(values)
    segment["offsets"] = offsets_of(lengths)
    if held:
        segment["replaced"] = np.sort(np.concatenate(replaced))
    reader.report.check(reader.options.allow)
    if (copies := reader.report.notes.get(_KEPT_COPIES)) and copies.count == lengths.sum():
        raise UserError(f"every row is already held, such as {copies.example}: nothing to append")
    return names


def _encode(
    part: pl.DataFrame, codes: tuple[Array, Array], features: EventFeatures, rules: Rules
) -> pl.DataFrame:
    encoded = rules.codes(part, features.encoders, features.sizes)
    halves = (pl.col(c).fill_null(0) if c in part else 0 for c in (EVENT_KEY, EVENT_CHECK))
    identity = {
        name: pl.lit(half, pl.UInt64) if isinstance(half, int) else half
        for name, half in zip(views.EVENT_ID, halves, strict=True)
    }
    return part.select(
        pl.col(f"^({ROW}|event_id)$"),
        user=codes[0][part[USER].to_numpy()],
        item=codes[1][part[ITEM].to_numpy()],
        time=KNOWN_AT,
        request_time="timestamp",
        **{f"code.{name}": column for name, column in encoded.items()},
        **identity,
    )


def _place(
    events: pl.DataFrame, names: list[str], held: Dataset, reader: Reader
) -> tuple[pl.DataFrame, Array]:
    """The events that are news, with `inserted_at`; and the held positions that they replace."""
    offsets, user = held.histories.offsets, events["user"].to_numpy().astype(np.int64)
    low, high = (offsets[np.minimum(user + side, len(offsets) - 1)] for side in (0, 1))
    old = [views.column_of(held.view, name) for name in names]
    new = [events[name].to_numpy() for name in names]
    at = insertion_points(old, new, low, high)
    same = (at > low) & np.all([a[at - 1] == b for a, b in zip(old, new, strict=True)], axis=0)

    key, check = (events[name].to_numpy() for name in views.EVENT_ID)
    found = np.full(len(events), -1)
    if held.event_index is not None:
        found = views.find_events(held.event_index, key, check)
    known = found >= 0
    other = (found < low) | (found >= high) | (held.histories.item[found] != new[1])
    if (known & other).any():
        raise shared_event_id(reader, events.filter(known & other))
    stale = known & (same | ~supersedes(new[0], held.histories.time[found]))
    copies = same & ~known & (not reader.options.keep_duplicates)

    if copies.any():
        example = f"{reader.place(events[ROW].filter(copies)[0])}, which is already held"
        reader.report.found("duplicates", int(copies.sum()), example)
    for what, rows in (
        ("rows whose event_id is already held with the same or later news, left out", stale),
        (_KEPT_COPIES, same & ~known & ~copies),
        ("rows that replace a held event with the same event_id", known & ~stale),
        ("late rows, placed at their own time", ~same & ~known & (new[0] < held.end - 1)),
    ):
        reader.note(what, events.filter(rows))
    news = events.with_columns(inserted_at=at).filter(~stale & ~copies)
    return news, found[known & ~stale]
