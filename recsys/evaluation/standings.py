"""From measured runs to an order of models, and to what can be said of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np

from recsys.data.store import Array
from recsys.evaluation import click, ranking
from recsys.evaluation.bootstrap import interval, seed_noise

_BETTER = click.METRICS | ranking.METRICS
_FEWEST_USERS = 20  # with fewer, a bootstrap's intervals are far too narrow to judge by
_CHEAPER = 2 / 3  # of the best model's time; a smaller saving is within the noise of timing

Json = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    name: str
    about: Json  # passed on as it is
    runs: Sequence[Json]  # a measurement for each seed


def title(metric: str) -> str:
    return "log loss" if metric == "logloss" else metric.upper()


def standings(contenders: Sequence[Contender]) -> Json:
    """The models by their first metric, each with its gap to the best one."""
    first = contenders[0].runs[0]
    names = list(first["resampled"])
    main = names[0]

    def by_seed(contender: Contender, name: str) -> list[float]:
        return [run["metrics"][name] for run in contender.runs]

    def resampled(contender: Contender, name: str) -> Array:
        return np.array([run["resampled"][name] for run in contender.runs], float).mean(0)

    def measure(contender: Contender, name: str) -> Json:
        own, bests, values = (
            by_seed(contender, name),
            by_seed(best, name),
            resampled(contender, name),
        )
        if None in own:  # such as GAUC, where no user has both labels
            return dict.fromkeys(["mean", "interval", "by_seed", "gap", "gap_interval"])
        gaps = values - resampled(best, name) + seed_noise(own, bests) * (contender is not best)
        return {
            "mean": fmean(own),
            "interval": interval(values + seed_noise(own)),
            "by_seed": own,
            "gap": fmean(own) - fmean(bests),
            "gap_interval": interval(gaps),
        }

    ordered = sorted(contenders, key=lambda each: -_BETTER[main] * fmean(by_seed(each, main)))
    best, models = ordered[0], []
    for contender in ordered:
        metrics = {name: measure(contender, name) for name in names}
        low, high = metrics[main]["gap_interval"] or (0, 0)
        verdict = "tied" if low <= 0 <= high else "behind"
        verdict = "unknown" if first["users"] < _FEWEST_USERS else verdict
        models.append(
            {"name": contender.name, "verdict": "best" if contender is best else verdict}
            | contender.about
            | {"metrics": metrics}
            | _behaviour(contender.runs, main)
        )
    facts = {"metric": main, "rows": first["metrics"]["rows"], "users": first["users"]}
    return facts | {"answer": _answer(models, main, first["users"]), "models": models}


def _behaviour(runs: Sequence[Json], main: str) -> Json:
    """Means over seeds, but medians for timings; what has no mean is the first seed's."""
    bands = zip(*(run["metrics"]["by_history_length"] for run in runs), strict=True)
    return {
        "seeds": [run["seed"] for run in runs],
        "cost": {key: median(run["cost"][key] for run in runs) for key in runs[0]["cost"]},
        "diversity": _means([run["diversity"] for run in runs]),
        "search": {
            name: _means([run["search"][name] for run in runs]) for name in runs[0]["search"]
        },
        "by_history_length": [
            {"from": band[0]["from"], "rows": band[0]["rows"], main: _mean(b[main] for b in band)}
            for band in bands
        ],
        "curves": [run["curve"] for run in runs],
        "calibration": runs[0]["calibration"],
        "attention": runs[0]["attention"],
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _means(records: Sequence[Mapping[str, Any]]) -> Json:
    return {key: _mean(record[key] for record in records) for key in records[0]}


def _answer(models: Sequence[Json], main: str, users: int) -> list[str]:
    """A headline, then the sentences that back it."""
    best, *others = models
    name, score = best["name"], f"{title(main)} {best['metrics'][main]['mean']:.4f}"
    if not others:
        return [f"{name} scores {score}.", "Add a second config to have something to compare."]
    if users < _FEWEST_USERS:
        return [
            "There are too few users to tell.",
            f"{name} leads with {score}, but on {users} users; a verdict needs {_FEWEST_USERS}.",
        ]

    def lead(other: Json) -> str:
        gap = other["metrics"][main]
        low, high = (0 - end for end in reversed(gap["gap_interval"]))
        return f"{0 - gap['gap']:.4f} ahead of {other['name']} (95%: {low:+.4f} to {high:+.4f})"

    tied = [model for model in others if model["verdict"] == "tied"]
    single = any(len(model["seeds"]) == 1 for model in models)
    caveat = ["With one seed, the luck of training is not counted: add --seeds 3."] * single
    if not tied:
        doubt = " on this seed" if len(best["seeds"]) == 1 or len(others[0]["seeds"]) == 1 else ""
        detail = f"It scores {score}, {lead(others[0])}."
        return [f"Use {name}: its lead is real{doubt}.", detail, *caveat]
    lines = [f"It scores {score}, {lead(tied[0])}."]
    if len(tied) > 1:
        lines.append(f"Also within noise of it: {', '.join(model['name'] for model in tied[1:])}.")
    if behind := [model for model in others if model["verdict"] == "behind"]:
        more = f" and {len(behind) - 1} more" * (len(behind) > 1)
        lines.append(f"Its lead over {behind[0]['name']}{more} is beyond noise.")
    cheapest = min(tied, key=lambda model: model["cost"]["request_ms"])
    ratio = cheapest["cost"]["request_ms"] / best["cost"]["request_ms"]
    if ratio < _CHEAPER:
        lines.append(
            f"If cost matters, use {cheapest['name']}: it scores {1 / ratio:.1f}× as fast."
        )
    return [f"Use {name}, but its lead may be chance.", *lines, *caveat]
