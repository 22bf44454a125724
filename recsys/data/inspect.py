"""What a dataset holds, and what that implies for the models that suit it."""

import os
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel

from recsys.data import views
from recsys.data.codec.times import show_time
from recsys.data.dataset import Dataset
from recsys.data.ingest.report import Report, aligned
from recsys.data.layout import chunks
from recsys.data.order import insertion_points
from recsys.data.store import POSITIVE, SECOND, Array

SESSION_GAP = 30 * 60 * SECOND
_SAMPLE = 500_000  # a larger split is measured on evenly spaced rows
_STEPS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


class Part(BaseModel):
    """One split. Cold users and items have no event in the training period."""

    rows: int
    users: int
    positives: dict[str, float]  # of the rows that have each label
    cold_users: float
    cold_items: float
    median_history: int  # events that a row can see


class Inspection(BaseModel):
    """`str` gives it as `recsys inspect` prints it."""

    version: int
    fingerprint: str
    events: int
    users: int
    items: int
    first: str
    last: str
    split: str
    lengths: dict[str, int]
    sessions: int
    ties: float  # the share of events at the same time as the user's one before
    time_step: str
    splits: dict[str, Part]
    report: Report  # of the prepare that made this version
    implications: list[str] = []

    def __str__(self) -> str:
        labels = list(self.splits["train"].positives)
        overview = {
            "version": f"{self.version} ({self.fingerprint[:12]})",
            "task": "click prediction" if labels else "next-item prediction (the log has no label)",
            "events": f"{self.events:,}",
            "users": f"{self.users:,}",
            "items": f"{self.items:,}",
            "time range": f"{self.first} to {self.last} UTC, in {self.time_step}",
            "history lengths": ", ".join(f"{name} {n:,}" for name, n in self.lengths.items()),
            "sessions": f"{self.sessions:,}, of {self.events / self.sessions:,.1f} events each",
            "ties": f"{self.ties:.1%} of events share the time of the one before",
            "split": self.split,
        }
        header = ["", "rows", "users", "median history", "cold users", "cold items"]
        table = [[*header, *("positives" if name == "label" else name for name in labels)]]
        for name, part in self.splits.items():
            counts = (f"{n:,}" for n in (part.rows, part.users, part.median_history))
            shares = (part.cold_users, part.cold_items, *part.positives.values())
            table.append([name, *counts, *(f"{share:.1%}" for share in shares)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in table)
        sections = [aligned(overview), "\n".join(lines), str(self.report)]
        if self.implications:
            sections.append("\n  ".join(["so", *self.implications]))
        return "\n\n".join(sections)


def inspect(dataset: Dataset | str | os.PathLike[str]) -> Inspection:
    """Lengths, sessions, ties, cold shares and positives, and what `prepare` found."""
    data = dataset if isinstance(dataset, Dataset) else Dataset.open(dataset)
    lengths = np.diff(data.histories.offsets)
    lengths = lengths[lengths > 0]
    quantiles = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}
    breaks = ties = step = 0
    for gaps in _gaps(data):
        breaks += int(np.sum(gaps > SESSION_GAP))
        ties += int(np.sum(gaps == 0))
        step = int(np.gcd.reduce(gaps[:100_000], initial=step))
    steps = (name for name, seconds in _STEPS.items() if step and step % (seconds * SECOND) == 0)
    counts = views.training_counts(data.view, data.meta.split, data.schema.items)
    cuts = f"valid from {show_time(data.valid_from)}, test from {show_time(data.test_from)}"
    result = Inspection(
        version=data.version,
        fingerprint=data.fingerprint,
        events=data.meta.events,
        users=data.schema.users - 1,
        items=data.schema.items - 1,
        first=show_time(data.meta.start),
        last=show_time(data.end - 1),
        split="leave-one-out" if data.leave_one_out else f"by time: {cuts}",
        lengths={name: int(np.quantile(lengths, q)) for name, q in quantiles.items()},
        sessions=len(lengths) + breaks,
        ties=ties / data.meta.events,
        time_step=next(steps, "fractions of a second" if step else "one step for each user"),
        splits={name: _part(data, data.view[f"rows.{name}"], *counts) for name in views.SPLITS},
        report=Report.model_validate(data.meta.report),
    )
    result.implications = list(_implications(result, data))
    return result


def _gaps(data: Dataset) -> Iterator[Array]:
    """The time from each event to its user's next, in pieces."""
    offsets, time = data.histories.offsets, data.histories.time
    for part in chunks(len(time) - 1):
        gaps = np.diff(time[part.start : part.stop + 1])
        firsts = offsets[(offsets > part.start) & (offsets <= part.stop)]
        yield np.delete(gaps, firsts - part.start - 1)


def _part(data: Dataset, rows: Array, of_users: Array, of_items: Array) -> Part:
    events = data.histories
    sample = rows[:: -(-len(rows) // _SAMPLE)]
    user = data.users_of(sample)
    start, seen = events.offsets[user], sample
    if not data.leave_one_out:
        seen = insertion_points([events.time], [data.request_time[sample] - 1], start, sample)
    labels = {name: events.codes[name][sample] for name in data.schema.labels}
    return Part(
        rows=len(rows),
        users=int(np.count_nonzero(np.diff(np.searchsorted(rows, events.offsets)))),
        positives={
            name: int(np.sum(codes == POSITIVE)) / max(int(np.sum(codes > 0)), 1)
            for name, codes in labels.items()
        },
        cold_users=float(np.mean(of_users[user] == 0)),
        cold_items=float(np.mean(of_items[events.item[sample]] == 0)),
        median_history=int(np.median(seen - start)),
    )


def _implications(found: Inspection, data: Dataset) -> Iterator[str]:
    test = found.splits["test"]
    if data.leave_one_out:
        yield "Leave-one-out trains on other users' futures: use it only to compare with papers."
    if found.time_step in ("days", "hours"):
        yield f"Times are whole {found.time_step}, so sessions mean nothing here (dsin uses them)."
    elif found.events < 1.5 * found.sessions:
        yield "Most sessions have one event, so a session model (dsin) has little to work with."
    if found.ties > 0.2 and not data.leave_one_out:
        yield "Many events share a time. They never see each other, and have no real order."
    if found.lengths["90%"] <= 100:
        yield "Nine in ten histories have at most 100 events, so searching them can gain little."
    if "category" not in data.schema.item_features:
        yield "Items have no category, which hard search (sim-hard) needs."
    if test.cold_users > 0.2:
        yield f"{test.cold_users:.0%} of test rows are of users that training never sees."
    if test.cold_items > 0.2:
        yield f"{test.cold_items:.0%} of test rows are of new items, known by their metadata alone."
    if test.users < 200:
        yield f"The test split has only {test.users} users, so its metrics are uncertain."
    for label in data.schema.labels:
        for name, part in found.splits.items():
            if part.positives[label] in (0, 1):
                yield f"Every {name} row has the same {label}: check the label, or its rule."
