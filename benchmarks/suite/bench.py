"""Results by what was measured, kept in a JSON Lines file. The last line about a thing counts."""

import json
import math
import sys
import time
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.suite.cases import PEERS, Case, Peer
from benchmarks.suite.jobs import Jobs


class Result(dict[str, Any]):
    """A figure that is missing is NaN, and so is whatever is computed from it."""

    def __missing__(self, name: str) -> float:
        return math.nan


def _key(job: str, arguments: tuple[object, ...]) -> str:
    return " ".join([job, *map(str, arguments)])


class Bench:
    """With `jobs`, it measures whatever it is asked for, once. Without, it only reads."""

    def __init__(
        self,
        file: Path,
        jobs: Jobs | None = None,
        resume: bool = False,
        presets: Sequence[str] = (),  # if any, only these are measured
    ) -> None:
        self._file, self._jobs, self._presets = file, jobs, presets
        lines = file.read_text().splitlines() if file.exists() else []
        self._results = {line["key"]: Result(line) for line in map(json.loads, lines)}
        self._done = {key for key, r in self._results.items() if resume and "error" not in r}
        self.missing: list[str] = []  # what it was asked for, and has no result of
        self.failed: list[str] = []

    def __call__(self, job: str, *arguments: object) -> Result:
        """`job` is a method of `Jobs`."""
        key = _key(job, arguments)
        if self._jobs and key not in self._done and all(map(self._wanted, arguments)):
            self._done.add(key)
            self._results[key] = result = Result(key=key, **self._measure(job, arguments, key))
            with self._file.open("a") as file:
                print(json.dumps(result), file=file)
        if key not in self._results:
            self.missing.append(key)
        return self.known(job, *arguments)

    def known(self, job: str, *arguments: object) -> Result:
        """Without measuring it."""
        return self._results.get(_key(job, arguments), Result())

    def given(self, option: str) -> bool:
        """Whether an optional folder was named."""
        return getattr(self._jobs, option, None) is not None

    def _wanted(self, subject: object) -> bool:
        if self._presets and isinstance(subject, Peer):
            return subject.model in map(PEERS.get, self._presets)
        return not (self._presets and isinstance(subject, Case)) or subject.preset in self._presets

    def _measure(self, job: str, arguments: tuple[object, ...], key: str) -> dict[str, Any]:
        machine = None if job == "machine" else self("machine")
        print(key, end="", file=sys.stderr, flush=True)
        began = time.perf_counter()
        try:
            figures = getattr(self._jobs, job)(*arguments)
            if figures.get("compiled") and job != "learn":  # as a user does once, after installing
                figures = getattr(self._jobs, job)(*arguments)
        except Exception as error:  # one failure must not cost the rest of a long run
            traceback.print_exc()
            self.failed.append(key)
            figures = {"error": f"{type(error).__name__}: {error}"}
        took = time.perf_counter() - began
        print(f": took {took:.1f} s", file=sys.stderr)
        if work := [kind for kind in ("flops", "bytes", "written") if figures.get(kind)]:
            figures["limit_s"] = max(figures[kind] / machine[f"{kind}_per_s"] for kind in work)
        return figures | {"took_s": took, "at": datetime.now(UTC).isoformat(timespec="seconds")}
