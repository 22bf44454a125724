"""Metrics of predicted click probabilities. One that is undefined for the rows is None."""

from typing import Any

import numpy as np
import torch

from recsys.data.rows import runs_of
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.evaluation.bands import by_history_length

METRICS = {"auc": 1, "gauc": 1, "logloss": -1, "ece": -1}  # and which way is better


def report(labels: Array, scores: Array, users: Array, lengths: Array) -> dict[str, Any]:
    """All metrics, overall and by the length of the history behind the row."""
    if bad := np.count_nonzero(~np.isfinite(scores)):
        raise UserError(f"{bad} of {len(scores)} scores are not finite: the model has diverged")
    bands = by_history_length(lengths, lambda at: metrics(labels[at], scores[at], users[at]))
    return metrics(labels, scores, users) | bands


def metrics(labels: Array, scores: Array, users: Array) -> dict[str, Any]:
    if len(labels) == 0:
        return {"rows": 0} | dict.fromkeys(METRICS)
    labels, scores = labels.astype(bool), scores.astype(np.float64)
    gauc, left_out = grouped_auc(labels, scores, users)
    return {
        "rows": len(labels),
        "auc": grouped_auc(labels, scores, np.zeros(len(labels), np.int8))[0],
        "gauc": gauc,
        "gauc_users_left_out": left_out,
        "logloss": float(log_losses(labels, scores).mean()),
        "calibration": float(scores.sum() / labels.sum()) if labels.any() else None,
        "ece": calibration_error(labels, scores),
        "positive_rate": float(labels.mean()),
    }


def calibration_error(labels: Array, scores: Array) -> float:
    """Over 20 equal bins."""
    # Imported here, as it takes half a second that commands without metrics need not spend.
    from torchmetrics.functional.classification import binary_calibration_error

    return float(binary_calibration_error(torch.tensor(scores), torch.tensor(labels).long(), 20))


def log_losses(labels: Array, scores: Array) -> Array:
    return -np.log(np.where(labels, scores, 1 - scores).clip(1e-7))


def grouped_auc(labels: Array, scores: Array, groups: Array) -> tuple[float | None, int]:
    """The groups' AUCs, weighted by their rows, and how many groups lacked one of the labels."""
    _, aucs, rows = auc_of_each(labels, scores, groups)
    return float(np.average(aucs, weights=rows)) if rows.any() else None, int((rows == 0).sum())


def auc_of_each(labels: Array, scores: Array, groups: Array) -> tuple[Array, Array, Array]:
    """The distinct groups, their AUCs and their rows; both 0 for a group that lacks a label.

    By rank sums in float64, ties sharing their rank, so it stays exact on any number of rows.
    """
    order = np.lexsort((scores, groups))
    labels, scores, bounds = labels[order], scores[order], runs_of(groups[order])
    ties = np.union1d(runs_of(scores), bounds)
    rows = np.diff(bounds)
    ranks = np.repeat((ties[:-1] + ties[1:] + 1) / 2, np.diff(ties)) - np.repeat(bounds[:-1], rows)
    positives = np.add.reduceat(labels, bounds[:-1], dtype=np.float64)
    wins = np.add.reduceat(ranks * labels, bounds[:-1]) - positives * (positives + 1) / 2
    pairs = positives * (rows - positives)
    return groups[order[bounds[:-1]]], wins / pairs.clip(1), rows * (pairs > 0)
