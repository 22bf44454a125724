"""The sections that time the command line, from starting Python to its exit."""

from collections.abc import Iterable

from benchmarks.suite.bench import Bench
from benchmarks.suite.cases import Case
from benchmarks.suite.markdown import duration, gigabytes, table, timed
from recsys import config

_TRAIN = ["-m", "recsys", "train", "twin", "--data", "DATASET", "--out", "RUN"]
# Python's arguments, the exit code, and the target in seconds.
STARTS = {
    "Python alone": (["-c", "pass"], 0, None),
    "`recsys --help`": (["-m", "recsys", "--help"], 0, 0.5),
    "`recsys train --help`": (["-m", "recsys", "train", "--help"], 0, 0.5),
    "a mistyped key, `train.epoch=1`": ([*_TRAIN, "train.epoch=1"], 2, 0.5),
    "a tower's, `model.towers.long.head=2`": ([*_TRAIN, "model.towers.long.head=2"], 2, 0.5),
    "`import torch` alone": (["-c", "import torch"], 0, None),
}


def start_up(bench: Bench) -> str:
    rows = []
    for name, (arguments, status, target) in STARTS.items():
        seconds = bench("start", arguments, status)["seconds"]
        short = ", over" if target and seconds > target else ""
        row = {"start": name, "time": duration(seconds) + short}
        rows.append(row | ({"target": duration(target)} if target else {}))
    return table(rows)


def commands(bench: Bench, presets: Iterable[str] = ("twin-v2", "hybrid", "sasrec")) -> str:
    rows = []
    for case in map(Case, presets):
        names = ["prepare"] * (not rows) + ["train", "evaluate"]
        names += ["cluster"] * (case.preset == "twin-v2") + ["export", "score", "recommend"]
        results = {name: bench("command", name, case) for name in names}
        cells = {f"`{n}`": f"{timed(r)}, {gigabytes(r)} GB" for n, r in results.items()}
        rows.append({"preset": case.name} | cells)
    return table(rows)


def all_commands(bench: Bench) -> str:
    return commands(bench, sorted(config.presets(), key=lambda name: (name != "twin-v2", name)))
