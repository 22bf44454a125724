"""Time `recsys serve` over HTTP on loopback, load it, and measure what `recommend` finds.

    python benchmarks/serve.py build DIR            # a generated log, and four bundles
    python benchmarks/serve.py latency DIR --peer .venv-peer/bin/python
    python benchmarks/serve.py soak DIR             # scoring, events and swaps, then SIGKILL
    python benchmarks/serve.py recall BUNDLE        # any bundle, against ranking every item

The log has 10^6 long-tailed items, users of 10^4 events and one of 10^6. The models are presets,
trained briefly. The client runs on the same cores as the server.
"""

import argparse
import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

import recsys
from recsys.data.sampler import rows_at

SHORT, LONG, ITEMS, CANDIDATES = 10_000, 1_000_000, 1_000_000, 500
BUNDLES = {
    "twin": ["twin"],
    "sim-hard": ["sim-hard"],
    "twin-v2": ["twin-v2"],
    "twin-whole": ["twin", f"history.max_length={LONG}"],
}


def build(args: argparse.Namespace) -> None:
    log = recsys.generate(args.path / "log", users=2, events=LONG, items=ITEMS, equal_lengths=True)
    events = pl.read_parquet(log / "events.parquet").sort("timestamp", maintain_order=True)
    # One user stays whole, as history only. The other's events are dealt out to 80 users.
    whole = pl.col("user_id") == pl.col("user_id").min()
    turn = pl.int_range(pl.len()).over("user_id")
    events = events.select(
        user_id=pl.when(whole).then(pl.lit("long")).otherwise(pl.format("u{}", turn % 80)),
        item_id="item_id",
        timestamp="timestamp",
        label=pl.when(~whole & (turn // 80 >= SHORT)).then("label"),
    )
    items = pl.read_parquet(log / "items.parquet").select("item_id", "category", "author_id")
    times = events.drop_nulls("label")["timestamp"]
    cuts = {"valid_from": times[-2000], "test_from": times[-1000]}
    recsys.prepare(events, args.path / "data", items=items, allow="duplicates", **cuts)
    events.filter(pl.col("user_id") != "long").write_parquet(log / "events.parquet")  # the peer's
    items.write_parquet(log / "items.parquet")
    (log / "cuts.json").write_text(json.dumps(cuts))
    brief = ["train.max_steps=100", "train.validations_per_epoch=0.01"]
    for name, (preset, *overrides) in BUNDLES.items():
        recsys.train(preset, args.path / "data", args.path / f"{name}.run", brief + overrides)
        recsys.export(args.path / f"{name}.run", args.path / name)


class Client:
    def __init__(self, port: int, folder: Path, seed: int = 0) -> None:
        self._http, self.rng = HTTPConnection("127.0.0.1", port), np.random.default_rng(seed)
        events = pl.read_parquet(folder / "log" / "events.parquet", n_rows=100_000)
        self._items, self.now = events["item_id"], 2_000_000_000

    def send(self, path: str, body: Any = None) -> tuple[int, str, float]:
        text, began = json.dumps(body).encode(), time.perf_counter()
        self._http.request("GET" if body is None else "POST", path, None if body is None else text)
        response = self._http.getresponse()
        return response.status, response.read().decode(), time.perf_counter() - began

    def items(self, count: int) -> list[str]:
        """Distinct ones, drawn as often as the log has them."""
        drawn = self._items.gather(self.rng.integers(len(self._items), size=4 * count))
        return drawn.unique(maintain_order=True).head(count).to_list()

    def request(self, route: str, user: str, **fields: Any) -> dict[str, Any]:
        if route == "events":
            self.now += 1
            event = {"user_id": user, "item_id": self.items(1)[0], "timestamp": self.now - 1}
            return {"events": [event | {"label": 1, **fields}]}
        candidates = {"candidates": self.items(CANDIDATES)} if route == "score" else {}
        return {"user_id": user, "timestamp": self.now, **candidates}

    def milliseconds(self, route: str, user: str) -> float:
        status, text, seconds = self.send(f"/v1/{route}", self.request(route, user))
        assert status == 200, text
        return 1000 * seconds


@contextmanager
def server(bundle: Path, events: Path) -> Iterator[tuple[subprocess.Popen, int]]:
    command = [sys.executable, "-m", "recsys", "serve", bundle, "--port", "0", "--events", events]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if port := re.search(r"http://[\d.]+:(\d+)", line):
                    yield process, int(port[1])
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            process.kill()


def latency(args: argparse.Namespace) -> None:
    cases = {
        "twin": [("score", "u1", 200), ("recommend", "u2", 30)],
        "sim-hard": [("score", "u1", 200), ("score", "long", 200), ("recommend", "u2", 30)],
        "twin-v2": [("score", "long", 30)],
        "twin-whole": [("score", "long", 5)],
    }
    print("| bundle | request | user | n | cold ms | median | p99 | after an event | the event |")
    for name in args.only or cases:
        with TemporaryDirectory() as log, server(args.path / name, Path(log)) as (_, port):
            client = Client(port, args.path)
            for route, user, count in cases[name]:
                cold, *warm = (client.milliseconds(route, user) for _ in range(1 + count))
                turns = [
                    (client.milliseconds("events", user), client.milliseconds(route, user))
                    for _ in range(max(1, count // 10))
                ]
                figures = cold, *np.percentile(warm, [50, 99]), *np.median(turns, 0)[::-1]
                cells = name, route, user, str(count), *(f"{ms:,.1f}" for ms in figures)
                print("|", " | ".join(cells), "|", flush=True)
    if args.peer:
        script = Path(__file__).with_name("peer_fuxictr.py")
        command = [args.peer, script, "score", "TWIN", args.path / "log", "--history", str(SHORT)]
        subprocess.run([*command, "--seconds", "1"], check=True)


def soak(args: argparse.Namespace) -> None:
    statuses, acknowledged, stop = [], [], threading.Event()

    def keep_asking(seed: int) -> None:
        client = Client(port, args.path, seed)
        while not stop.is_set():
            route = client.rng.choice(["score", "events", "recommend"], p=[0.6, 0.38, 0.02])
            user, key = f"u{client.rng.integers(80)}", f"{seed}-{client.now}"
            try:
                status = client.send(f"/v1/{route}", client.request(route, user, event_id=key))[0]
            except (OSError, HTTPException):
                statuses.append("cut off by the kill" if stop.is_set() else "dropped")
                return
            statuses.append(f"{route} {status}")
            if (route, status) == ("events", 200):
                acknowledged.append(key)

    def metric(name: str) -> float:
        return float(re.search(rf"^{name} (\S+)", watcher.send("/metrics")[1], re.M)[1])

    with TemporaryDirectory() as name, ThreadPoolExecutor(16) as threads:
        link, log, memory = Path(name, "bundle"), Path(name, "events"), []
        link.symlink_to(args.path.resolve() / "sim-hard")
        with server(link, log) as (process, port):
            clients, watcher = threads.map(keep_asking, range(16)), Client(port, args.path)
            for turn in range(args.seconds // 5):  # the server notices each new bundle by itself
                Path(name, "next").symlink_to(args.path.resolve() / list(BUNDLES)[turn % 3])
                Path(name, "next").replace(link)
                for _ in range(5):
                    time.sleep(1)
                    resident = metric("process_resident_memory_bytes")
                memory.append(round(resident / 2**20))
            swaps = metric('recsys_swaps_total{outcome="swapped"}')
            stop.set()
            process.kill()
            list(clients)
        with server(link, log) as (_, port):
            watcher = Client(port, args.path)
            counted = metric("recsys_posted_events")
        lines = [line for path in log.glob("*.jsonl") for line in path.read_text().splitlines()]
    lost = set(acknowledged) - {json.loads(line)["event_id"] for line in lines}
    found = {"answers": Counter(statuses), "swaps": swaps, "resident_mib_every_5_s": memory}
    events = {"acknowledged": len(acknowledged), "lost": len(lost), "after_restart": counted}
    print(json.dumps(found | events))


def recall(args: argparse.Namespace) -> None:
    scorer, found = recsys.Scorer(args.path), defaultdict(list)
    dataset, rng = scorer.bundle.dataset, np.random.default_rng(0)
    catalogue = dataset.codec.items.decode(np.arange(1, dataset.schema.items))
    positions = rng.choice(dataset.rows("valid"), args.requests, replace=False)
    rows, stored = rows_at(dataset, positions), dataset.histories
    for i, asked in enumerate(dataset.describe(positions).drop("item_id").iter_rows(named=True)):
        parts = (catalogue[at : at + 10_000] for at in range(0, len(catalogue), 10_000))
        scores = np.concatenate([scorer.score(asked | {"candidates": p})["scores"] for p in parts])
        seen = stored.item[stored.offsets[rows.user[i]] : rows.cut[i]]
        for k, unseen in product((10, 100), (False, True)):
            kth = np.sort(np.delete(scores, seen - 1) if unseen else scores)[-k]
            given = scorer.recommend(asked | {"k": k, "exclude_seen": unseen})["scores"]
            found[f"recall@{k}" + " unseen" * unseen].append(np.mean(given >= kth - 1e-6))
    recalls = {name: round(float(np.mean(shares)), 3) for name, shares in found.items()}
    print(json.dumps({"items": len(catalogue), "requests": args.requests, **recalls}))


def main() -> None:
    tasks = {task.__name__: task for task in (build, latency, soak, recall)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=tasks)
    parser.add_argument("path", type=Path)
    parser.add_argument("--peer", help="latency: a Python with FuxiCTR")
    parser.add_argument("--only", nargs="+", choices=BUNDLES, help="latency: these bundles")
    parser.add_argument("--seconds", type=int, default=60, help="soak: how long")
    parser.add_argument("--requests", type=int, default=20, help="recall: validation rows")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
