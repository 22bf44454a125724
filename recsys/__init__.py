"""Rank items from a user's whole history. Each command is a function here, loaded on first use."""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from recsys.errors import UserError as UserError

if TYPE_CHECKING:
    from recsys.data.generate import generate as generate
    from recsys.data.ingest import prepare as prepare
    from recsys.data.inspect import inspect as inspect
    from recsys.serving.offline import recommend as recommend
    from recsys.serving.offline import score as score
    from recsys.serving.scorer import Scorer as Scorer
    from recsys.serving.server import serve as serve
    from recsys.training.accept import accept as accept
    from recsys.training.cluster import cluster as cluster
    from recsys.training.compare import compare as compare
    from recsys.training.evaluate import evaluate as evaluate
    from recsys.training.export import export as export
    from recsys.training.plan import plan as plan
    from recsys.training.trainer import train as train

_HOMES = {
    "generate": "data.generate",
    "prepare": "data.ingest",
    "inspect": "data.inspect",
    "train": "training.trainer",
    "evaluate": "training.evaluate",
    "compare": "training.compare",
    "cluster": "training.cluster",
    "plan": "training.plan",
    "accept": "training.accept",
    "export": "training.export",
    "score": "serving.offline",
    "recommend": "serving.offline",
    "serve": "serving.server",
    "Scorer": "serving.scorer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'recsys' has no attribute '{name}'")
    home = f"recsys.{_HOMES[name]}"
    if home in sys.modules or not gc.isenabled():
        return getattr(import_module(home), name)
    gc.disable()  # or a quarter of the import goes on searching torch's objects for garbage
    try:
        return getattr(import_module(home), name)
    finally:
        if not gc.get_freeze_count():  # to the oldest generation, which is seldom searched
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
