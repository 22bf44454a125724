"""Metrics by how much history a row had."""

from collections.abc import Callable
from typing import Any

import numpy as np

from recsys.data.store import Array

_SHORTEST = np.r_[0, 10 ** np.arange(7)]  # histories of 0, 1-9, 10-99, ... events


def by_history_length(lengths: Array, measure: Callable[[Array], dict[str, Any]]) -> dict[str, Any]:
    """`measure` is given the mask of each band that has rows."""
    bands = _SHORTEST[_SHORTEST.searchsorted(lengths, side="right") - 1]
    found = [{"from": int(band)} | measure(bands == band) for band in np.unique(bands)]
    return {"by_history_length": found}
