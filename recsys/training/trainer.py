"""`recsys train`: step, validate, keep the best, stop."""

import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from recsys import config as configs
from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.sampler import fixed_sample
from recsys.errors import UserError, suggest
from recsys.training import checkpoint, world
from recsys.training.engine import Engine, ahead
from recsys.training.monitor import Monitor, watching
from recsys.training.run import Run
from recsys.training.tasks import task_for


@dataclass
class Progress:
    """With the seed, `step` fixes the position in the data and all random state."""

    step: int = 0
    samples: int = 0
    seconds: float = 0.0  # spent on steps, batch building included
    best_step: int | None = None
    valid: dict[str, Any] = field(default_factory=dict)  # at the best step, or else the last
    stale: int = 0  # validations since the best
    curve: list[dict[str, Any]] = field(default_factory=list)


def train(
    config: str | Path | Config,
    data: str | Path,
    out: str | Path,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    *,
    resume: bool = False,
) -> dict[str, Any]:
    """Train a preset or a YAML config on a dataset, and return what `out/metrics.json` holds."""
    config, run, ranks = configs.load(config, overrides), Run(Path(out)), world.join()
    job = os.environ.get("RECSYS_JOB_ID")
    resuming = run.exists() and (resume or (job is not None and job == run.facts()["job"]))
    if not resuming and run.folder.exists() and any(run.folder.iterdir()):
        raise UserError(f"{out} is not empty: choose another --out, or pass --resume")
    dataset = run.dataset(data) if resuming else Dataset.open(data)
    trainer = Trainer(Engine(config, dataset, ranks), run)
    if resuming and run.steps():
        trainer.resume()
    ranks.gather(None)
    if ranks.leads:
        run.create(config, dataset)
    return trainer.fit()


class Trainer:
    def __init__(self, engine: Engine, run: Run) -> None:
        self.engine, self.run, self.progress = engine, run, Progress()
        self.settings = settings = engine.config.train
        dataset = engine.dataset
        if not len(dataset.rows("train")):
            raise UserError(f"{dataset.path} has no training rows: move --valid-from later")
        self.task = task_for(engine, dataset.rows("train"))
        self.valid_rows = fixed_sample(dataset, dataset.rows("valid"), settings.validation_rows)
        self.metric = settings.monitor or self.task.monitor
        if self.metric not in self.task.metrics:
            hint = suggest(self.metric, self.task.metrics)
            raise UserError(f"train.monitor: no metric '{self.metric}'; {hint}")
        epoch = self.task.steps_per_epoch
        self.last_step = min(math.ceil(settings.epochs * epoch), settings.max_steps or 1 << 62)
        self.validate_every = math.ceil(epoch / settings.validations_per_epoch)

    def resume(self) -> None:
        latest = self.run.latest()
        latest.restore(self.engine)
        self.engine.tables.start_untrained()
        self.progress = Progress(**latest.progress)

    def fit(self) -> dict[str, Any]:
        engine, progress, settings = self.engine, self.progress, self.settings
        board = self.run.folder / "tensorboard"
        with watching(board, progress.step, self.last_step, engine.world.leads) as monitor:
            if progress.step == 0:
                engine.refresh()
            while progress.step < self.last_step and progress.stale < settings.patience:
                periods = self.validate_every, settings.checkpoint_every
                pause = min(self.last_step, *((progress.step // n + 1) * n for n in periods))
                self._step_until(pause, monitor)
                with engine.tables.as_served():
                    if pause % self.validate_every == 0 or pause == self.last_step:
                        engine.refresh()
                        self._validate(monitor)
                    self._save()
            if progress.step < self.last_step:
                monitor.say(
                    f"stopped early: no better {self.metric} since step {progress.best_step}"
                )
        metrics = {
            "train": {
                "steps": progress.step,
                "samples": progress.samples,
                "samples_per_s": progress.samples / progress.seconds,
                "best_step": progress.best_step,
            },
            "valid": progress.valid,
            "curve": progress.curve,
        }
        if engine.world.leads:
            (self.run.folder / "metrics.json").write_text(json.dumps(metrics, indent=2))
        return metrics

    def _step_until(self, stop: int, monitor: Monitor) -> None:
        def build(step: int) -> tuple[int, Any]:
            rows = self.task.rows(step)
            return len(rows), self.engine.share(rows)

        progress, began = self.progress, time.perf_counter()
        for count, share in ahead(build, range(progress.step, stop)):
            losses = self.engine.step(progress.step, *share)
            progress.step += 1
            progress.samples += count
            monitor.stepped(progress.step, losses)
        progress.seconds += time.perf_counter() - began

    def _validate(self, monitor: Monitor) -> None:
        if not len(self.valid_rows):
            return
        progress, name = self.progress, self.metric
        metrics = self.task.measure(self.valid_rows).metrics
        improved = metrics[name] is not None and (
            progress.best_step is None
            or (metrics[name] - progress.valid[name]) * self.task.metrics[name] > 0
        )
        if improved:
            progress.best_step, progress.stale = progress.step, 0
        elif progress.best_step is not None:
            progress.stale += 1
        if improved or progress.best_step is None:
            progress.valid = metrics
        point = {"step": progress.step, "seconds": progress.seconds}
        progress.curve.append(point | {key: metrics[key] for key in self.task.metrics})
        monitor.validated(progress.step, metrics, name, improved)

    def _save(self) -> None:
        progress = self.progress
        checkpoint.save(self.engine, self.run.checkpoint_folder(progress.step), asdict(progress))
        if self.engine.world.leads:
            self.run.prune(self.settings.keep_checkpoints, progress.best_step)
