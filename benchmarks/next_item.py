"""Time `sasrec` and RecTools' SASRec to the same validation NDCG@10 on Amazon Beauty.

    python benchmarks/next_item.py LOG --peer .venv-rectools/bin/python

LOG holds events.parquet and items.parquet. The sides run one at a time, and peer_rectools.py says
how the peer is set up. Both count steps and batch building, but not start-up or validation.
Ours has its shipped defaults, but is validated more often.

The tables go to stderr. The line on stdout is JSON: those tables, the curves, and the level at
which our lead is least.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

import numpy as np

import recsys

SHARES = (0.9, 0.95, 1.0)  # of the best NDCG that both sides reach
OFTEN = ["train.validations_per_epoch=2", "train.patience=12"]  # as patient as the preset
# At each level the peer's quickest setup counts. Ours knows items by id alone.
SETUPS = {
    "RecTools": [[], ["session_max_len=20"]],
    "RecTools with item attributes": [["attributes=1", "lr=0.005"]],
}
# glibc then keeps freed memory, as recsys asks it to.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


class Ours:
    def __init__(self, log: Path, folder: Path, seed: int) -> None:
        self.folder, self.settings = folder, [*OFTEN, f"train.seed={seed}"]
        recsys.prepare(log / "events.parquet", folder / "data", leave_one_out=True)
        self._train("compile", "train.max_steps=2")
        curve = self._train("whole")["curve"]
        self.curve = [
            {"seconds": point["seconds"], "step": point["step"], "valid": point["ndcg@10"]}
            for point in curve
        ]
        best(self.curve)["test"] = recsys.evaluate(folder / "whole")["ndcg@10"]

    def test(self, points: list[dict]) -> None:
        """Give their test NDCG to points that were each the best so far, by a second, equal run."""
        for point in sorted(points, key=lambda point: point["step"]):
            if "test" not in point:
                self._train("again", f"train.max_steps={point['step']}")
                point["test"] = recsys.evaluate(self.folder / "again")["ndcg@10"]

    def _train(self, name: str, *settings: str) -> dict:
        data, out = self.folder / "data", self.folder / name
        return recsys.train("sasrec", data, out, [*self.settings, *settings], resume=out.exists())


def theirs(args: argparse.Namespace, settings: list[str]) -> dict:
    script = Path(__file__).with_name("peer_rectools.py")
    options = f"--seconds={args.seconds}", f"--points={args.points}", f"--seed={args.seed}"
    command = [args.peer, script, args.log, *settings, *options]
    print("+", *command, file=sys.stderr)
    output = subprocess.check_output(command, env=os.environ | KEEP_MEMORY)
    return json.loads(output.splitlines()[-1])


def best(*curves: list[dict]) -> dict:
    return max(chain(*curves), key=lambda point: point["valid"])


def reach(curve: list[dict], level: float) -> tuple[float, dict]:
    """When the line through the points first meets a level, and the first point past that."""
    before = {"seconds": 0.0, "valid": 0.0}
    for point in curve:
        if point["valid"] >= level:
            valid, seconds = ([before[key], point[key]] for key in ("valid", "seconds"))
            return float(np.interp(level, valid, seconds)), point
        before = point
    return np.inf, before


def compare(ours: Ours, curves: list[list[dict]]) -> list[dict]:
    top, rows = min(best(ours.curve)["valid"], best(*curves)["valid"]), []
    for level in (share * top for share in SHARES):
        seconds, point = reach(ours.curve, level)
        peer_seconds, peer = min((reach(curve, level) for curve in curves), key=lambda x: x[0])
        times = {"seconds": seconds, "peer_seconds": peer_seconds}
        rows.append({"ndcg": level, "point": point, "peer_point": peer} | times)
    return rows


def table(levels: dict[str, list[dict]]) -> str:
    lines = ["| against | validation NDCG@10 | ours | its | ratio | our test NDCG@10 | its |"]
    lines.append("|---" * 7 + "|")
    for name, rows in levels.items():
        lines += [
            f"| {name} | {row['ndcg']:.4f} | {row['seconds']:.1f} s | {row['peer_seconds']:.1f} s "
            f"| {row['peer_seconds'] / row['seconds']:.1f}x "
            f"| {row['point']['test']:.4f} | {row['peer_point']['test']:.4f} |"
            for row in rows
        ]
    return "\n".join(lines)


def table_of_bests(points: dict[str, dict]) -> str:
    """The levels stop at the lower of two bests, so they cannot show which side ends higher."""
    lines = ["| at its best | after | validation NDCG@10 | test NDCG@10 |", "|---" * 4 + "|"]
    lines += [
        f"| {name} | {point['seconds']:.1f} s | {point['valid']:.4f} | {point['test']:.4f} |"
        for name, point in points.items()
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("--peer", default=".venv-rectools/bin/python", help="has RecTools")
    parser.add_argument("--seconds", type=float, default=120, help="for each of the peer's setups")
    parser.add_argument("--points", type=int, default=16, help="on each of the peer's curves")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not Path(args.peer).exists():
        parser.error(f"there is no {args.peer}: `make peer-rectools` creates that environment")
    for name in ("events.parquet", "items.parquet"):
        if not (args.log / name).exists():
            parser.error(f"there is no {args.log / name}")

    peers = {name: [theirs(args, each) for each in setups] for name, setups in SETUPS.items()}
    curves = {name: [run["curve"] for run in runs] for name, runs in peers.items()}
    with tempfile.TemporaryDirectory() as folder:
        ours = Ours(args.log, Path(folder), args.seed)
        levels = {name: compare(ours, each) for name, each in curves.items()}
        rows = [row for each in levels.values() for row in each]
        ours.test([row["point"] for row in rows])
    bests = {"`sasrec`": best(ours.curve)} | {name: best(*each) for name, each in curves.items()}
    tables = f"{table(levels)}\n\n{table_of_bests(bests)}"
    print(tables, file=sys.stderr)
    least = min(rows, key=lambda row: row["peer_seconds"] / row["seconds"])
    about = f"RecTools {peers['RecTools'][0]['version']} SASRec, validation NDCG@10"
    details = {"about": about, "levels": tables, "curve": ours.curve, "peers": peers}
    print(json.dumps({key: least[key] for key in ("ndcg", "seconds", "peer_seconds")} | details))


if __name__ == "__main__":
    main()
