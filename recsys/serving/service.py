"""What a server keeps: the scorer of the current bundle, and the event log that outlives it."""

import errno
import logging
import shutil
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from recsys.errors import UserError
from recsys.serving.bundle import Bundle, Manifest
from recsys.serving.eventlog import EventLog
from recsys.serving.metrics import Metrics
from recsys.serving.requests import EventsRequest
from recsys.serving.scorer import Scorer

MAX_POSTED = 10_000_000  # logged events that the bundle does not hold: they stay in memory

logger = logging.getLogger("recsys")


class Service:
    """A request takes `scorer` once, and so is answered by one version whatever is swapped."""

    def __init__(self, bundle: Path, events: Path, cache_mb: int, copy: bool = True) -> None:
        self._path, self._cache_mb = bundle, cache_mb
        self._copies = events / ".copies" if copy else None
        self.metrics = metrics = Metrics()
        self._writing, self._swapping = threading.Lock(), threading.Lock()
        Manifest.read(bundle)  # before a log is begun beside a mistyped path
        self.log = EventLog(events)
        try:
            self._adopt(self._open())
        except BaseException:
            self.log.close()
            raise
        metrics.posted.set_function(lambda: len(self.scorer.posted))
        metrics.cache_bytes.set_function(lambda: self.scorer.users.nbytes)

    def post(self, request: EventsRequest | Mapping[str, Any] | bytes) -> dict[str, int]:
        """Returns once the events are on disk and count."""
        began = time.perf_counter()
        with self._writing:
            if len(self.scorer.posted) >= MAX_POSTED:
                raise OSError(
                    errno.ENOSPC,
                    f"it has {MAX_POSTED:,} events that the bundle does not hold, which is the "
                    "limit. Fold it in with `prepare --append` and `export --newest`",
                )
            counts = self.scorer.post(request, self.log.append)
        self.metrics.writes.observe(time.perf_counter() - began)
        for outcome, count in counts.items():
            self.metrics.events.labels(outcome).inc(count)
        return counts

    def reload(self) -> bool:
        """Swap in the bundle that is at the path now, if it is another. A bad one is an error."""
        with self._swapping:
            if Manifest.read(self._path).version == self.scorer.version:
                return False
            try:
                self._adopt(self._open())
            except Exception:
                self.metrics.swaps.labels("refused").inc()
                raise
            self.metrics.swaps.labels("swapped").inc()
            logger.info("now serving version %s", self.scorer.version)
            return True

    def watch(self, stop: threading.Event, every: float) -> None:
        """Reload until told to stop. One that was refused, perhaps half copied, is tried again."""
        tried, retry, said = "", 0.0, ""
        while not stop.wait(every):
            try:
                version = Manifest.read(self._path).version
                if version != tried or time.monotonic() > retry:
                    tried, retry = version, time.monotonic() + 10 * every
                    self.reload()
                    said = ""
            except Exception as error:  # whatever is wrong with it, the old one goes on serving
                if str(error) != said:
                    said = str(error)
                    logger.warning("still serving version %s: %s", self.scorer.version, said)

    def _open(self) -> Scorer:
        if self._copies:
            shutil.rmtree(self._copies, ignore_errors=True)  # what a killed server left
            self._copies.mkdir(exist_ok=True)

        def load() -> Scorer:
            scorer = Scorer(Bundle(self._path, self._copies), self._cache_mb)
            scorer.warm_up()
            scorer.metrics = self.metrics
            return scorer

        # In a thread that ends: one that lived on would keep its OpenMP workers, and with more
        # workers than cores OpenMP puts them to sleep between the operators of every request.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(load).result()

    def _adopt(self, scorer: Scorer) -> None:
        """Writers wait only while it takes what they wrote during its first pass over the log."""
        done: dict[Path, int] = {}
        self._replay(scorer, done)
        with self._writing:
            self._replay(scorer, done)
            self.scorer = scorer
        manifest = scorer.bundle.manifest
        self.metrics.model.info({"version": manifest.version, "step": str(manifest.step)})

    def _replay(self, scorer: Scorer, done: dict[Path, int]) -> None:
        for place, events in self.log.read(done):
            try:
                scorer.posted.add(events)
            except UserError as error:
                raise UserError(
                    f"this bundle cannot read the event log: {place}: {error}"
                ) from None
