"""`recsys train`: step, validate, keep the best, stop."""

import json
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from recsys import config as configs
from recsys.config import Config
from recsys.data.sampler import fixed_sample
from recsys.errors import UserError, suggest
from recsys.training import checkpoint, world
from recsys.training.checkpoint import Checkpoint
from recsys.training.engine import Engine, ahead
from recsys.training.monitor import Monitor, watching
from recsys.training.pretrained import start_from_vectors
from recsys.training.run import Run
from recsys.training.signals import Signals, leave
from recsys.training.start import Start, claim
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
    init: str | Path | None = None,
    to_end: bool = False,
) -> dict[str, Any]:
    """Train a preset or a YAML config on a dataset, and return what `out/metrics.json` holds.

    `init` is a run to start from: only what came after its training rows is trained on. With
    `to_end`, so are the validation and test rows, and nothing is validated.
    """
    config, run, ranks = configs.load(config, overrides), Run(Path(out).expanduser()), world.join()
    with claim(run, ranks, resume) as begun:
        with ranks.together():
            asked = config, data, init, to_end
            start = Start.again(run, *asked) if begun else Start.new(*asked)
        trainer = Trainer(Engine(start.config, start.dataset, ranks), run, start)
        saved = ranks.gather(run.steps())[0]  # another node's listing may be stale
        if saved:
            trainer.resume(Checkpoint(run.checkpoint_folder(saved[-1])))
        elif start.init:
            trainer.inherit(Run(Path(start.init)))
        if not saved and config.model.start_from_vectors:
            start_from_vectors(trainer.engine)
        with ranks.together():
            if ranks.leads:
                start.record(run)
        return trainer.fit()


class Trainer:
    def __init__(self, engine: Engine, run: Run, start: Start) -> None:
        self.engine, self.run, self.progress = engine, run, Progress()
        self.settings = settings = engine.config.train
        self.task = task = task_for(engine, start.training_rows())
        held_out = engine.dataset.rows("valid")[: 0 if start.to_end else None]
        self.valid_rows = fixed_sample(engine.dataset, held_out, settings.validation_rows)
        self.metric = settings.monitor or task.monitor
        if self.metric not in task.metrics:
            hint = suggest(self.metric, task.metrics)
            raise UserError(f"train.monitor: no metric '{self.metric}'; {hint}")
        # A run that continues another has its pre-training behind it.
        self.skipped, self.warmup = (task.warmup_steps, 0) if start.init else (0, task.warmup_steps)
        engine.averaged_from = self.warmup  # pre-training leaves the head at its random start
        steps = self.warmup + math.ceil(settings.epochs * task.steps_per_epoch)
        self.last_step = min(steps, settings.max_steps or steps)

    def resume(self, latest: Checkpoint) -> None:
        latest.restore(self.engine)
        self.engine.batcher.adopt(latest.unrefreshed())
        self.engine.as_trained()
        self.progress = Progress(**latest.progress)

    def inherit(self, earlier: Run) -> None:
        earlier.best().restore(self.engine)
        self.engine.batcher.learned.clear()  # it describes the old histories
        self.engine.as_trained()

    def fit(self) -> dict[str, Any]:
        engine, progress, ranks = self.engine, self.progress, self.engine.world
        board = self.run.folder / "tensorboard"
        with (
            Signals() as signals,
            watching(board, progress.step, self.last_step, ranks.leads) as monitor,
        ):
            if progress.step >= self.last_step:
                monitor.say(f"already at step {progress.step}: raise train.epochs or max_steps")
            elif progress.step:
                monitor.say(f"resuming from step {progress.step}")
            while not self._done():
                if progress.step in (0, self.warmup):
                    engine.refresh()
                due, every = self._next_validation(), self.settings.checkpoint_every
                pauses = self.warmup, due, self.last_step, (progress.step // every + 1) * every
                self._step_until(min(p for p in pauses if p > progress.step), monitor, signals)
                with engine.as_served():
                    self._pause(progress.step == due, monitor)
                if (caught := max(ranks.gather(signals.caught))) and not self._done():
                    monitor.say(f"stopped and saved at step {progress.step}: --resume goes on")
                    leave(caught)
            if progress.step < self.last_step:
                monitor.say(
                    f"stopped early: no better {self.metric} since step {progress.best_step}"
                )
            elif progress.step <= self.warmup:
                monitor.say("train.max_steps ended the run during pre-training")
        return self._report()

    def _done(self) -> bool:
        return self.progress.step >= self.last_step or self.progress.stale >= self.settings.patience

    def _next_validation(self) -> int:
        period = self.task.steps_per_epoch / Fraction(str(self.settings.validations_per_epoch))
        past = max(self.progress.step - self.warmup, 0) // period
        return self.warmup + math.ceil((past + 1) * period)

    def _step_until(self, stop: int, monitor: Monitor, signals: Signals) -> None:
        """Or until any rank has caught a signal, or cannot write."""

        def build(step: int) -> tuple[int, Any]:
            rows = self.task.rows(self.skipped + step)
            return len(rows), self.engine.share(rows)

        progress, began = self.progress, time.perf_counter()
        for count, (batch, weight) in ahead(build, range(progress.step, stop)):
            trouble = bool(signals.caught or monitor.failure)
            losses = self.engine.step(progress.step, batch, weight, leave=trouble)
            progress.step += 1
            progress.samples += count
            monitor.stepped(progress.step, losses)
            if self.engine.leaving:
                break
        progress.seconds += time.perf_counter() - began

    def _pause(self, due: bool, monitor: Monitor) -> None:
        """Validate if it is due or the end, and save.

        Only a validation that is due may shape what follows, since a run that ends elsewhere can
        be extended, and must then compute what an unbroken one does.
        """
        engine, progress, unrefreshed = self.engine, self.progress, None
        if due or progress.step == self.last_step:
            unrefreshed = None if due else dict(engine.batcher.learned)
            engine.refresh()
            self._validate(due, monitor)
        folder = self.run.checkpoint_folder(progress.step)
        checkpoint.save(engine, folder, asdict(progress), unrefreshed)
        with engine.world.together():
            if engine.world.leads:
                self.run.prune(self.settings.keep_checkpoints, progress.best_step)
            if monitor.failure:
                raise UserError(monitor.failure)

    def _validate(self, due: bool, monitor: Monitor) -> None:
        if not len(self.valid_rows):
            return
        progress, name = self.progress, self.metric
        metrics = self.task.measure(self.valid_rows).metrics
        improved = (metrics[name] is not None and progress.step > self.warmup) and (
            progress.best_step is None
            or (metrics[name] - progress.valid[name]) * self.task.metrics[name] > 0
        )
        if improved:
            progress.best_step, progress.stale = progress.step, 0
        elif due and progress.best_step is not None:
            progress.stale += 1
        if improved or progress.best_step is None:
            progress.valid = metrics
        point = {"step": progress.step, "seconds": progress.seconds}
        progress.curve.append(point | {key: metrics[key] for key in self.task.metrics})
        monitor.validated(progress.step, metrics, name, improved)

    def _report(self) -> dict[str, Any]:
        progress, ranks = self.progress, self.engine.world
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
        with ranks.together():
            if ranks.leads:
                self.run.write("metrics.json", json.dumps(metrics, indent=2))
        return metrics
