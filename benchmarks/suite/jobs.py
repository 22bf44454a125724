"""The measurements, one a method. Each first makes the log, run or bundle that it needs."""

import json
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import Any

from benchmarks.suite.asking import Client, Requests, latencies, server
from benchmarks.suite.cases import CANDIDATES, FULL, GIVEN, Case, Log, Peer
from benchmarks.suite.processes import RECSYS, SCRIPTS, forked, peak_gb, run

Figures = dict[str, Any]

# Pre-training is not what is timed, nor is the validation at a run's end.
_BRIEF = ["train.validation_rows=64", "train.item2vec_epochs=0"]
_BRIEF_FOR = {"tcan": ["model.towers.short.pretrain_epochs=0"]}


@dataclass
class Jobs:
    folder: Path  # for scratch
    fuxictr: str  # a Python that has it
    rectools: str  # the same
    data: Path | None
    beauty: Path | None
    smoke: bool
    _logs: dict[Log | str, tuple[Path, Figures]] = field(default_factory=dict)
    _trained: Case | None = None  # only one run is kept at a time

    def machine(self) -> Figures:
        return forked("work.peaks", self.folder)

    def prepare(self, log: Log | str) -> Figures:
        self._folder_of(log)
        return self._logs[log][1]

    def train(self, case: Case) -> Figures:
        data, overrides = self._folder_of(case.log) / "dataset", self._brief(case)
        out, seconds = self._afresh() / "run", self._seconds(3 if case.log == FULL else 1.5)
        figures = forked("operations.train", case.preset, overrides, data, out, seconds)
        self._trained = case
        return figures

    def learn(self, case: Case) -> Figures:
        data, out = self._folder_of(case.log) / "dataset", self._afresh() / "run"
        return forked("operations.learn", case.preset, self._sized(case).overrides, data, out)

    def evaluate(self, case: Case) -> Figures:
        return forked("operations.evaluate", self._run(case))

    def cluster(self, case: Case) -> Figures:
        return forked("operations.cluster", self._run(case))

    def export(self, case: Case) -> Figures:
        trained = self._run(case)
        shutil.rmtree(trained.with_name("bundle"), ignore_errors=True)
        return forked("operations.export", trained, trained.with_name("bundle"))

    def score_table(self, case: Case) -> Figures:
        rows = self._folder_of(case.log) / "rows.parquet"
        return forked("operations.score_table", self._bundle(case), rows)

    def score(self, case: Case, candidates: int = CANDIDATES) -> Figures:
        given = self._bundle(case), self._folder_of(case.log), "score", candidates
        return forked("operations.ask", *given, self._seconds(1))

    def recommend(self, case: Case) -> Figures:
        given = self._bundle(case), self._folder_of(case.log), "recommend", 0
        return forked("operations.ask", *given, self._seconds(0.3))

    def serve(self, case: Case, routes: Sequence[str] = ("score", "recommend")) -> Figures:
        """The first route's figures, and any other's median under its own name."""
        bundle, requests = self._bundle(case), Requests(self._folder_of(case.log))
        began = time.perf_counter()
        with server(bundle, Path(mkdtemp(dir=bundle.parent))) as (process, port):
            ready, send = time.perf_counter() - began, Client(port).send
            figures = latencies(send, requests, routes[0], self._seconds(1))
            for route in routes[1:]:
                found = latencies(send, requests, route, self._seconds(0.3))
                figures[f"{route}_s"] = found["seconds"]
            return figures | {"ready_s": ready, "peak_gb": peak_gb(process.pid)}

    def command(self, name: str, case: Case) -> Figures:
        """Through the CLI, from starting Python to its exit. `train` takes one step."""
        folder, out = self._folder_of(case.log), self.folder / "out"
        if name == "prepare":
            events, options = self._files(case.log, folder)
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
            arguments = [events, *flags, "--out", out]
        elif name == "train":
            arguments = [case.preset, "--data", folder / "dataset", "--out", out]
            arguments += [*self._brief(case), "train.max_steps=1"]
        elif name in ("evaluate", "cluster", "export"):
            arguments = [self._run(case), *["--out", out] * (name == "export")]
        else:
            requests, asked = Requests(folder), self.folder / "request.jsonl"
            asked.write_text(json.dumps(requests(name, requests.users[0])))
            arguments = [self._bundle(case), asked]
        try:
            ran = run(*RECSYS, name, *arguments)
        finally:
            shutil.rmtree(out, ignore_errors=True)
        return {"seconds": ran.seconds, "peak_gb": ran.peak_gb}

    def start(self, arguments: Sequence[str], status: int) -> Figures:
        """Python with these arguments, in which DATASET and RUN stand for folders."""
        names = {"RUN": self.folder / "out"}
        if "DATASET" in arguments:
            names["DATASET"] = self._folder_of(Log(100, 100, 1_000, test_rows=100)) / "dataset"
        command = [sys.executable, *(names.get(argument, argument) for argument in arguments)]
        return {"seconds": median(run(*command, status=status).seconds for _ in range(3))}

    def peer(self, task: str, peer: Peer) -> Figures:
        """`seconds` is its least, of `installed_s` and `kept_s`."""
        log, peer = self._files(peer.log, self._folder_of(peer.log))[0].parent, self._sized(peer)
        full = isinstance(peer.log, Log) and peer.log.unlabelled
        ran = run(
            *(self.fuxictr, SCRIPTS / "peer_fuxictr.py", task, peer.model, log, *peer.options),
            *("--history", peer.history, "--seconds", self._seconds(1), *["--full"] * bool(full)),
        )
        found = json.loads(ran.output)
        times = {f"{name}_s": found[name]["seconds"] for name in ("installed", "kept")}
        figures = found | times | {"seconds": min(times.values()), "peak_gb": ran.peak_gb}
        if task == "score":
            figures["model_s"] = min(found[name]["model_seconds"] for name in ("installed", "kept"))
        return figures

    def next_item(self) -> Figures:
        ran = run(sys.executable, SCRIPTS / "next_item.py", self.beauty, "--peer", self.rectools)
        return json.loads(ran.output.splitlines()[-1])

    def _seconds(self, seconds: float) -> float:
        return seconds / 20 if self.smoke else seconds

    def _sized(self, subject: Any) -> Any:
        return subject.shrunk() if self.smoke else subject

    def _brief(self, case: Case) -> list[str]:
        return [*self._sized(case).overrides, *_BRIEF, *_BRIEF_FOR.get(case.preset, ())]

    def _files(self, log: Log | str, folder: Path) -> tuple[Path, dict[str, Any]]:
        """The events, and `prepare`'s options."""
        home = self.data if log == GIVEN else folder / "log"
        tables = {name: home / f"{name}.parquet" for name in ("items", "users")}
        options = {name: path for name, path in tables.items() if path.exists()}
        if (home / "split.json").exists():
            options |= json.loads((home / "split.json").read_text())
        return home / "events.parquet", options

    def _folder_of(self, log: Log | str) -> Path:
        """It holds the log's `dataset`, and what `write_requests` makes."""
        if log not in self._logs:
            folder = Path(mkdtemp(dir=self.folder))
            if log != GIVEN:
                forked("writing.write_log", self._sized(log), folder / "log")
            figures = forked("operations.prepare", *self._files(log, folder), folder / "dataset")
            forked("writing.write_requests", folder / "dataset", folder)
            self._logs[log] = folder, figures
        return self._logs[log][0]

    def _afresh(self) -> Path:
        self._trained = None
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        return self.folder / "model"

    def _run(self, case: Case) -> Path:
        if self._trained != case:
            self.train(case)
        return self.folder / "model" / "run"

    def _bundle(self, case: Case) -> Path:
        bundle = self._run(case).with_name("bundle")
        if not bundle.exists():
            self.export(case)
        return bundle
