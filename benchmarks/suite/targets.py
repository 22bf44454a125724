"""The sections that hold the project to its targets."""

import math
from statistics import fmean

from benchmarks.suite.bench import Bench, Result
from benchmarks.suite.cases import Case, Log, Peer
from benchmarks.suite.markdown import duration, gigabytes, number, ratio, table

TWIN, UNSHARED = Peer("TWIN", 10_000), ("train.rows_per_history=1",)
# Its windows then hold 100 events on average, as FuxiCTR's do.
DIEN = Case("dien", history=116), Peer("DIEN", 100)


def _beside(preset: str, history: int = 0) -> tuple[Case, Peer]:
    case = Case(preset, history=history)
    return case, Peer.of(case)


TRAINING = [
    (*_beside("twin", 10_000), 200),
    (*_beside("sim-soft", 10_000), 150),
    *((*_beside(preset, 1_000), 20) for preset in ("twin", "sim-soft")),
    *((*_beside(preset, 100), 3) for preset in ("twin", "sim-soft")),
    (Case("twin", settings=UNSHARED), TWIN, 20),
    (*_beside("din"), 3),
    (*DIEN, 3),
    *((*_beside(preset, 1_000), 3) for preset in ("eta", "sdim")),
    *((Case(preset), TWIN, 40) for preset in ("hybrid", "dsin", "clsr", "tcan")),
]


def _against(ours: float, peer: float, target: float) -> str:
    return ratio(peer / ours) + (", short" if peer / ours < target else "")


def trained_beside(bench: Bench, case: Case, peer: Peer, target: float = 0) -> dict[str, str]:
    ours, theirs = bench("train", case), bench("peer", "train", peer)
    return {
        "training": case.name,
        "events": f"{case.history:,}",
        "rows/s": number(1 / ours["seconds"]),
        "peak GB": gigabytes(ours),
        "FuxiCTR": f"{peer.model}, {peer.history:,}",
        "as installed": number(1 / theirs["installed_s"]),
        "ratio": _against(ours["seconds"], theirs["installed_s"], target),
        "memory kept": number(1 / theirs["kept_s"]),
        "ratio to that": _against(ours["seconds"], theirs["kept_s"], target),
    } | ({"target": ratio(target)} if target else {})


def scored_beside(case: Case, ours: Result, theirs: Result, target: float = 0) -> dict[str, str]:
    return {
        "scoring": case.name,
        "events": f"{case.history:,}",
        "a request": duration(ours["seconds"]),
        "a user's first": duration(ours["first_s"]),
        "FuxiCTR as installed": duration(theirs["installed_s"]),
        "memory kept": duration(theirs["kept_s"]),
        "its model alone": duration(theirs["model_s"]),
        "ratio to its faster": _against(ours["seconds"], theirs["seconds"], target),
        "of the first": _against(ours["first_s"], theirs["seconds"], target),
    } | ({"target": ratio(target)} if target else {})


def machine(bench: Bench) -> str:
    peaks = bench("machine")
    return (
        f"On {number(peaks['threads'])} threads the machine reached "
        f"{number(peaks['flops_per_s'] / 1e9)} GFLOP/s in float32, "
        f"{number(peaks['bytes_per_s'] / 1e9)} GB/s through memory and "
        f"{number(peaks['written_per_s'] / 1e9)} GB/s onto its disk."
    )


def targets(bench: Bench) -> str:
    bench("train", twin := Case("twin"))
    scoring = scored_beside(twin, bench("score", twin), bench("peer", "score", TWIN), 200)
    training = [trained_beside(bench, *row) for row in TRAINING]
    return f"{table(training)}\n\n{table([scoring])}"


def next_item(bench: Bench) -> str:
    found = bench("next_item")
    row = {
        "time to the same NDCG": "`sasrec` on Amazon Beauty",
        "NDCG@10": number(found["ndcg"]),
        "ours": duration(found["seconds"]),
        "RecTools": duration(found["peer_seconds"]),
        "ratio": _against(found["seconds"], found["peer_seconds"], 2),
        "target": ratio(2),
    }
    return f"{table([row])}\n\n{found.get('levels', '')}".strip()


SHARED_LOG = Log(
    256, 10_000, 100_000, equal=True, unlabelled=7_600, test_rows=100_000, valid_rows=20_000
)
SEEDS, TOLERANCE = 3, 0.003


def sharing(bench: Bench) -> str:
    """One epoch each, so that both see the same rows, once."""
    rows, gaps = [], []
    for seed in range(SEEDS):
        settings = "train.epochs=1", "train.patience=100", f"train.seed={seed}"
        shared, alone = (
            bench("learn", Case("twin", SHARED_LOG, settings=settings + more))
            for more in ((), UNSHARED)
        )
        gaps.append(shared["auc"] - alone["auc"])
        rows.append(
            {
                "seed": str(seed),
                "training rows": number(shared["seen"]),
                "test rows": number(shared["rows"]),
                "AUC, default": f"{shared['auc']:.4f}",
                "AUC, unshared": f"{alone['auc']:.4f}",
                "rows/s of each": f"{number(shared['rate'])}; {number(alone['rate'])}",
                "difference": f"{gaps[-1]:+.4f}",
            }
        )
    mean = fmean(gaps)
    error = math.sqrt(sum((gap - mean) ** 2 for gap in gaps) / (SEEDS - 1) / SEEDS)
    return (
        f"{table(rows)}\n\nThe mean difference is {mean:+.4f}, with a standard error over seeds of "
        f"{error:.4f}. The target is within {TOLERANCE}."
    )
