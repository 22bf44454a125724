import json
import math

import pytest

from benchmarks.__main__ import PAGE, SECTIONS
from benchmarks.suite import markdown, targets
from benchmarks.suite.bench import Bench
from benchmarks.suite.cases import Case


class Jobs:
    def __init__(self, seconds):
        self.seconds, self.calls = seconds, 0

    def machine(self):
        return {"flops_per_s": 100, "bytes_per_s": 10, "written_per_s": 1}

    def train(self, case):
        self.calls += 1
        if case.preset == "din":
            raise RuntimeError("out of memory")
        return {"seconds": self.seconds, "flops": 50, "bytes": 20}

    def peer(self, task, peer):
        return {"installed_s": 1000, "kept_s": 400}


def test_a_case_is_measured_once_a_run_and_the_newest_result_counts(tmp_path):
    file = tmp_path / "results.jsonl"
    for seconds in (8, 4):
        bench = Bench(file, jobs := Jobs(seconds))
        bench("train", Case("twin"))
        bench("train", Case("twin", history=10_000))
        assert jobs.calls == 1
    assert markdown.timed(Bench(file)("train", Case("twin"))) == "4 s (2 s)"  # its bytes bound it


def test_a_failure_is_recorded_and_only_it_is_tried_again(tmp_path):
    file = tmp_path / "results.jsonl"
    for resume, calls in ((False, 2), (True, 1)):
        bench = Bench(file, jobs := Jobs(1), resume)
        failed, fine = (bench("train", Case(preset)) for preset in ("din", "twin"))
        assert (jobs.calls, len(bench.failed), fine["seconds"]) == (calls, 1, 1)
    assert math.isnan(failed["seconds"]) and markdown.rate(failed) == "failed"
    assert "out of memory" in json.loads(file.read_text().splitlines()[-1])["error"]


def test_each_ratio_is_held_to_its_target(tmp_path):
    bench = Bench(tmp_path / "results.jsonl", Jobs(4))
    row = targets.trained_beside(bench, Case("twin"), targets.TWIN, 200)
    assert (row["ratio"], row["ratio to that"]) == ("250x", "100x, short")


@pytest.mark.parametrize("name", sorted(SECTIONS.keys() - {"all-commands"}))
def test_the_page_has_a_place_for_each_section(tmp_path, name):
    text = SECTIONS[name](Bench(tmp_path / "none.jsonl"))
    page = markdown.filled(PAGE.read_text(), name, text)
    assert text in page and markdown.filled(page, name, text) == page
