"""How a model behaves, apart from how well it ranks."""

from typing import Any

import numpy as np

from recsys.data.store import Array, Bags
from recsys.model.tower import Attention
from recsys.ops.indexed import at
from recsys.ops.noise import keyed

TOP = 10  # events of full attention, and results of a request
CANDIDATES = 200  # of a request
_BINS = 10


def calibration(labels: Array, scores: Array) -> dict[str, list[float]]:
    """The mean score and the click rate in bins of about equally many rows. Ties share a bin."""
    bins = np.quantile(scores, np.arange(1, _BINS) / _BINS).searchsorted(scores)
    rows = np.bincount(bins)
    return {
        name: (np.bincount(bins, values)[rows > 0] / rows[rows > 0]).tolist()
        for name, values in (("predicted", scores), ("observed", labels))
    }


def search_quality(searched: Attention, full: Attention) -> dict[str, Array]:
    """For each row, against attention over all that the search chose from; NaN if that is nothing.

    `recall`: how many of the TOP heaviest events were found. `weight`: how much of the attention
    lies on found events. `chance`: either one, for as many events picked at random.
    """
    real, weights = (full.positions >= 0).cpu().numpy(), full.weights.mean(1).cpu().numpy()
    everything, chosen = _events(full), _events(searched)
    found = real & np.stack([np.isin(a, b) for a, b in zip(everything, chosen, strict=True)])
    # Among equal weights the newest is heaviest, as in the search.
    heaviest = np.where(real, weights, -np.inf).argsort(axis=1, kind="stable")[:, -TOP:]
    recalled, events = np.take_along_axis(found, heaviest, 1).sum(1), real.sum(1)
    with np.errstate(invalid="ignore"):
        return {
            "recall": recalled / np.minimum(events, TOP),
            "weight": (weights * found).sum(1) / weights.sum(1),
            "chance": found.sum(1) / events,
        }


def _events(attention: Attention) -> Array:
    """[R, K] numbers that tell events apart across a batch's sources: by item, outcome and time."""
    history, positions = attention.history, attention.positions
    parts = history.slots, history.outcomes, history.times
    return keyed(*(at(part, positions, -1).cpu().numpy() for part in parts))


def diversity(items: Array, scores: Array, categories: Bags | None) -> dict[str, Any]:
    """Of each request's TOP results. All requests rank the same `items` [n]; `scores` is [Q, n]."""
    lists = items[np.argsort(-scores, axis=1, kind="stable")[:, :TOP]]
    shown, requests = np.unique(lists, return_counts=True)[1], len(lists)
    pairs = requests * (requests - 1) * lists.shape[1]
    kinds = categories and [len(np.unique(categories.take(top).values)) for top in lists]
    return {
        "categories": float(np.mean(kinds)) if kinds else None,  # distinct ones in a list
        "overlap": float((shown * (shown - 1)).sum() / pairs) if pairs else None,  # of two lists
    }
