"""Why this score: what each tower weighed most."""

from typing import Any

import numpy as np

from recsys.data.dataset import Dataset
from recsys.model.ranker import Output
from recsys.model.tower import Attention

_SHOWN = 5  # events for each candidate and tower


def explain(dataset: Dataset, output: Output) -> list[dict[str, Any]]:
    """For each row and tower: how many events it `found`, the heaviest `events`, and its notes."""
    explained: list[dict[str, Any]] = [{} for _ in output.logits]
    for name, interest in output.interests.items():
        parts = {"found": interest.found.tolist()}
        if interest.attention is not None:
            parts["events"] = _heaviest(dataset, interest.attention)
        parts |= {key: note.tolist() for key, note in interest.notes.items()}
        for r, row in enumerate(explained):
            row[name] = {key: values[r] for key, values in parts.items()}
    return explained


def _heaviest(dataset: Dataset, attention: Attention) -> list[list[dict[str, Any]]]:
    history, weights = attention.history, attention.weights.mean(1).numpy()  # [R, K]
    positions = attention.positions.numpy()
    order = np.lexsort([-positions, -np.abs(weights), positions < 0])[:, :_SHOWN]
    positions, weights = (np.take_along_axis(a, order, 1) for a in (positions, weights))
    real = positions >= 0
    shown = positions[real]
    times = dataset.meta.time_style.write(history.times.numpy()[shown], dataset.meta.rules.clock)
    items = history.context.batch.item_ids[history.slots.numpy()[shown]]
    fields = {
        "item_id": dataset.codec.items.decode(items),
        "timestamp": [t.isoformat() for t in times] if times.dtype.is_temporal() else list(times),
        "weight": weights[real].tolist(),
    }
    if history.sizes is not None:
        fields["cluster_size"] = history.sizes.numpy()[shown].astype(int).tolist()
    events = (dict(zip(fields, each, strict=True)) for each in zip(*fields.values(), strict=True))
    return [[next(events) for _ in range(count)] for count in real.sum(1)]
