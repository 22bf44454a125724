"""A run's folder.

config.yaml            every setting, defaults included
run.json               the dataset and the version of it that the run is pinned to
checkpoints/step-N/    the last few and the best
metrics.json           written when training ends
tensorboard/
"""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

from recsys import config as configs
from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.errors import UserError
from recsys.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        run = cls(Path(folder))
        if not run.exists():
            raise UserError(f"{folder} is not a run: `recsys train --out {folder}` makes one")
        return run

    def exists(self) -> bool:
        return (self.folder / "run.json").is_file()

    def create(self, config: Config, dataset: Dataset) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        (self.folder / "config.yaml").write_text(settings)
        facts = {
            "data": str(dataset.path.resolve()),
            "version": dataset.version,
            "fingerprint": dataset.fingerprint,
            "job": os.environ.get("RECSYS_JOB_ID"),
        }
        (self.folder / "run.json").write_text(json.dumps(facts, indent=2))

    def facts(self) -> dict:
        return json.loads((self.folder / "run.json").read_text())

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
        folders = (self.folder / "checkpoints").glob("step-*")
        return sorted(int(folder.name.removeprefix("step-")) for folder in folders)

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
        for step in self.steps()[:-keep]:
            if step != best:
                shutil.rmtree(self.checkpoint_folder(step))
