"""`recsys cluster`: the clustering step alone, on a run's best checkpoint."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from recsys.data.clusters import Clusters
from recsys.data.sources import Learned
from recsys.errors import UserError, suggest
from recsys.model.tower import Tower
from recsys.ops.cluster import Split
from recsys.training import world
from recsys.training.engine import Engine
from recsys.training.run import Run


def cluster(
    run: str | Path, split: Split | None = None, *, data: str | Path | None = None
) -> dict[str, dict[str, Any]]:
    """Cluster every history again, and report by tower. The run is left as it is.

    `split` tries another rule than the run's own; `data` is its dataset, if that has moved.
    """
    if split not in (None, *get_args(Split)):
        raise UserError(f"unknown split '{split}'; {suggest(str(split), get_args(Split))}")
    opened = Run.open(run)
    engine = Engine(opened.config(), opened.dataset(data), world.join())
    sources = {
        name: replace(source, split=split or source.split)
        for name, tower in zip(engine.model.names, engine.model.towers, strict=True)
        for source in cast(Tower, tower).sources
        if isinstance(source, Clusters)
    }
    if not sources:
        raise UserError(f"{run} has no tower that clusters histories, as the preset twin-v2 has")
    opened.best().restore(engine)
    batcher, reports = engine.batcher, {}
    for name, source in sources.items():
        batcher.inputs = replace(batcher.inputs, sources=(source,))
        engine.world.gather(None)  # the clock starts when every rank is ready
        began = time.perf_counter()
        engine.refresh()
        seconds = time.perf_counter() - began
        figures = _figures(batcher.learned[source.key], len(batcher.histories.item))
        reports[name] = {"split": source.split, **figures, "seconds": seconds}
    return reports


def _figures(learned: Learned, events: int) -> dict[str, Any]:
    clustered, clusters = int(learned["size"].sum()), len(learned["size"])
    return {
        "users": len(np.unique(learned["user"])),
        "events": events,
        "clustered_events": clustered,
        "clusters": clusters,
        "compression": clustered / clusters if clusters else None,
        "similarity": float(learned["cosine"].mean()) if clusters else None,
        "largest": int(learned["size"].max(initial=0)),
    }
