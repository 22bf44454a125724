"""What a person watching a run sees: a progress bar, and TensorBoard."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.utils.tensorboard import SummaryWriter

_LOG_EVERY = 10  # steps


class Monitor:
    """Says nothing: the monitor of every rank but the first."""

    def stepped(self, step: int, losses: Mapping[str, float]) -> None:
        pass

    def validated(self, step: int, metrics: Mapping[str, Any], name: str, best: bool) -> None:
        pass

    def say(self, text: str) -> None:
        pass


class _Shown(Monitor):
    def __init__(self, bar: Progress, board: SummaryWriter, first: int, total: int) -> None:
        self._bar, self._board, self._total = bar, board, total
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
        for name, value in values.items():
            if isinstance(value, float):
                self._board.add_scalar(f"{group}/{name}", value, step)


@contextmanager
def watching(folder: Path, first: int, total: int, shown: bool) -> Iterator[Monitor]:
    if not shown:
        yield Monitor()
        return
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar, SummaryWriter(str(folder), purge_step=first + 1) as board:
        yield _Shown(bar, board, first, total)
