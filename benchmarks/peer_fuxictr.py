"""Time one of FuxiCTR's LongCTR models on a log, and print the result as JSON.

This runs in the peer's own environment (`make peer`), and imports nothing of recsys:

    .venv-peer/bin/python benchmarks/peer_fuxictr.py train TWIN LOG --history 10000
    .venv-peer/bin/python benchmarks/peer_fuxictr.py score TWIN LOG --history 10000

LOG is a folder with events.parquet and items.parquet. Models, loader and training step are
FuxiCTR's own, unchanged, and sized as our presets. Any other choice went the peer's way:

- Its batch size is searched for, and then its use of the cores (batches built in line or by a
  worker). The best trial is reported. Only a batch that it cannot take, or 16,384 rows, ends the
  search while the rate still rises.
- Its tables hold only the items that occur in the log, since dense Adam pays for every row.
- It has no user or time embedding, dropout, batch norm, regulariser or cross feature to compute.
- Reading the log, starting workers, a first step and validation are not timed.
- Scoring is timed at its best number of candidates a call, within half a million events a call.
  `model_seconds` leaves its batch building out.

Long histories cost the peer many page faults, and it is faster if glibc keeps freed memory. So it
is timed twice: `installed`, as a user has it, and `kept`, whose search starts at the first's best.
`seconds` is of one training row, or of one request.
"""

import argparse
import ctypes
import json
import os
import re
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import polars as pl
import torch
from fuxictr.features import FeatureMap
from model_zoo.LongCTR.longctr_dataloader import LongCTRDataLoader

MODELS = ["SIM", "TWIN", "DIN", "DIEN", "ETA", "SDIM"]
PARTS = ["item_id", "author_id", "category"]
# Each model takes the settings that it knows.
SETTINGS = {
    "embedding_dim": 16,
    "attention_dim": 64,
    "short_seq_len": 50,
    "dnn_hidden_units": [256, 128],
    "batch_norm": False,
    "optimizer": "adam",
    "loss": "binary_crossentropy",
    "metrics": ["AUC"],
    "verbose": 0,
}
OWN_SETTINGS = {
    "DIN": {"attention_hidden_units": [32], "attention_hidden_activations": "ReLU"},
    "ETA": {"hash_bits": 64},
    "SDIM": {"num_hashes": 16, "hash_bits": 3, "l2_norm": True},
}
# How a batch that is too large fails. SDIM counts collisions in float32, which is exact to 2^24.
TOO_LARGE = re.compile(r"memory|offsets\[-1\]")
CORES = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def keep_freed_memory() -> None:
    mallopt = ctypes.CDLL(None).mallopt
    assert mallopt(-4, 0) and mallopt(-1, -1)  # M_MMAP_MAX: never map; M_TRIM_THRESHOLD: never trim


