"""Figures as text, and tables of them. A figure that is missing shows as a dash."""

import math
import re
from collections.abc import Iterable, Mapping

from benchmarks.suite.bench import Result

MISSING = "–"


def number(value: float, unit: str = "") -> str:
    """To three significant digits."""
    if math.isnan(value):
        return MISSING
    rounded = float(f"{value:.3g}")
    return (f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}") + unit


def duration(seconds: float) -> str:
    return number(seconds * 1000, " ms") if seconds < 0.9995 else number(seconds, " s")


def ratio(value: float) -> str:
    return number(value, "x")


def gigabytes(*results: Result) -> str:
    """The largest peak among them."""
    peaks = [result["peak_gb"] for result in results if "peak_gb" in result]
    return f"{max(peaks):.1f}" if peaks else MISSING


def timed(result: Result) -> str:
    """With the machine's limit in brackets."""
    return _beside(result, duration(result["seconds"]), duration(result["limit_s"]))


def rate(result: Result) -> str:
    """The same, as rows a second."""
    return _beside(result, number(1 / result["seconds"]), number(1 / result["limit_s"]))


def _beside(result: Result, ours: str, limit: str) -> str:
    return "failed" if "error" in result else ours if limit == MISSING else f"{ours} ({limit})"


def table(rows: Iterable[Mapping[str, str]]) -> str:
    """Rows are cells by column. One may lack a column that another has."""
    rows = list(rows)
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def filled(page: str, name: str, text: str) -> str:
    """The page, with the text between `<!-- name -->` and `<!-- /name -->`."""
    pattern = re.compile(f"(<!-- {name} -->\n).*(<!-- /{name} -->)", re.DOTALL)
    if not pattern.search(page):
        raise ValueError(f"the page has no place for {name}")
    return pattern.sub(lambda found: f"{found[1]}\n{text}\n\n{found[2]}", page)
