"""A trained model on small samples of a split, which are the same for every model."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from recsys.data.batch import Batch
from recsys.data.rows import Rows
from recsys.data.sampler import chunks, history_lengths, rows_at
from recsys.data.store import POSITIVE, SECOND, Array
from recsys.evaluation import diagnostics
from recsys.evaluation.diagnostics import CANDIDATES
from recsys.model.ranker import Output
from recsys.training.engine import Engine

_REQUESTS = 32
_SEARCHES, _MOST_EVENTS = 512, 1 << 22  # rows for full attention, and the events behind them
_SHOWN = 100  # events of one user's attention, for each tower


def requests(engine: Engine, positions: Array) -> tuple[float, dict[str, Any]]:
    """Users rank the same candidates: the median milliseconds, and how their lists differ."""
    dataset = engine.dataset
    shown = _sample(positions, 50 * CANDIDATES)
    firsts = np.unique(dataset.histories.item[shown], return_index=True)[1]
    candidates = rows_at(dataset, shown[np.sort(firsts)[:CANDIDATES]])
    askers = shown[np.sort(np.unique(dataset.users_of(shown), return_index=True)[1])[:_REQUESTS]]

    def request(position: int) -> Rows:
        rows = rows_at(dataset, np.full(len(candidates), position))
        of_candidate = {name: candidates.codes[name] for name in dataset.schema.context}
        return replace(rows, item=candidates.item, codes={**rows.codes, **of_candidate})

    seconds, scores = [], []
    for position in askers:
        began = time.perf_counter()
        scores += engine.score([position], request, lambda _, out: out.logits[:, 0].cpu().numpy())
        seconds.append(time.perf_counter() - began)
    categories = dataset.catalog.items.get("category")
    diversity = diagnostics.diversity(candidates.item, np.stack(scores), categories)
    return 1000 * float(np.median(seconds)), diversity


def searches(engine: Engine, positions: Array) -> dict[str, dict[str, float | None]]:
    """For each tower that searches: how often it finds nothing, and `search_quality`."""
    model, dataset, batcher = engine.model, engine.dataset, engine.batcher
    towers: dict[str, Any] = {
        name: tower for name, tower in zip(model.names, model.towers, strict=True) if tower.searched
    }
    if not towers:
        return {}

    def judge(_: Batch, output: Output) -> dict[str, dict[str, Array]]:
        judged = {}
        for name, tower in towers.items():
            interest = output.interests[name]
            assert interest.attention is not None
            full = tower.opened(interest.attention.history.context.history(tower.searched))
            judged[name] = diagnostics.search_quality(interest.attention, full.attention)
            judged[name]["empty"] = (interest.found == 0).cpu().numpy()
        return judged

    sample = _sample(positions, _SEARCHES)
    lengths = history_lengths(dataset, sample)
    kept = max(1, int(lengths.cumsum().searchsorted(_MOST_EVENTS)))
    order = lengths[:kept].argsort()  # so that little of a batch is padding
    sources = (*model.inputs.sources, *(tower.searched for tower in towers.values()))
    batcher.inputs = replace(model.inputs, sources=tuple(dict.fromkeys(sources)))
    try:
        jobs = chunks(sample[order], lengths[order], copies=16)
        parts = engine.score(jobs, partial(rows_at, dataset), judge)
    finally:
        batcher.inputs = model.inputs
    return {
        name: {key: _mean([part[name][key] for part in parts]) for key in parts[0][name]}
        for name in towers
    }


def attention(engine: Engine, positions: Array) -> dict[str, Any]:
    """What each tower weighs for one positive row, whose history is among the longer ones."""
    dataset = engine.dataset
    sample = _sample(positions, _SEARCHES)
    for name in dataset.schema.labels[:1]:
        positive = dataset.histories.codes[name][sample] == POSITIVE
        sample = sample[positive] if positive.any() else sample
    lengths = history_lengths(dataset, sample)
    chosen = lengths.argsort(kind="stable")[len(sample) * 9 // 10]
    row = sample[[chosen]]

    def related(items: Array) -> Array:
        """Whether each shares a category with the candidate; without categories, is it."""
        candidate, categories = dataset.histories.item[row], dataset.catalog.items.get("category")
        if categories is None:
            return items == candidate
        bags = categories.take(items)
        shared = np.r_[0, np.isin(bags.values, categories.take(candidate).values).cumsum()]
        return np.diff(shared[bags.offsets]) > 0

    def weighed(batch: Batch, output: Output) -> dict[str, Any]:
        towers = {}
        for name, interest in output.interests.items():
            if (seen := interest.attention) is None:
                continue
            real = seen.positions[0] >= 0
            weights, order = seen.weights[0].mean(0)[real].abs().sort(descending=True, stable=True)
            events = seen.positions[0][real][order[:_SHOWN]]
            if len(events):
                slots = seen.history.slots[events].cpu().numpy()
                towers[name] = {
                    "age_seconds": ((batch.now - seen.history.times[events]) / SECOND).tolist(),
                    "weight": weights[:_SHOWN].tolist(),
                    "related": related(batch.item_ids[slots]).tolist(),
                }
        return towers

    user, item, _ = dataset.describe(row).row(0)
    return {
        "user_id": user,
        "item_id": item,
        "events": int(lengths[chosen]),
        "related_by": "category" if "category" in dataset.catalog.items else "item",
        "towers": engine.score([row], partial(rows_at, dataset), weighed)[0],
    }


def _sample(positions: Array, count: int) -> Array:
    """In random order, so that any first part of it is a fair sample too."""
    size = min(count, len(positions))
    return positions[np.random.default_rng(0).choice(len(positions), size, replace=False)]


def _mean(parts: list[Array]) -> float | None:
    values = np.concatenate(parts).astype(float)
    return None if np.isnan(values).all() else float(np.nanmean(values))
