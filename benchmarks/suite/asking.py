"""Requests, and how they are timed: the same in a process and over HTTP."""

import json
import random
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.suite.cases import CANDIDATES
from benchmarks.suite.processes import RECSYS, Failed

Send = Callable[[str, dict[str, Any]], object]  # a route, and a request
_REPEATS = 10


class Requests:
    """No two have the same candidates, which are distinct and drawn as the log has them."""

    def __init__(self, folder: Path, candidates: int = CANDIDATES, seed: int = 0) -> None:
        asked = json.loads((folder / "asked.json").read_text())
        self.users, self._items = asked["users"], asked["items"]
        self._event, self._now = asked["event"], asked["now"]
        self.candidates = min(candidates, len(set(self._items)))
        self.random = random.Random(seed)

    def __call__(self, route: str, user: str) -> dict[str, Any]:
        if route == "events":
            item = self.random.choice(self._items)
            return {"events": [{"user_id": user, "item_id": item, **self._event}]}
        request, items = {"user_id": user, "timestamp": self._now}, {}
        while route == "score" and (missing := self.candidates - len(items)):
            items |= dict.fromkeys(self.random.choices(self._items, k=missing))
        return request | ({"candidates": list(items)} if items else {})


def latencies(send: Send, requests: Requests, route: str, seconds: float) -> dict[str, float]:
    """Medians: of a user's first request, of the next ones, and of one just after an event."""

    def timed(route: str, user: str) -> float:
        request, began = requests(route, user), time.perf_counter()
        send(route, request)
        return time.perf_counter() - began

    spare, *users = requests.users
    timed(route, spare)  # whatever is loaded once
    first, again, posting, after, end = [], [], [], [], time.perf_counter() + seconds
    for user in users:
        first.append(timed(route, user))
        for _ in range(_REPEATS):
            again.append(timed(route, user))
            if time.perf_counter() > end:
                break
        posting.append(timed("events", user))
        after.append(timed(route, user))
        if time.perf_counter() > end:
            break
    return {
        "seconds": median(again),
        "p99_s": sorted(again)[len(again) * 99 // 100],
        "requests": len(again),
        "first_s": median(first),
        "post_s": median(posting),
        "after_event_s": median(after),
    }


class Client:
    def __init__(self, port: int) -> None:
        self._http = HTTPConnection("127.0.0.1", port)

    def call(self, path: str, body: object = None) -> tuple[int, str]:
        text = None if body is None else json.dumps(body).encode()
        self._http.request("POST" if text else "GET", path, text)
        response = self._http.getresponse()
        return response.status, response.read().decode()

    def send(self, route: str, request: dict[str, Any]) -> object:
        status, text = self.call(f"/v1/{route}", request)
        if status != 200:
            raise Failed(f"/v1/{route} answered {status}: {text}")
        return json.loads(text)


@contextmanager
def server(bundle: Path, events: Path) -> Iterator[tuple[subprocess.Popen, int]]:
    """`recsys serve` on loopback, once it answers, and its port."""
    command = [*RECSYS, "serve", bundle, "--port", "0", "--events", events]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr:
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    Client(int(found[1])).call("/health")
                    yield process, int(found[1])
                    return
            raise Failed(f"the server did not start: {line}")
        finally:
            process.kill()
