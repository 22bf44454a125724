"""Where the log is cut into training, validation and test."""

import numpy as np

from recsys.data.codec.times import Clock, show_time
from recsys.data.dataset import Dataset
from recsys.data.ingest.options import Options
from recsys.data.ingest.report import Report
from recsys.data.layout import Arrays, Split
from recsys.data.store import Array
from recsys.data.views import SPLITS, scored
from recsys.errors import UserError


def given_cuts(options: Options, clock: Clock) -> tuple[int | None, int | None]:
    if options.leave_one_out and (options.valid_from or options.test_from):
        raise UserError("--leave-one-out does not split by time: drop --valid-from and --test-from")
    valid = clock.read_one(options.valid_from, "--valid-from") if options.valid_from else None
    test = clock.read_one(options.test_from, "--test-from") if options.test_from else None
    if valid is not None and test is not None and valid >= test:
        raise UserError(
            f"--valid-from ({show_time(valid)}) must be before --test-from ({show_time(test)})"
        )
    return valid, test


def by_time(times: Array, valid: int | None, test: int | None) -> Split:
    """Fill in the cuts that are not given, for 80/10/10 of the rows at `times` (reordered)."""
    chosen = valid is not None or test is not None
    if len(times) == 0:
        raise UserError("no row has a label, so there is nothing to train on")
    if test is None and valid is not None:
        test = _cut(times[times >= valid], 1, 2)
    if test is None:
        valid, test = _cut(times, 8, 10), _cut(times, 9, 10)
        if test == valid == times.max():  # the last time has the rows of both parts
            valid = None
        elif test == valid:
            test = _after(times, valid)
    if valid is None:
        valid = _cut(times[times < test], 8, 9)
    return Split(leave_one_out=False, valid_from=valid, test_from=test, chosen=chosen)


def moved(times: Array, held: Dataset, valid: int | None, test: int | None) -> Split:
    """After an append: 80/10/10 again, or, if the user chose the cuts, as many rows held out."""
    earlier = held.meta.split
    if valid is not None or test is not None:
        split = by_time(times, valid, test)
        if valid is None and split.valid_from < earlier.valid_from < split.test_from:
            return by_time(times, earlier.valid_from, test)
        if test is None and split.test_from < earlier.test_from:
            return by_time(times, valid, earlier.test_from)
        return split
    if earlier.chosen:
        tested = len(times) - len(held.rows("test"))
        valid = _cut(times, max(tested - len(held.rows("valid")), 0), len(times))
        test = _cut(times, max(tested, 0), len(times))
    else:
        valid, test = _cut(times, 8, 10), _cut(times, 9, 10)
    # Late events must not move a cut back over rows that a model has trained on.
    valid, test = max(valid, earlier.valid_from), max(test, earlier.test_from)
    if not np.any((times >= valid) & (times < test)):  # one time has the rows of both parts
        valid = int(times.max(where=times < test, initial=earlier.valid_from))
    return earlier.model_copy(update={"valid_from": valid, "test_from": test})


def _cut(times: Array, numerator: int, denominator: int) -> int:
    """The time at that share of the rows, but not the first time if there is another."""
    if len(times) == 0:
        return 0  # that leaves a part empty, which `check` explains
    index = len(times) * numerator // denominator
    times.partition(index)
    cut = int(times[index])
    return _after(times, cut) if cut == times.min() else cut


def _after(times: Array, time: int) -> int:
    """The next time, or the last if there is none."""
    return int(times.min(where=times > time, initial=times.max()))


def check(view: Arrays, split: Split, start: int, end: int, report: Report) -> None:
    """Refuse an empty part, and report the rows that are in none."""
    empty = [name for name in SPLITS if len(view[f"rows.{name}"]) == 0]
    if empty and split.leave_one_out:
        raise UserError("the valid and test splits are empty: no user has three rows to score")
    if len(late := _straddling(view, split)):
        what = "rows shown before a cut with an outcome_time after it, kept as history only"
        report.note(what, len(late), f"one shown at {show_time(int(late.min()))}")
    if not empty:
        return
    advice = "Choose other cuts with --valid-from and --test-from"
    if len(late):
        advice = (
            f"{len(late):,} rows are in no split, as their outcome_time is past a cut. {advice}"
        )
    elif not split.chosen:
        advice = "The rows to score need three different times; --leave-one-out goes by their order"
    elif "train" not in empty:
        advice += "; to train on every row, `recsys train --to-end` takes in both parts"
    raise UserError(
        f"{' and '.join(f'the {name} split' for name in empty)} would be empty: the log runs from "
        f"{show_time(start)} to {show_time(end - 1)} UTC, validation from "
        f"{show_time(split.valid_from)} and test from {show_time(split.test_from)}. {advice}"
    )


def _straddling(view: Arrays, split: Split) -> Array:
    """When each row was shown that has a cut between then and its outcome."""
    if not view.path("request_time").exists():
        return np.zeros(0, np.int64)
    cuts, pieces = [split.valid_from, split.test_from], []
    for rows in scored(view):
        shown, known = view["request_time"][rows], view["time"][rows]
        pieces.append(shown[np.any([(shown < cut) & (known >= cut) for cut in cuts], axis=0)])
    return np.concatenate(pieces)
