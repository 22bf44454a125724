"""A comparison's folder.

comparison.json                the dataset, and the configs asked for so far
runs/DIGEST/seed-N/            an ordinary run
runs/DIGEST/seed-N/SPLIT.json  its measurement, written last
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from recsys.config.comparison import Entry
from recsys.data.dataset import Dataset
from recsys.errors import UserError
from recsys.training.run import Run

_PLAN = "comparison.json"


@dataclass(frozen=True)
class Folder:
    path: Path

    def add(self, asked: Sequence[Entry], dataset: Dataset) -> list[Entry]:
        """Record the entries, and return all that the folder then holds."""
        path = self.path
        if not (path / _PLAN).exists() and (path.is_file() or any(path.glob("[!.]*"))):
            raise UserError(f"{path} is not empty, and is not a comparison: choose another --out")
        _check_one_task(asked)
        path.mkdir(parents=True, exist_ok=True)
        with self.locked():
            held = self.entries(dataset)
            for entry in asked:
                held = [other for other in held if not entry.replaces(other)] + [entry]
            _check_one_task(held)
            plan = {"fingerprint": dataset.fingerprint, "entries": list(map(asdict, held))}
            Run(path).write(_PLAN, json.dumps(plan, indent=2))
        return held

    def entries(self, dataset: Dataset) -> list[Entry]:
        if not (self.path / _PLAN).exists():
            return []
        plan = _read(self.path / _PLAN)
        if plan["fingerprint"] != dataset.fingerprint:
            raise UserError(
                f"{self.path} compares models on another dataset than {dataset.path}, or on an "
                "earlier version of it: choose another --out"
            )
        return [Entry(**entry) for entry in plan["entries"]]

    def run(self, entry: Entry, seed: int) -> Run:
        return Run(self.path / entry.folder / f"seed-{seed}")

    def measurements(self, entry: Entry, split: str) -> list[dict[str, Any]]:
        files = (self.path / entry.folder).glob(f"seed-*/{split}.json")
        return sorted(map(_read, files), key=lambda measurement: measurement["seed"])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Several processes may fill one folder, each with its own configs."""
        with FileLock(self.path / ".lock"):
            yield


def _check_one_task(listed: Sequence[Entry]) -> None:
    by_head = {entry.head: entry.source for entry in listed}
    if len(by_head) > 1:
        raise UserError(
            f"{by_head['click']} predicts clicks and {by_head['next-item']} ranks next items, so "
            "they have no metric in common: compare each kind with its own --out"
        )


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged: delete it to have it made again") from None
