"""How a run begins: afresh, from its own last checkpoint, or from another run's best."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recsys import config as configs
from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.folders import taken
from recsys.training.run import Run
from recsys.training.world import World

# How long a run goes on, and on what machines, may change when it resumes.
_FREE = (
    "train.epochs",
    "train.max_steps",
    "train.patience",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.precision",
    "sharding.",
)
_FREE_UNDER_INIT = ("train.", "sharding.", "loss.", "history.max_length")


@dataclass(frozen=True)
class Start:
    """What a run trains, and on which rows: those that became known from `since` to `until`."""

    config: Config
    dataset: Dataset
    init: str | None  # the run that it continues
    since: int | None
    to_end: bool

    @classmethod
    def new(
        cls, config: Config, data: str | Path, init: str | Path | None, to_end: bool
    ) -> "Start":
        dataset, source, since = Dataset.open(data), None, None
        if dataset.leave_one_out and (init or to_end):
            raise UserError(f"--init and --to-end need a split by time, and {data} has none")
        if init:
            earlier = Run.open(init)
            facts = earlier.facts()
            if facts["fingerprint"] not in dataset.lineage:
                raise UserError(
                    f"--init: {data} is not the dataset that {init} was trained on, nor one that "
                    "`prepare --append` grew from it, so its ids have other rows"
                )
            _check_same(earlier, config, _FREE_UNDER_INIT, "--init")
            source, since = str(earlier.folder.resolve()), facts["until"]
        return cls(_one_epoch_if(to_end, config), dataset, source, since, to_end)

    @classmethod
    def again(
        cls, run: Run, config: Config, data: str | Path, init: str | Path | None, to_end: bool
    ) -> "Start":
        """For a run that has begun. Without a checkpoint it starts over, as it was first asked."""
        facts = run.facts()
        if not run.steps():
            return cls.new(config, data, init or facts["init"], to_end or facts["to_end"])
        if init and str(Path(init).expanduser().resolve()) != facts["init"]:
            raise UserError(f"cannot resume: {run.folder} did not begin with --init {init}")
        if to_end and not facts["to_end"]:
            raise UserError(f"cannot resume: {run.folder} did not begin with --to-end")
        _check_same(run, config, _FREE, "cannot resume")
        config = _one_epoch_if(facts["to_end"], config)
        return cls(config, run.dataset(data), facts["init"], facts["since"], facts["to_end"])

    @property
    def until(self) -> int:
        return self.dataset.end if self.to_end else self.dataset.valid_from

    def training_rows(self) -> Array:
        dataset = self.dataset
        if self.since is None and not self.to_end:
            rows = dataset.rows("train")
        else:
            since = dataset.meta.start if self.since is None else self.since
            rows = dataset.rows_between(since, self.until)
        if len(rows):
            return rows
        if not self.init:
            raise UserError(f"{dataset.path} has no training rows: move --valid-from later")
        raise UserError(
            f"--init: {dataset.path} has no training rows after those of {self.init}: append newer "
            f"events{'' if self.to_end else ', or pass --to-end'}"
        )

    def record(self, run: Run) -> None:
        period = {"since": self.since, "until": self.until, "to_end": self.to_end}
        run.create(self.config, self.dataset, job=_job(), init=self.init, **period)


@contextmanager
def claim(run: Run, world: World, resume: bool) -> Iterator[bool]:
    """Keep other jobs out of the run's folder meanwhile. Gives whether this job takes up a run."""
    # A node counts only the restarts that its own ranks caused.
    retry = any(world.gather(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"))
    with ExitStack() as held:
        with world.together():
            resuming = world.leads and held.enter_context(_locked(run, resume, retry))
        yield world.gather(resuming)[0]


@contextmanager
def _locked(run: Run, resume: bool, retry: bool) -> Iterator[bool]:
    folder, new = run.folder, not run.folder.exists()
    is_run = run.exists() and "fingerprint" in run.facts()
    if not is_run and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} is not empty, and is not a run: choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")  # the kernel frees it, however its holder ends
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another job is training in {folder}: choose another --out") from None
    try:
        resuming = run.exists() and (resume or _restarted(run, retry))
        if run.steps() and not resuming:
            raise taken(folder)
        if (folder / "metrics.json").exists() and not run.steps():
            raise UserError(f"{folder} is a run without its checkpoints: choose another --out")
        yield resuming
    finally:
        if not run.exists():  # it was refused, and leaves nothing
            with suppress(OSError):
                (folder / ".lock").unlink()
                if new:
                    folder.rmdir()
        lock.release()


def _job() -> str | None:
    """What all tries of a job share, and no other job: its given id, or else torchrun itself."""
    if agent := os.environ.get("TORCHELASTIC_RUN_ID"):
        agent = f"torchrun {agent} {socket.gethostname()} {os.getppid()}"
    return os.environ.get("RECSYS_JOB_ID") or agent


def _restarted(run: Run, retry: bool) -> bool:
    """A count of restarts is not enough: the first try may have been refused this very folder."""
    retry = retry or bool(os.environ.get("RECSYS_JOB_ID"))
    return retry and _job() is not None and _job() == run.facts()["job"]


def _one_epoch_if(to_end: bool, config: Config) -> Config:
    """With nothing to validate on, nothing would stop a model that overfits its second epoch."""
    unset = "epochs" not in config.train.model_fields_set
    return configs.load(config, {"train.epochs": 1}) if to_end and unset else config


def _check_same(run: Run, config: Config, free: tuple[str, ...], lead: str) -> None:
    old, new = (
        dict(_leaves(c.model_dump(mode="json"))) | {"model.towers": list(c.model.towers)}
        for c in (run.config(), config)
    )
    changes = [
        f"\n  {key}: {old.get(key)} there, {new.get(key)} here"
        for key in old | new
        if old.get(key) != new.get(key) and not key.startswith(free)
    ]
    if changes:
        raise UserError(f"{lead}: {run.folder} was trained with another config:{''.join(changes)}")


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
