"""Peak memory of each process while a large table is trained, saved, resumed and exported.

python benchmarks/split_memory.py [--rows 8000000] [--ranks 2]
"""

import argparse
import resource
import tempfile
from pathlib import Path

import recsys
from recsys.training.local import on_ranks


def peak() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"


def train(data: Path, run: Path, steps: int) -> str:
    recsys.train("sim-soft", data, run, {"train.max_steps": steps}, resume=True)
    return peak()


def export(run: Path, bundle: Path) -> str:
    recsys.export(run, bundle)
    return peak()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        log, small, large = (Path(scratch, name) for name in ("log", "small", "large"))
        recsys.generate(log, users=40, events=60, items=300)
        recsys.prepare(log, out=small)
        recsys.prepare(log, out=large, hash_items=args.rows)
        run = Path(scratch, "run")
        print(f"the item table: {args.rows * 33 * 4 / 1e9:.2f} GB")
        print("with a tiny table:", *on_ranks(1, train, small, Path(scratch, "tiny"), 2))
        print("training and saving:", *on_ranks(args.ranks, train, large, run, 2))
        print("resuming:", *on_ranks(args.ranks, train, large, run, 3))
        print("exporting:", *on_ranks(1, export, run, Path(scratch, "bundle")))


if __name__ == "__main__":
    main()
