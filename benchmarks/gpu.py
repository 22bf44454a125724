"""Time training on one GPU, by the torch path and by Triton, beside FuxiCTR on the same rows.

    python -m benchmarks.gpu --peer .venv-peer/bin/python     # or `make benchmark-gpu`

Ours is the trainer's own step, batch building included, but over plain tables, so that it needs
no CUDA build of FBGEMM. Without a GPU the same code runs on the CPU, and Triton only under
TRITON_INTERPRET=1: that shows that the benchmark works, and its figures mean nothing.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

import recsys
from benchmarks.suite.cases import PEERS, full_windows
from benchmarks.suite.processes import SCRIPTS, run
from benchmarks.suite.writing import write_log
from recsys import config as configs
from recsys.data.batch import KeyedJaggedTensor
from recsys.data.dataset import Dataset
from recsys.data.inputs import Inputs
from recsys.model.tables import PlainTables
from recsys.ops.paths import forced
from recsys.training.engine import Engine, ahead
from recsys.training.tasks import task_for
from recsys.training.world import World

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if CUDA else "cpu")
PATHS = ["torch", "triton"] if CUDA or os.environ.get("TRITON_INTERPRET") == "1" else ["torch"]


class LocalTables:
    """Stands in for the sharded tables. As there, `backward` updates the rows that were read."""

    def __init__(self, inputs: Inputs, config: configs.Config, world: World) -> None:
        self.features, self.weights = inputs.tables, {}
        self.plain, self.age = PlainTables(inputs, self.weights), inputs.age.key
        for feature in (feature for group in self.features.values() for feature in group):
            weight = config.model.init_scale * torch.randn(feature.size, feature.width)
            self.weights[feature.key] = weight.to(world.device)
        self.squares = {key: weight.new_zeros(len(weight)) for key, weight in self.weights.items()}
        self.rate = config.train.table_lr

    def look_up(self, collection: str, bags: KeyedJaggedTensor | None = None) -> Tensor:
        if bags is None:
            ones = torch.ones(len(self.weights[self.age]), dtype=torch.int64, device=DEVICE)
            bags = KeyedJaggedTensor(
                [self.age], ones.cumsum(0) - 1, lengths=ones, length_per_key=[len(ones)]
            )
        sums = self.plain.look_up(bags)
        if torch.is_grad_enabled():
            sums.requires_grad_().register_hook(lambda gradient: self.update(bags, gradient))
        return sums

    def update(self, bags: KeyedJaggedTensor, gradient: Tensor) -> None:
        """Row-wise Adagrad, in which each use of a row adds its own square."""
        keys = bags.keys()
        for key, ids, lengths, part in zip(
            keys,
            bags.values().split(bags.length_per_key()),
            bags.lengths().view(len(keys), -1),
            gradient.split([self.weights[key].shape[1] for key in keys], 1),
            strict=True,
        ):
            rows = part.repeat_interleave(lengths, 0, output_size=len(ids))
            squares = self.squares[key].index_add_(0, ids, rows.square().mean(1))[ids, None]
            self.weights[key].index_add_(0, ids, rows / (squares.sqrt() + 1e-8), alpha=-self.rate)


def ours(dataset: Dataset, config: configs.Config, warm_up: int, steps: int) -> tuple[float, float]:
    """Rows a second, and the last step's loss."""
    with mock.patch("recsys.training.engine.Tables", LocalTables):
        engine = Engine(config, dataset, World(0, 1, DEVICE))
    task = task_for(engine, dataset.rows("train"))
    engine.refresh()
    rows, began = 0, 0.0
    batches = ahead(lambda step: engine.share(task.rows(step)), range(warm_up + steps))
    for step, (batch, weight) in enumerate(batches):
        if step == warm_up:
            rows, began = 0, now()
        losses = engine.step(step, batch, weight)
        rows += len(batch)
    return rows / (now() - began), sum(losses.values())


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(args: argparse.Namespace, folder: Path, preset: str, history: int) -> list[list[str]]:
    config = configs.load(preset, [f"history.max_length={history}", *args.set])
    dataset, results, peer = Dataset.open(folder / "dataset"), {}, None
    for path in PATHS:
        with forced(path):
            results[path] = ours(dataset, config, args.warm_up, args.steps)
    if args.peer and preset in PEERS:
        torch.cuda.empty_cache()  # the peer gets the whole GPU
        output = run(
            *(args.peer, SCRIPTS / "peer_fuxictr.py", "train", PEERS[preset], folder / "log"),
            *("--history", history, "--seconds", args.seconds, "--device", DEVICE.type, "--full"),
        ).output
        print(output, end="", file=sys.stderr)  # every trial, for the record
        peer = max(json.loads(output)[memory]["rows_per_s"] for memory in ("installed", "kept"))
    return [
        [f"`{preset}`", f"{history:,}", path, f"{rate:,.0f}", f"{loss:.4f}"]
        + ([f"{peer:,.1f}", f"{rate / peer:.1f}x"] if peer else ["", ""])
        for path, (rate, loss) in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a Python with FuxiCTR; without it, only ours is timed")
    presets = sorted(configs.presets())
    parser.add_argument("--presets", nargs="+", choices=presets, default=["sim-soft", "twin"])
    parser.add_argument("--histories", nargs="+", type=int, default=[1_000, 10_000])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--warm-up", type=int, default=10, help="steps that are not timed")
    parser.add_argument("--seconds", type=float, default=5, help="of each of the peer's trials")
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--rows", type=int, default=2_000, help="labelled rows a user")
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more for ours")
    args = parser.parse_args()
    if args.peer and not Path(args.peer).exists():
        parser.error(f"there is no {args.peer}: `make peer` creates the peer's environment")

    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        held_out = dict.fromkeys(["valid_rows", "test_rows"], 1 + args.users * args.rows // 200)
        log = full_windows(max(args.histories), args.users, args.rows, items=args.items, **held_out)
        write_log(log, folder / "log")
        split = json.loads((folder / "log" / "split.json").read_text())
        recsys.prepare(folder / "log", folder / "dataset", **split)
        for preset in args.presets:
            for history in args.histories:
                rows += measure(args, folder, preset, history)
    header = ["preset", "history", "path", "rows/s", "last loss", "FuxiCTR's rows/s", "ratio"]
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print(f"\nOn {torch.cuda.get_device_name() if CUDA else 'the CPU: no GPU was found'}.")


if __name__ == "__main__":
    main()
