"""The figures of a comparison. Each gives None if the results have nothing for it."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from recsys.evaluation.diagnostics import CANDIDATES, TOP
from recsys.evaluation.report.drawing import (
    COLOURS,
    GREY,
    INK,
    canvas,
    colour,
    fitted,
    leaders,
    legend,
    log_x,
)
from recsys.evaluation.standings import Json, title

_FEWEST_ROWS = 100  # of a band of history lengths that is drawn
_MOST_TOWERS = 10  # in the picture of attention
_AGES = {
    "1 s": 1,
    "1 min": 60,
    "1 hour": 3600,
    "1 day": 86_400,
    "1 month": 2.63e6,
    "1 year": 3.16e7,
}


def gaps(results: Json) -> Figure | None:
    models, main = results["models"], results["metric"]
    if len(models) < 2:
        return None
    figure = canvas(0.9 + 0.36 * len(models))
    axes, best = figure.subplots(), models[0]["metrics"][main]["mean"]
    axes.axvline(0, color=INK, linewidth=1)
    for rank, model in enumerate(models):
        metric, shade = model["metrics"][main], colour(rank)
        axes.plot(metric["gap_interval"] or [0, 0], [rank, rank], color=shade, lw=7, alpha=0.3)
        seeds = np.array(metric["by_seed"]) - best
        axes.plot(seeds, np.full(len(seeds), rank), "|", color=shade, ms=12)
        axes.plot(metric["gap"], rank, "o", color=shade, ms=8)
    axes.set_yticks(range(len(models)), [fitted(model["name"]) for model in models])
    axes.set(ylim=(len(models) - 0.4, -0.6), xlabel=f"{title(main)} minus the best model's")
    scores = [f"{model['metrics'][main]['mean']:.4f}  {model['verdict']}" for model in models]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(models)), scores)
    for side in (axes, right):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)
    return figure


def cost(results: Json) -> Figure:
    models, main, figure = results["models"], results["metric"], canvas(3.9)
    quality = [model["metrics"][main]["mean"] for model in models]
    labels = {
        "train_seconds": "seconds to train",
        "request_ms": f"ms to score {CANDIDATES} candidates",
    }
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        costs = np.array([model["cost"][key] for model in models])
        front = np.flatnonzero(costs == np.minimum.accumulate(costs))  # none better is cheaper
        axes.plot(costs[front], np.take(quality, front), ":", color=GREY)
        for rank, point in reversed(list(enumerate(zip(costs, quality, strict=True)))):
            layer = {"zorder": 3 + len(models) - rank}
            axes.plot(*point, "o", color=colour(rank), ms=16, mec="white", **layer)
            number = {"color": "white", "size": 8, "weight": "bold", "ha": "center"}
            axes.text(*point, str(rank + 1), va="center_baseline", **number, **layer)
        log_x(axes)
        axes.margins(y=0.1)
        axes.set_xlabel(label)
    figure.axes[0].set_ylabel(title(main))
    legend(
        figure, [(f"{i}. {m['name']}", shade) for i, (m, shade) in enumerate(leaders(results), 1)]
    )
    return figure


def sweep(results: Json) -> Figure | None:
    """A panel for each swept key, with a line through the models that differ in it alone."""
    models, main = results["models"], results["metric"]
    keys = list(dict.fromkeys(key for model in models for key in model["swept"]))[:3]
    if not keys:
        return None
    figure, shades = canvas(3.6), dict[str, str]()
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        lines: dict[str, dict[str, float]] = defaultdict(dict)
        for model in (model for model in models if key in model["overrides"]):
            apart = model["overrides"].items() - results["overrides"].items()
            rest = sorted(f"{k.rpartition('.')[2]}={v}" for k, v in apart if k != key)
            line = lines[" ".join([Path(model["config"]).name, *rest])]
            line[model["overrides"][key]] = model["metrics"][main]["mean"]
        values = sorted({value for line in lines.values() for value in line}, key=_by_size)
        for name, line in list(lines.items())[: len(COLOURS)]:
            places = [place for place, value in enumerate(values) if value in line]
            shade = shades.setdefault(name, colour(len(shades)))
            axes.plot(places, [line[values[place]] for place in places], "o-", color=shade)
        axes.set_xticks(range(len(values)), [fitted(value, 12) for value in values])
        axes.set(xlabel=fitted(key), ylabel=title(main))
    legend(figure, list(shades.items())[: len(COLOURS)])
    return figure


def _by_size(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return np.inf, value


def history(results: Json) -> Figure | None:
    main, best = results["metric"], results["models"][0]["by_history_length"]
    kept = [i for i, b in enumerate(best) if b["rows"] >= _FEWEST_ROWS and b[main] is not None]
    if len(kept) < 2:
        return None
    figure = canvas(3.7)
    axes = figure.subplots()
    for model, shade in leaders(results):
        bands = model["by_history_length"]
        axes.plot([bands[i][main] - best[i][main] for i in kept], "o-", color=shade)
    ticks = [
        (f"{band['from']:,} to {band['from'] * 10 - 1:,}" if band["from"] else "none")
        + f"\n{band['rows']:,} rows\nbest: {band[main]:.3f}"
        for band in (best[i] for i in kept)
    ]
    axes.set_xticks(range(len(kept)), ticks)
    axes.set(xlabel="events in the history", ylabel=f"{title(main)} minus the best model's")
    axes.margins(x=0.12)
    legend(figure, [(model["name"], shade) for model, shade in leaders(results)])
    return figure


def learning(results: Json) -> Figure:
    main, figure = results["metric"], canvas(3.6)
    labels = {"step": "steps", "seconds": "seconds of training"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        for model, shade in reversed(leaders(results)):
            for seed, curve in enumerate(model["curves"]):
                points = np.array([[p[key], p[main]] for p in curve], float).reshape(-1, 2)
                axes.plot(*points.T, ".-", color=shade, alpha=0.25 if seed else 1)
        axes.set(xlabel=label, xlim=(0, None))
    figure.axes[0].set_ylabel(f"validation {title(main)}")
    legend(figure, [(model["name"], shade) for model, shade in leaders(results)])
    return figure


def calibration(results: Json) -> Figure | None:
    if results["models"][0]["calibration"] is None:
        return None
    figure = canvas(3.3)
    axes = figure.subplots()
    axes.axhline(0, color=INK, linewidth=1)
    for model, shade in reversed(leaders(results)):
        predicted, observed = (np.array(model["calibration"][k]) for k in ("predicted", "observed"))
        axes.plot(predicted, observed - predicted, "o-", color=shade)
    axes.set(xlabel="predicted probability", ylabel="observed rate minus predicted")
    legend(figure, [(model["name"], shade) for model, shade in leaders(results)])
    return figure


def search(results: Json) -> Figure | None:
    bars = [
        (model["name"] + f": {tower}" * (len(model["search"]) > 1), found, colour(rank))
        for rank, model in enumerate(results["models"])
        for tower, found in model["search"].items()
    ]
    if not bars:
        return None
    figure = canvas(1 + 0.36 * len(bars))
    labels = {
        "recall": f"top {TOP} events recalled",
        "weight": "attention kept",
        "empty": "empty searches",
    }
    names, searches, shades = zip(*bars, strict=True)
    for axes, (key, label) in zip(figure.subplots(1, 3, sharey=True), labels.items(), strict=True):
        shares = [found[key] or 0 for found in searches]
        drawn = axes.barh(range(len(bars)), shares, 0.6, color=shades)
        if key != "empty":
            chance = [found["chance"] or 0 for found in searches]
            axes.plot(chance, range(len(bars)), "|", color=INK, ms=20, mew=1.5)
        axes.bar_label(
            drawn, ["–" if s[key] is None else f"{s[key]:.0%}" for s in searches], padding=4
        )
        axes.set(xlabel=label, xlim=(0, 1.25), xticks=[0, 0.5, 1], ylim=(len(bars) - 0.4, -0.6))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.tick_params(axis="y", length=0)
        axes.grid(False, axis="y")
    figure.axes[0].set_yticks(range(len(bars)), [fitted(name) for name in names])
    return figure


def attention(results: Json) -> Figure | None:
    lanes = [
        (f"{model['name']}: {tower}", events)
        for model in results["models"]
        for tower, events in model["attention"]["towers"].items()
    ][:_MOST_TOWERS]
    if not lanes:
        return None
    figure = canvas(1 + 0.48 * len(lanes))
    axes = figure.subplots()
    for lane, (_, events) in enumerate(lanes):
        ages, weights = np.maximum(events["age_seconds"], 1), np.array(events["weight"])
        heights = 0.82 * weights / max(weights.max(), 1e-12)
        shades = np.where(events["related"], COLOURS[1], GREY).tolist()
        axes.vlines(ages, lane, lane - heights, colors=shades, linewidth=1.2, alpha=0.8)
        axes.scatter(ages, lane - heights, 9, shades, linewidths=0)
    log_x(axes)
    low, high = axes.get_xlim()
    ticks = {label: age for label, age in _AGES.items() if low <= age <= high}
    if len(ticks) > 1:
        axes.set_xticks(list(ticks.values()), list(ticks))
    axes.set_yticks(range(len(lanes)), [fitted(name) for name, _ in lanes], va="bottom")
    axes.set(xlim=(high, low), ylim=(len(lanes) - 0.9, -1))
    axes.set_xlabel("age of the event" + " in seconds" * (len(ticks) < 2))
    axes.tick_params(axis="y", length=0)
    related_by = results["models"][0]["attention"]["related_by"]
    legend(figure, [(f"same {related_by}", COLOURS[1]), ("other", GREY)])
    return figure


ALL = {
    f.__name__: f for f in (gaps, cost, sweep, history, learning, calibration, search, attention)
}
