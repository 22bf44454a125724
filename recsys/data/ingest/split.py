"""Where the log is cut into training, validation and test."""

import numpy as np

from recsys.data.codec.times import Clock, show_time
from recsys.data.dataset import Dataset
from recsys.data.ingest.options import Options
from recsys.data.layout import Arrays, Split
from recsys.data.store import Array
from recsys.data.views import SPLITS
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
    if valid is None:
        valid = _cut(times, 8, 10) if test is None else _cut(times[times < test], 8, 9)
    if test is None:
        test = _cut(times[times >= valid], 1, 2) if chosen else _cut(times, 9, 10)
        later = times[times > valid] if test == valid else ()
        test = int(np.min(later)) if len(later) else test  # many ties: validation gets them all
    return Split(leave_one_out=False, valid_from=valid, test_from=test, chosen=chosen)


def moved(times: Array, held: Dataset, valid: int | None, test: int | None) -> Split:
    """After an append: 80/10/10 again, or, if the user chose the cuts, as many rows held out."""
    if valid is not None or test is not None:
        return by_time(times, valid, test)
    earlier = held.meta.split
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
    if len(times) == 0:
        return 0  # that leaves a part empty, which `check` explains
    index = len(times) * numerator // denominator
    times.partition(index)
    return int(times[index])


def check(view: Arrays, split: Split, start: int, end: int) -> None:
    empty = [name for name in SPLITS if len(view[f"rows.{name}"]) == 0]
    if empty and split.leave_one_out:
        raise UserError("the valid and test splits are empty: no user has three rows to score")
    if empty:
        parts = " and ".join(f"the {name} split" for name in empty)
        raise UserError(
            f"{parts} would be empty: the log runs from "
            f"{show_time(start)} to {show_time(end - 1)} UTC, validation from "
            f"{show_time(split.valid_from)} and test from {show_time(split.test_from)}. "
            "Choose other cuts with --valid-from and --test-from"
        )
