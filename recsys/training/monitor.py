"""What a person watching a run sees: a progress bar, and TensorBoard."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_LOG_EVERY = 10  # steps


class Monitor:
    """Says nothing: the monitor of every rank but the first."""

    failure: str | None = None  # why it could not write, for the trainer to tell all ranks

    def stepped(self, step: int, losses: Mapping[str, float]) -> None:
        pass

    def validated(self, step: int, metrics: Mapping[str, Any], name: str, best: bool) -> None:
        pass

    def say(self, text: str) -> None:
        pass


class _Shown(Monitor):
    def __init__(self, bar: Progress, folder: Path, first: int, total: int) -> None:
        self._bar, self._total = bar, total
        self._file = folder / f"events.out.tfevents.{time.time_ns()}"
        self._write(file_version="brain.Event:2")
        # It hides what an earlier try logged past the checkpoint that this one resumes from.
        self._write(step=first + 1, session_log=SessionLog(status=SessionLog.START))
        self._task = bar.add_task("training", total=total, completed=first)

    def stepped(self, step: int, losses: Mapping[str, float]) -> None:
        self._bar.update(self._task, completed=step, description=f"loss {sum(losses.values()):.4f}")
        if step % _LOG_EVERY == 1:
            self._record("loss", losses, step)

    def validated(self, step: int, metrics: Mapping[str, Any], name: str, best: bool) -> None:
        self._record("valid", metrics, step)
        value = "undefined" if metrics[name] is None else f"{metrics[name]:.4f}"
        self.say(f"step {step}/{self._total}: valid {name} {value}{' (best)' * best}")

    def say(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)

    def _record(self, group: str, values: Mapping[str, Any], step: int) -> None:
        scalars = [
            Summary.Value(tag=f"{group}/{name}", simple_value=value)
            for name, value in values.items()
            if isinstance(value, float)
        ]
        self._write(step=step, summary=Summary(value=scalars))

    def _write(self, **event: Any) -> None:
        """Not through SummaryWriter, whose thread meets a full disk with a traceback."""
        try:
            self._file.parent.mkdir(exist_ok=True)
            with self._file.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
        except OSError as error:
            self.failure = f"cannot write {self._file}: {error}"


@contextmanager
def watching(folder: Path, first: int, total: int, shown: bool) -> Iterator[Monitor]:
    if not shown:
        yield Monitor()
        return
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar:
        yield _Shown(bar, folder, first, total)
