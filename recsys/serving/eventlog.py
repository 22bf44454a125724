"""Posted events on disk: a folder of JSON Lines files, one a day, for `prepare --append`."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import from_json

from recsys.data.ingest.reading import SERVER_LOG
from recsys.data.layout import sync
from recsys.errors import UserError

_IDS = "user_id", "item_id", "event_id"
_BLOCK = 1 << 20  # bytes replayed at a time


class EventLog:
    """One server owns it. One thread may append while another reads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        sync(folder.parent)
        self._lock = FileLock(folder / ".lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another server writes to {folder}: choose other --events") from None
        # By file: the bytes that are whole and on disk.
        self._sizes = {path: _mend(path) for path in sorted(folder.glob(SERVER_LOG))}

    def close(self) -> None:
        self._lock.release()

    def append(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Returns once they are on disk. If that fails, none of them is left there."""
        lines = "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events)
        today = self.folder / time.strftime("events-%Y-%m-%d.jsonl", time.gmtime())
        path = max([today, *self._sizes])  # the files' order is the events', whatever the clock
        with path.open("ab", buffering=0) as file:
            size, left = file.tell(), memoryview(lines.encode())
            try:
                while left:
                    left = left[file.write(left) :]
                os.fsync(file.fileno())
                if size == 0:
                    sync(self.folder)
            except OSError:
                file.truncate(size)
                raise
            self._sizes[path] = file.tell()

    def read(self, done: dict[Path, int]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """Blocks of events, each with its place, past the bytes `done`, which is kept up."""
        for path, size in list(self._sizes.items()):
            if not path.exists():  # appended to a dataset, and cleared away
                continue
            with path.open("rb") as file:
                while (start := file.seek(done.get(path, 0))) < size:
                    block = file.read(min(_BLOCK, size - start))
                    if not block:
                        break
                    if not block.endswith(b"\n"):
                        block += file.readline()
                    place, done[path] = f"{path}, from byte {start}", file.tell()
                    try:
                        events = [_event(line) for line in block.splitlines() if line.strip()]
                    except ValueError as error:
                        raise UserError(f"the event log is damaged: {place}: {error}") from None
                    yield place, events


def _event(line: bytes) -> dict[str, Any]:
    event = from_json(line, cache_strings="keys")
    if isinstance(event, dict) and all(isinstance(event.get(name), str) for name in _IDS):
        return event
    raise ValueError(f"{line[:80]!r} lacks a text for one of {', '.join(_IDS)}")


def _mend(path: Path) -> int:
    """The file's size, once a last line that a crash cut short (never acknowledged) is gone."""
    with path.open("r+b") as file:
        size = start = file.seek(0, os.SEEK_END)
        last = b""
        while start and b"\n" not in last:
            start = file.seek(max(0, start - _BLOCK))
            last = file.read()
        if last := last.rpartition(b"\n")[2]:
            try:
                json.loads(last)
                file.write(b"\n")  # whole, as an editor may leave it
            except ValueError:
                file.truncate(size - len(last))
        return file.seek(0, os.SEEK_END)
