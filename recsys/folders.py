"""The file that marks each kind of folder. It imports nothing heavy, so a slip is told at once."""

from pathlib import Path
from typing import Literal

from recsys.errors import UserError

Kind = Literal["dataset", "run", "bundle"]

MARKS = {"dataset": "manifest.json", "run": "run.json", "bundle": "bundle.json"}
_MAKERS = {"dataset": "prepare", "run": "train", "bundle": "export"}


def require(folder: str | Path, kind: Kind) -> Path:
    """The folder's mark, which must be there."""
    mark = Path(folder).expanduser() / MARKS[kind]
    if not mark.is_file():
        why = f"it has no {mark.name}" if mark.parent.is_dir() else "there is no such folder"
        raise UserError(f"{folder} is not a {kind}: {why}. `recsys {_MAKERS[kind]}` makes one")
    return mark


def require_run(run: Path, data: Path | None) -> None:
    """A run, and its dataset if the user says that it has moved."""
    require(run, "run")
    if data:
        require(data, "dataset")


def has_ended(run: Path) -> bool:
    """Whether it is a run with its checkpoints, that no job is still training."""
    return all(any(run.glob(name)) for name in (MARKS["run"], "metrics.json", "checkpoints/step-*"))


def taken(run: Path) -> UserError:
    return UserError(f"{run} already holds a run: choose another --out, or pass --resume")
