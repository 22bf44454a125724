"""Time one of FuxiCTR's LongCTR models on a log, and print the result as JSON.

This runs in the peer's own environment (`make peer`), and imports nothing of recsys:

    .venv-peer/bin/python benchmarks/peer_fuxictr.py train TWIN LOG --history 10000
    .venv-peer/bin/python benchmarks/peer_fuxictr.py score TWIN LOG --history 10000

LOG is a folder that full_windows.py wrote. Models, loader and training step are FuxiCTR's own,
unchanged. Where there was a choice, it went the peer's way:

- Its batch size is searched for, and then its use of the cores (batches built in line or by a
  worker). The best trial is reported.
- Its tables hold only the items that occur in the log, since dense Adam pays for every row.
- It has no user or time embedding, dropout, batch norm, regulariser or cross feature to compute.
- Reading the log, starting workers, a first step and validation are not timed.
- Scoring is timed at its best number of candidates a call, with and without its batch building.

The allocator is the system's, as a user has it. Long histories cost the peer many page faults, and
it is faster if glibc keeps freed memory: MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184.
train.py reports it both ways.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from importlib import import_module, metadata
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import polars as pl
import torch
from fuxictr.features import FeatureMap
from model_zoo.LongCTR.longctr_dataloader import LongCTRDataLoader

MODELS = ["SIM", "TWIN", "DIN", "DIEN", "ETA", "SDIM"]
WIDTHS = {"item_id": 32, "author_id": 16, "category": 16}
# Each model takes the settings that it knows.
SETTINGS = {
    "embedding_dim": 16,
    "attention_dim": 64,
    "num_heads": 4,
    "topk": 100,
    "short_seq_len": 50,
    "dnn_hidden_units": [256, 128],
    "batch_norm": False,
    "optimizer": "adam",
    "loss": "binary_crossentropy",
    "metrics": ["AUC"],
    "verbose": 0,
}
CANDIDATES = 500
CORES = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))


def convert(log: Path, out: Path) -> FeatureMap:
    """Write the log as LongCTR's three files: training rows, user sequences and items."""
    events = pl.read_parquet(log / "events.parquet").sort("user_id", "timestamp")
    items = (
        pl.read_parquet(log / "items.parquet", columns=list(WIDTHS))
        .join(events, on="item_id", how="semi")
        .with_row_index("item_index", offset=1)
        .cast({"item_index": pl.Int64})
    )
    events = events.join(items, on="item_id", maintain_order="left").with_columns(
        user_index=pl.col("user_id").rank("dense") - 1,
        seq_len=pl.col("timestamp").rank("min").over("user_id") - 1,
    )
    valid_from = json.loads((log / "cuts.json").read_text())["valid_from"]
    rows = events.filter(pl.col("label").is_not_null(), pl.col("timestamp") < valid_from)
    rows = rows.select("user_index", "item_index", "seq_len", "label").cast(pl.Int64)
    rows.write_parquet(out / "rows.parquet")
    users = events.group_by("user_index", maintain_order=True).agg(full_item_seq="item_index")
    users.write_parquet(out / "users.parquet")
    items = items.select("item_index", pl.col(*WIDTHS).rank("dense")).cast(pl.Int64)
    items.clear(1).fill_null(0).vstack(items).write_parquet(out / "items.parquet")  # 0 pads

    features = FeatureMap("benchmark", str(out))
    features.labels = ["label"]
    features.features.update({name: {"type": "meta"} for name in rows.columns if name != "label"})
    for name, width in WIDTHS.items():
        features.features[name] = {
            "type": "categorical",
            "source": "item",
            "embedding_dim": width,
            "vocab_size": items[name].max() + 1,
            "padding_idx": 0,
        }
    return features


def best_size(rate: Callable[[int], float], start: int, limit: int) -> tuple[int, dict[int, float]]:
    """Double, then halve, a batch size for as long as the rate rises. Also return every rate."""
    best = min(start, limit)
    rates = {best: rate(best)}
    for factor in (2, 0.5):
        while (size := max(1, min(int(best * factor), limit))) not in rates:
            rates[size] = rate(size)
            best = max(rates, key=rates.__getitem__)
    return best, rates


