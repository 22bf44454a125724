"""The section that makes one thing ten times larger, for each operation."""

from dataclasses import replace

from benchmarks.suite.bench import Bench, Result
from benchmarks.suite.cases import Case, Log
from benchmarks.suite.markdown import duration, gigabytes, ratio, table
from benchmarks.suite.sweeps import at_length

BASE = Log(200, 2_500, 100_000, test_rows=5_000)
LARGER = {
    "users, with their events and rows": replace(BASE, users=2_000, test_rows=50_000),
    "items": replace(BASE, items=1_000_000),
}
JOBS = {
    "twin-v2": ["train", "evaluate", "cluster", "export", "score_table", "score", "recommend"],
    "sasrec": ["train", "evaluate", "recommend"],
}
NAMES = {"train": "`train`, 1,000 rows", "score_table": "`score`, a table", "serve": "server ready"}


def _row(grown: str, job: str, preset: str, small: Result, large: Result) -> dict[str, str]:
    figure, scale = "ready_s" if job == "serve" else "seconds", 1000 if job == "train" else 1
    return {
        "ten times the": grown,
        "operation": NAMES.get(job, f"`{job}`"),
        "preset": preset and f"`{preset}`",
        "time": " → ".join(duration(scale * result[figure]) for result in (small, large)),
        "factor": ratio(large[figure] / small[figure]),
        "of the limit": ratio(large["limit_s"] / small["limit_s"]),
        "peak GB": f"{gigabytes(small)} → {gigabytes(large)}",
        "its factor": ratio(large["peak_gb"] / small["peak_gb"]),
    }


def growth(bench: Bench) -> str:
    rows = []

    def add(grown: str, jobs: list[str], small: Case, large: Case) -> None:
        before, after = ([bench(job, case) for job in jobs] for case in (small, large))
        for job, *results in zip(jobs, before, after, strict=True):
            rows.append(_row(grown, job, small.preset, *results))

    for grown, log in LARGER.items():
        rows.append(_row(grown, "prepare", "", bench("prepare", BASE), bench("prepare", log)))
        for preset, jobs in JOBS.items():
            jobs = jobs + ["serve"] * (preset == "twin-v2")
            add(grown, jobs, Case(preset, BASE), Case(preset, log))
    for preset in ("twin", "hybrid", "sim-hard", "twin-v2"):
        cases = at_length(preset, 100_000), at_length(preset, 1_000_000)
        add("window, from 10^5", ["train", "evaluate", "score"], *cases)
    scored = (bench("score", Case("twin"), count) for count in (1_000, 10_000))
    rows.append(_row("candidates, from 1,000", "score", "twin", *scored))
    return table(rows)
