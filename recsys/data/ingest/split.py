"""Where the log is cut into training, validation and test."""

import numpy as np

from recsys.data.codec.times import Clock, show_time
from recsys.data.ingest.options import Options
from recsys.data.layout import Arrays, Split, Version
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


def moved(times: Array, earlier: Version, end: int, valid: int | None, test: int | None) -> Split:
    """After an append: 80/10/10 again, or, if the user chose the cuts, as far from the end."""
    if earlier.split.chosen and valid is None and test is None:
        shift = end - earlier.end
        valid, test = earlier.split.valid_from + shift, earlier.split.test_from + shift
    elif valid is None and test is None:
        split = by_time(times, None, None)
        # Late events must not move a cut back over rows that a model has trained on.
        later = {key: max(getattr(split, key), getattr(earlier.split, key)) for key in _CUTS}
        return split.model_copy(update=later)
    return by_time(times, valid, test)


_CUTS = ("valid_from", "test_from")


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
        raise UserError(
            f"{' and '.join(f'the {name} split' for name in empty)} would be empty: the log runs from "
            f"{show_time(start)} to {show_time(end - 1)} UTC, validation from "
            f"{show_time(split.valid_from)} and test from {show_time(split.test_from)}. "
            "Choose other cuts with --valid-from and --test-from"
        )
