"""The sections that vary one thing at a time, about a preset on the log of full windows."""

from benchmarks.suite.bench import Bench
from benchmarks.suite.cases import FULL, GIVEN, LIFELONG, PEERS, Case, Log, Peer, full_windows
from benchmarks.suite.markdown import duration, gigabytes, number, rate, table, timed
from benchmarks.suite.targets import scored_beside, trained_beside
from recsys import config

LENGTHS = {
    "twin": [10, 100, 1_000, 10_000, 100_000, 1_000_000],
    "hybrid": [10, 10_000, 100_000, 1_000_000],
    "sim-hard": [10, 10_000, 100_000, 1_000_000],
    "twin-v2": [10_000, 100_000, 1_000_000],
}
LONG_TAILED = {
    Log(100_000, 10): ["twin", "sasrec"],
    Log(1_000, 1_000): ["twin", "hybrid"],
    Log(20, 100_000, test_rows=2_000): ["twin", "sim-hard", "twin-v2"],
}
SHAPES = [
    Case("twin", settings=("model.towers.long.heads=1",)),
    Case("twin", settings=("model.towers.long.heads=6",)),
    Case("twin", settings=("model.towers.long.k=500",)),
    Case("twin", settings=("model.widths.item=100",)),
    Case("sim-soft", settings=("model.widths.item=4", "model.towers.long.k=20")),
    Case("hybrid", settings=("train.batch_size=200",)),
    Case("sasrec", history=200, settings=("model.widths.item=96",)),
]
_ODD = "model.widths.item=56", "model.towers.long.heads=8", "model.towers.long.k=37"
ODD = (
    Case("twin", history=3_000, settings=_ODD),
    Peer("TWIN", 3_000, options=("--widths", "56", "16", "16", "--heads", "8", "--k", "37")),
)
UNSEEN = Log(3_000, 700, 70_000, seed=7)


def at_length(preset: str, length: int) -> Case:
    return Case(preset, FULL if length <= FULL.unlabelled else LIFELONG, length)


def _core(bench: Bench, case: Case) -> dict[str, str]:
    trained, evaluated, scored = (bench(job, case) for job in ("train", "evaluate", "score"))
    return {
        "preset": case.name,
        "window": f"{case.history:,}",
        "`train`, rows/s": rate(trained),
        "`evaluate`": timed(evaluated),
        "`score`": timed(scored),
        "peak GB": gigabytes(trained, evaluated, scored),
    }


def _offline(bench: Bench, case: Case) -> dict[str, str]:
    jobs = "train", "evaluate", "export", "score_table"
    trained, evaluated, exported, scored = (bench(job, case) for job in jobs)
    return {
        "preset": case.name,
        "window": f"{case.history:,}",
        "`train`, rows/s": rate(trained),
        "first step": duration(trained["first_step_s"]),
        "`evaluate`": timed(evaluated),
        "`export`": timed(exported),
        "`score`, a table": timed(scored),
        "peak GB of each": ", ".join(map(gigabytes, (trained, evaluated, exported, scored))),
    }


def _online(bench: Bench, case: Case, recommend: bool = True) -> dict[str, str]:
    scored = bench("score", case)  # first, as it compiles what the server would have to
    served = bench("serve", case) if recommend else bench("serve", case, ["score"])
    row = {
        "preset": case.name,
        "`score`, Python": timed(scored),
        "HTTP": timed(served),
        "p99 (requests)": f"{duration(served['p99_s'])} ({number(served['requests'])})",
        "a user's first": duration(served["first_s"]),
        "after an event": duration(served["after_event_s"]),
        "posting it": duration(served["post_s"]),
    }
    if recommend:
        row["`recommend`, Python"] = timed(bench("recommend", case))
        row["over HTTP"] = duration(served["recommend_s"])
    return row | {"server ready": duration(served["ready_s"]), "peak GB": gigabytes(served)}


def _prepared(bench: Bench, log: Log | str, name: str) -> dict[str, str]:
    found = bench("prepare", log)
    return {
        "log": name,
        "events": number(found["events"]),
        "longest history": number(found["longest"]),
        "`prepare`": timed(found),
        "peak GB": gigabytes(found),
    }


def presets(bench: Bench) -> str:
    offline, online, beside = [], [], []
    for case in map(Case, sorted(config.presets())):
        if case.history > FULL.events:  # it reads whole histories; `histories` has longer ones
            case = Case(case.preset, history=FULL.unlabelled)
        offline.append(_offline(bench, case))
        online.append(_online(bench, case))
        if case.preset in PEERS:
            theirs = bench("peer", "score", Peer.of(case))
            beside.append(scored_beside(case, bench("score", case), theirs))
    return "\n\n".join(map(table, (offline, online, beside)))


def histories(bench: Bench) -> str:
    rows, served = [], []
    for preset, lengths in LENGTHS.items():
        for case in (at_length(preset, length) for length in lengths):
            rows.append(_core(bench, case))
        if preset == "twin-v2":
            rows[-1]["`cluster`"] = timed(bench("cluster", case))
        if preset != "hybrid":
            served.append(_online(bench, case, recommend=False))
    return f"{table(rows)}\n\nServing a history of 10^6 events:\n\n{table(served)}"


def long_tails(bench: Bench) -> str:
    logs = [_prepared(bench, log, f"a mean of {log.events:,}") for log in LONG_TAILED]
    rows = [
        {"mean history": f"{log.events:,}"} | _core(bench, Case(preset, log))
        for log, names in LONG_TAILED.items()
        for preset in names
    ]
    return f"{table(logs)}\n\n{table(rows)}"


def catalogues(bench: Bench) -> str:
    rows = []
    for preset in ("twin", "hybrid", "sasrec"):
        for log in (full_windows(10_000, FULL.users, 2_000, items=1_000), FULL):
            case = Case(preset, log)
            row = {"items": f"{log.items:,}"} | _core(bench, case)
            rows.append(row | {f"`{j}`": timed(bench(j, case)) for j in ("export", "recommend")})
    return table(rows)


def shapes(bench: Bench) -> str:
    rows, (case, peer) = [_core(bench, case) for case in SHAPES], ODD
    training = trained_beside(bench, case, peer)
    scoring = scored_beside(case, bench("score", case), bench("peer", "score", peer))
    candidates = {"candidates": "`twin`, a request"}
    candidates |= {f"{n:,}": timed(bench("score", Case("twin"), n)) for n in (1, 37, 1_000, 10_000)}
    return "\n\n".join(map(table, (rows, [training], [scoring], [candidates])))


def unseen(bench: Bench) -> str:
    given = bench.given("data") or bool(bench.known("prepare", GIVEN))
    log, rows = GIVEN if given else UNSEEN, []
    prepared = _prepared(bench, log, "given by `--data`" if given else "generated")
    beside = trained_beside(bench, twin := Case("twin", log, 1_000), Peer.of(twin))
    for case in (Case(preset, log) for preset in ("twin", "hybrid", "sasrec")):
        rows.append(_core(bench, case) | {"`recommend`": timed(bench("recommend", case))})
    return "\n\n".join(map(table, ([prepared], rows, [beside])))


def large(bench: Bench) -> str:
    log = Log(1_000_000, 100, 10_000_000)
    prepared, rows = _prepared(bench, log, "10^7 items"), []
    for case in (Case("hybrid", log), Case("sim-hard", log)):
        trained = bench("train", case)
        row = {"preset": case.name, "first step": duration(trained["first_step_s"])}
        rows.append(row | {"`train`, rows/s": rate(trained), "peak GB": gigabytes(trained)})
    return f"{table([prepared])}\n\n{table(rows)}"
