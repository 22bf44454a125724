"""A run's folder.

config.yaml            every setting, defaults included
run.json               the version of the dataset that the run is pinned to, and which rows
checkpoints/step-N/    the last few and the best
metrics.json           written when training ends
tensorboard/
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from recsys import config as configs
from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.layout import sync
from recsys.errors import UserError
from recsys.folders import require
from recsys.training.checkpoint import Checkpoint, naming


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        return cls(require(folder, "run").parent)

    def exists(self) -> bool:
        return (self.folder / "run.json").is_file()

    def create(self, config: Config, dataset: Dataset, **facts: Any) -> None:
        data = {
            "data": str(dataset.path.resolve()),
            "version": dataset.version,
            "fingerprint": dataset.fingerprint,
        }
        self.write("run.json", json.dumps(data | facts, indent=2))
        self.write("config.yaml", yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
        (self.folder / "metrics.json").unlink(missing_ok=True)  # it marks a run that has ended

    def write(self, name: str, text: str) -> None:
        """Whole and on disk, or not at all."""
        draft = self.folder / f".{name}"
        with naming(self.folder / name):
            draft.write_text(text)
            sync(draft)
        draft.replace(self.folder / name)
        sync(self.folder)

    def facts(self) -> dict[str, Any]:
        try:
            return json.loads((self.folder / "run.json").read_bytes())
        except ValueError:
            raise UserError(f"{self.folder / 'run.json'} is damaged") from None

    def check_held_out(self) -> None:
        """Before reporting metrics on the validation or test rows."""
        if self.facts().get("to_end"):
            raise UserError(
                f"{self.folder} was trained to the end of the log, so no rows are left to measure "
                "it on: evaluate a run made without --to-end"
            )

    def config(self) -> Config:
        return configs.load(self.folder / "config.yaml")

    def dataset(self, path: str | Path | None = None) -> Dataset:
        """The data as it was when the run began, from where it was then unless it has moved."""
        facts = self.facts()
        dataset = Dataset.open(path or facts["data"], facts["version"])
        if dataset.fingerprint != facts["fingerprint"]:
            raise UserError(f"{dataset.path} is not the dataset that {self.folder} was trained on")
        return dataset

    def checkpoint_folder(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step}"

    def steps(self) -> list[int]:
        ends = (path.name.removeprefix("step-") for path in self.folder.glob("checkpoints/step-*"))
        return sorted(int(end) for end in ends if end.isdecimal())

    def latest(self) -> Checkpoint:
        if not (steps := self.steps()):
            raise UserError(f"{self.folder} has no checkpoint yet")
        return Checkpoint(self.checkpoint_folder(steps[-1]))

    def best(self) -> Checkpoint:
        """The checkpoint with the best validation metric; the latest if none was defined."""
        latest = self.latest()
        step = latest.progress["best_step"]
        return latest if step is None else Checkpoint(self.checkpoint_folder(step))

    def prune(self, keep: int, best: int | None) -> None:
        """A checkpoint is hidden before it is removed, so a kill leaves no half of one in view."""
        for step in self.steps()[:-keep]:
            if step != best:
                folder = self.checkpoint_folder(step)
                folder.replace(folder.with_name(f".{folder.name}.pruned"))
        sync(self.folder / "checkpoints")
        for hidden in self.folder.glob("checkpoints/.step-*"):  # also what killed jobs left
            shutil.rmtree(hidden, ignore_errors=True)
