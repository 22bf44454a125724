"""SIGTERM and Ctrl-C, put off until the trainer has saved."""

import signal
import threading
from typing import Any, NoReturn


class Signals:
    """Notes them while it is entered. A second Ctrl-C is not put off."""

    def __enter__(self) -> "Signals":
        self.caught = 0
        main = threading.current_thread() is threading.main_thread()  # only that one may listen
        numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if self.caught == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.caught = number


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
