"""Load `recsys serve` over HTTP on loopback, and measure what `recommend` finds.

    python -m benchmarks.serve build DIR      # a generated log, and three bundles
    python -m benchmarks.serve soak DIR       # scoring, events and swaps, then SIGKILL
    python -m benchmarks.serve recall BUNDLE  # any bundle, against ranking every item

The log has 10^6 long-tailed items and 80 users of 12,500 events. The models are presets, trained
briefly. The client runs on the same cores as the server. `python -m benchmarks` times requests.
"""

import argparse
import json
import re
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import recsys
from benchmarks.suite.asking import Client, Requests, server
from benchmarks.suite.cases import full_windows
from benchmarks.suite.writing import write_log, write_requests
from recsys.data.sampler import rows_at

PRESETS = ["twin", "sim-hard", "twin-v2"]


def build(args: argparse.Namespace) -> None:
    log, data = args.path / "log", args.path / "data"
    write_log(full_windows(10_000, users=80, rows=2_500), log)
    recsys.prepare(log, data, **json.loads((log / "split.json").read_text()))
    write_requests(data, args.path)
    brief = ["train.max_steps=100", "train.validations_per_epoch=0.01"]
    for preset in PRESETS:
        recsys.train(preset, data, args.path / f"{preset}.run", brief)
        recsys.export(args.path / f"{preset}.run", args.path / preset)


def soak(args: argparse.Namespace) -> None:
    statuses, acknowledged, stop = [], [], threading.Event()

    def keep_asking(seed: int) -> None:
        client, requests, turns = Client(port), Requests(args.path, seed=seed), count()
        while not stop.is_set():
            (route,) = requests.random.choices(["score", "events", "recommend"], [60, 38, 2])
            request = requests(route, requests.random.choice(requests.users))
            key = f"{seed}-{next(turns)}"
            for event in request.get("events", ()):
                event["event_id"] = key
            try:
                status = client.call(f"/v1/{route}", request)[0]
            except (OSError, HTTPException):
                statuses.append("cut off by the kill" if stop.is_set() else "dropped")
                return
            statuses.append(f"{route} {status}")
            if (route, status) == ("events", 200):
                acknowledged.append(key)

    def metric(name: str) -> float:
        return float(re.search(rf"^{name} (\S+)", watcher.call("/metrics")[1], re.M)[1])

    with TemporaryDirectory() as name, ThreadPoolExecutor(16) as threads:
        link, log, memory = Path(name, "bundle"), Path(name, "events"), []
        link.symlink_to(args.path.resolve() / "sim-hard")
        with server(link, log) as (process, port):
            clients, watcher = threads.map(keep_asking, range(16)), Client(port)
            for turn in range(args.seconds // 5):  # the server notices each new bundle by itself
                Path(name, "next").symlink_to(args.path.resolve() / PRESETS[turn % 3])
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
            watcher = Client(port)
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
    tasks = {task.__name__: task for task in (build, soak, recall)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=tasks)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seconds", type=int, default=60, help="soak: how long")
    parser.add_argument("--requests", type=int, default=20, help="recall: validation rows")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