class Peer:
    def __init__(
        self, name: str, log: Path, folder: Path, history: int, seconds: float, gpu: int
    ) -> None:
        self.folder, self.history, self.seconds = folder, history, seconds
        self.features = convert(log, folder)
        torch.manual_seed(0)
        torch.set_num_threads(CORES)
        model = getattr(import_module("model_zoo.LongCTR"), name)
        self.model = model(self.features, model_root=str(folder), gpu=gpu, **SETTINGS)
        assert self.model.device.type == ("cpu" if gpu < 0 else "cuda"), "it found no GPU"
        # `fit` would set these two.
        self.model._batch_index, self.model._max_gradient_norm = 0, 10.0

    def loader(self, batch_size: int, workers: int) -> LongCTRDataLoader:
        files = (str(self.folder / f"{name}.parquet") for name in ("rows", "users", "items"))
        return LongCTRDataLoader(
            self.features, *files, batch_size, True, num_workers=workers, max_len=self.history
        )

    def rate(self, step: Callable[[], int]) -> float:
        """Rows a second, after one step to warm up. `step` returns its number of rows."""
        step()
        rows, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < self.seconds:
            rows += step()
        return rows / elapsed

    def train(self) -> dict[str, object]:
        def trial(batch_size: int, workers: int, threads: int) -> float:
            torch.set_num_threads(threads)
            batches = chain.from_iterable(repeat(self.loader(batch_size, workers)))

            def step() -> int:
                *_, mask = batch = next(batches)
                assert mask.shape[1] == self.history and mask[:, 0].all(), "a window is not full"
                self.model.train_step(batch).item()
                return len(mask)

            try:
                return self.rate(step)
            except torch.OutOfMemoryError:
                return 0.0

        self.model.train()
        # The search starts near the best number of events a batch, which is far lower for DIEN.
        events = 25_000 if self.model.model_id == "DIEN" else 400_000
        start = 2 ** max(0, round(np.log2(events / self.history)))
        workers = 1 if self.model.device.type == "cpu" else max(1, CORES - 1)  # to keep a GPU fed
        size, rates = best_size(lambda size: trial(size, workers, CORES), start, 16_384)
        trials = {(size, workers, CORES): rate for size, rate in rates.items()}
        for setting in {(size, 0, CORES), (size, 1, max(1, CORES - 1))} - set(trials):
            trials[setting] = trial(*setting)
        results = [
            {"rows_per_s": rate, "batch_size": size, "workers": workers, "threads": threads}
            for (size, workers, threads), rate in trials.items()
        ]
        return {**max(results, key=lambda result: result["rows_per_s"]), "trials": results}

    @torch.inference_mode()
    def score(self) -> dict[str, object]:
        self.model.eval()
        loader = self.loader(1, 0)
        data = loader.dataset
        # One user at one moment, against the items of other rows.
        rows = np.tile(data[0], (CANDIDATES, 1))
        item = data.column_index["item_index"]
        rows[:, item] = np.random.default_rng(0).choice(data.darray[:, item], CANDIDATES)

        def call(size: int) -> int:
            return len(self.model(loader.collate_fn(list(rows[:size])))["y_pred"])

        # Its rate has two peaks, one where a call fits the cache, so every size is tried.
        sizes = [size for size in (1, 2, 5, 10, 20, 50, 100, 500) if size * self.history <= 500_000]
        size = max(sizes or [1], key=lambda size: self.rate(lambda: call(size)))

        def request() -> tuple[float, float]:
            start, in_model = time.perf_counter(), 0.0
            for first in range(0, CANDIDATES, size):
                batch = loader.collate_fn(list(rows[first : first + size]))
                built = time.perf_counter()
                self.model(batch)
                in_model += time.perf_counter() - built
            return time.perf_counter() - start, in_model

        seconds, in_model = min(request() for _ in range(3))
        return {
            "seconds": seconds,
            "model_seconds": in_model,
            "candidates": CANDIDATES,
            "batch_size": size,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["train", "score"])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("log", type=Path)
    parser.add_argument("--history", type=int, required=True, help="events behind each row")
    parser.add_argument("--seconds", type=float, default=2.5, help="the least time of a trial")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of training")
    args = parser.parse_args()
    if args.task == "score" and args.device != "cpu":
        parser.error("scoring is timed on the CPU only")
    gpu = -1 if args.device == "cpu" else 0
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(args.model, args.log, Path(folder), args.history, args.seconds, gpu)
        result = peer.train() if args.task == "train" else peer.score()
    about = {"fuxictr": metadata.version("fuxictr"), "model": args.model, "history": args.history}
    print(json.dumps({**about, "cores": CORES, **result}))


if __name__ == "__main__":
    main()
