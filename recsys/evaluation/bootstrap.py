"""Metrics on resamples of the users. One user's rows are not independent, so they stay together.

The resamples depend on the rows' users alone. Models measured on the same rows therefore meet the
same resamples, and their differences are paired.
"""

from collections.abc import Sequence

import numpy as np

from recsys.data.rows import runs_of
from recsys.data.store import Array
from recsys.evaluation import click, ranking
from recsys.ops.kernels import kernel

RESAMPLES = 1000
_MOST_UNITS = 8192  # more users are dealt out to so many groups, which are resampled instead


class Bootstrap:
    """Each method gives a metric's [RESAMPLES] values, NaN where it is undefined."""

    def __init__(self, users: Array) -> None:
        distinct, user = np.unique(users, return_inverse=True)
        self.users, units = len(distinct), min(len(distinct), _MOST_UNITS)
        rng = np.random.default_rng(0)
        self._user, self._unit_of_user = user, rng.permutation(self.users) % units
        self.unit = self._unit_of_user[user]  # [rows]
        draws = (rng.integers(units, size=units) for _ in range(RESAMPLES))
        counts = np.array([np.bincount(drawn, minlength=units) for drawn in draws], np.uint8)
        self.counts = np.ascontiguousarray(counts.T)  # [units, RESAMPLES] how often each is drawn

    def clicks(self, labels: Array, scores: Array) -> dict[str, Array]:
        labels, scores = labels.astype(bool), scores.astype(np.float64)
        order = scores.argsort()
        _, aucs, rows = click.auc_of_each(labels, scores, self._user)
        return {
            "auc": _auc(labels[order], runs_of(scores[order]), self.unit[order], self.counts),
            "gauc": self._mean(self._unit_of_user, aucs, rows),
            "logloss": self._mean(self.unit, click.log_losses(labels, scores)),
        }

    def next_items(self, places: ranking.Places) -> dict[str, Array]:
        values = ranking.by_row(places.above, places.tied)
        return {name: self._mean(self.unit, values[name]) for name in ("ndcg@10", "hr@10", "mrr")}

    def _mean(self, unit: Array, values: Array, weights: Array | None = None) -> Array:
        weights = np.ones(len(values)) if weights is None else weights
        sums = [np.bincount(unit, each, len(self.counts)) for each in (values * weights, weights)]
        total, weight = np.stack(sums) @ self.counts
        with np.errstate(invalid="ignore"):
            return total / weight


@kernel
def _auc(labels: Array, ties: Array, unit: Array, counts: Array) -> Array:
    """One pass over the rows, by ascending score, for all resamples at once."""
    size = counts.shape[1]
    wins, positives, negatives = np.zeros(size), np.zeros(size), np.zeros(size)
    tied = np.zeros((2, size))  # negatives and positives of the score at hand
    for t in range(len(ties) - 1):
        for row in range(ties[t], ties[t + 1]):
            side, drawn = tied[int(labels[row])], counts[unit[row]]
            for b in range(size):
                side[b] += drawn[b]
        for b in range(size):
            wins[b] += tied[1, b] * (negatives[b] + tied[0, b] / 2)
            negatives[b] += tied[0, b]
            positives[b] += tied[1, b]
        tied[:] = 0
    return wins / (positives * negatives)


def seed_noise(*models: Sequence[float]) -> Array:
    """[RESAMPLES] errors of a mean over seeds, or of the gap between two models' means.

    By Welch's t: resampling three seeds would call a lucky gap real far too often. A single seed
    shows no spread, and adds nothing.
    """
    spread = [seeds for seeds in models if len(seeds) > 1 and np.ptp(seeds) > 0]
    if not spread:
        return np.zeros(RESAMPLES)
    counts = np.array([len(seeds) for seeds in spread])
    variances = np.array([np.var(seeds, ddof=1) for seeds in spread]) / counts
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return variances.sum() ** 0.5 * np.random.default_rng(1).standard_t(freedom, RESAMPLES)


def interval(resampled: Array) -> list[float] | None:
    """The central 95%."""
    defined = resampled[np.isfinite(resampled)]
    return np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else None