def convert(log: Path, out: Path, widths: list[int]) -> FeatureMap:
    """Write the log as LongCTR's three files: training rows, user sequences and items."""
    events = pl.read_parquet(log / "events.parquet").sort("user_id", "timestamp")
    items = (
        pl.read_parquet(log / "items.parquet", columns=PARTS)
        .join(events, on="item_id", how="semi")
        .with_row_index("item_index", offset=1)
        .cast({"item_index": pl.Int64})
    )
    events = events.join(items, on="item_id", maintain_order="left").with_columns(
        user_index=pl.col("user_id").rank("dense") - 1,
        seq_len=pl.col("timestamp").rank("min").over("user_id") - 1,
    )
    rows = events.drop_nulls("label")
    if (log / "split.json").exists():
        valid_from = json.loads((log / "split.json").read_text())["valid_from"]
        rows = rows.filter(pl.col("timestamp") < valid_from)
    rows = rows.select("user_index", "item_index", "seq_len", "label").cast(pl.Int64)
    rows.write_parquet(out / "rows.parquet")
    users = events.group_by("user_index", maintain_order=True).agg(full_item_seq="item_index")
    users.write_parquet(out / "users.parquet")
    items = items.select("item_index", pl.col(PARTS).rank("dense").fill_null(0)).cast(pl.Int64)
    items.clear(1).fill_null(0).vstack(items).write_parquet(out / "items.parquet")  # 0 pads

    features = FeatureMap("benchmark", str(out))
    features.labels = ["label"]
    features.features.update({name: {"type": "meta"} for name in rows.columns if name != "label"})
    for name, width in zip(PARTS, widths, strict=True):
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
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.history = args, folder, args.history
        self.features, gpu = convert(args.log, folder, args.widths), -(args.device == "cpu")
        torch.manual_seed(0)
        torch.set_num_threads(CORES)
        model = getattr(import_module("model_zoo.LongCTR"), args.model)
        settings = SETTINGS | OWN_SETTINGS.get(args.model, {})
        settings |= {"num_heads": args.heads, "topk": args.k}
        self.model = model(self.features, model_root=str(folder), gpu=gpu, **settings)
        assert self.model.device.type == ("cpu" if gpu < 0 else "cuda"), "it found no GPU"
        # `fit` would set these two.
        self.model._batch_index, self.model._max_gradient_norm = 0, 10.0
        # The search starts near the best number of events a batch, which is far lower for DIEN.
        events = 25_000 if args.model == "DIEN" else 400_000
        lengths = pl.read_parquet(folder / "rows.parquet")["seq_len"]
        self.batch_size = 2 ** max(0, round(np.log2(events / min(self.history, lengths.max()))))
        self.limit = min(16_384, len(lengths))

    def loader(self, batch_size: int, workers: int) -> LongCTRDataLoader:
        files = (str(self.folder / f"{name}.parquet") for name in ("rows", "users", "items"))
        return LongCTRDataLoader(
            self.features, *files, batch_size, True, num_workers=workers, max_len=self.history
        )

    def rate(self, step: Callable[[], int], seconds: float) -> float:
        """Rows a second, after one step to warm up. `step` returns its number of rows."""
        step()
        rows, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            rows += step()
        return rows / elapsed

    def train(self) -> dict[str, object]:
        def trial(batch_size: int, workers: int, threads: int) -> float:
            ctypes.CDLL(None).malloc_trim(0)  # or a forked worker would hold a copy of the heap
            torch.set_num_threads(threads)
            batches = chain.from_iterable(repeat(self.loader(batch_size, workers)))

            def step() -> int:
                *_, mask = batch = next(batches)
                if self.args.full:
                    assert mask.shape[1] == self.history and mask[:, 0].all(), "a short window"
                self.model.train_step(batch).item()
                return len(mask)

            try:
                step()  # with the next, it faults the memory in again
                return self.rate(step, self.args.seconds)
            except (MemoryError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and not TOO_LARGE.search(str(error)):
                    raise
                return 0.0

        self.model.train()
        workers = 1 if self.model.device.type == "cpu" else max(1, CORES - 1)  # to keep a GPU fed
        size, rates = best_size(
            lambda size: trial(size, workers, CORES), self.batch_size, self.limit
        )
        self.batch_size = size
        trials = {(size, workers, CORES): rate for size, rate in rates.items()}
        for setting in {(size, 0, CORES), (size, 1, max(1, CORES - 1))} - set(trials):
            trials[setting] = trial(*setting)
        results = [
            {"rows_per_s": rate, "batch_size": size, "workers": workers, "threads": threads}
            for (size, workers, threads), rate in trials.items()
        ]
        best = max(results, key=lambda result: result["rows_per_s"])
        return {"seconds": 1 / best["rows_per_s"], **best, "trials": results}

    @torch.inference_mode()
    def score(self) -> dict[str, object]:
        self.model.eval()
        loader = self.loader(1, 0)
        data = loader.dataset
        # One user at one moment, against distinct items, drawn as often as the log has them.
        item, count = data.column_index["item_index"], self.args.candidates
        drawn = np.random.default_rng(0).permutation(data.darray[:, item]).tolist()
        items = list(dict.fromkeys(drawn))[:count]
        rows = np.tile(data[0], (len(items), 1))
        rows[:, item] = items

        def call(size: int) -> int:
            return len(self.model(loader.collate_fn(list(rows[:size])))["y_pred"])

        def request(size: int) -> dict[str, float]:
            start, in_model = time.perf_counter(), 0.0
            for first in range(0, len(rows), size):
                batch = loader.collate_fn(list(rows[first : first + size]))
                built = time.perf_counter()
                self.model(batch)
                in_model += time.perf_counter() - built
            seconds = time.perf_counter() - start
            return {"seconds": seconds, "model_seconds": in_model, "batch_size": size}

        # Its rate has two peaks, one where a call fits the cache, so each size is tried, up to
        # half a million events a call. Its DIEN fails on a single row.
        sizes = [n for n in (1, 2, 5, 10, 20, 50, 100, 250, count) if n * self.history <= 500_000]
        sizes = sizes[self.args.model == "DIEN" :]
        rates = {n: self.rate(partial(call, n), self.args.seconds / 5) for n in sizes or [1]}
        best, *others = sorted(rates, key=rates.__getitem__, reverse=True)
        return min(map(request, [best, best, *others[:1]]), key=lambda found: found["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["train", "score"])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("log", type=Path)
    parser.add_argument("--history", type=int, required=True, help="events behind each row")
    parser.add_argument("--full", action="store_true", help="check that every window is full")
    parser.add_argument("--widths", type=int, nargs=3, default=[32, 16, 16], help=", ".join(PARTS))
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--k", type=int, default=100)
    parser.add_argument("--candidates", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=2.5, help="the least time of a trial")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of training")
    args = parser.parse_args()
    if args.task == "score" and args.device != "cpu":
        parser.error("scoring is timed on the CPU only")
    if args.device == "cpu":  # too large a batch then fails, where the kernel would kill the run
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.8 * MEMORY),) * 2)
    with tempfile.TemporaryDirectory() as folder:
        measure = getattr(Peer(args, Path(folder)), args.task)
        installed = measure()
        keep_freed_memory()
        kept = measure()
    about = {"fuxictr": metadata.version("fuxictr"), "cores": CORES}
    print(json.dumps({**about, "installed": installed, "kept": kept}))


if __name__ == "__main__":
    main()
