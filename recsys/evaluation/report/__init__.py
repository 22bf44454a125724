"""A comparison's results as files: JSON, figures, and one page that needs nothing else."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from recsys.evaluation import diagnostics
from recsys.evaluation.bootstrap import RESAMPLES
from recsys.evaluation.report import drawing, figures
from recsys.evaluation.standings import title


def write(results: dict[str, Any], folder: Path) -> None:
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2, allow_nan=False))
    inline = {}
    for name, draw in figures.ALL.items():
        file = folder / "figures" / f"{name}.svg"
        if svg := drawing.svg(draw, results):
            file.write_text(svg, encoding="utf-8")
            inline[name] = Markup(svg[svg.index("<svg") :])  # matplotlib has escaped its text
        else:
            file.unlink(missing_ok=True)

    pages = Environment(
        loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters |= {"metric": title, "number": _number}
    page = pages.get_template("page.html.j2").render(
        results,
        figures=inline,
        colour=drawing.colour,
        drawn=len(drawing.COLOURS),
        resamples=RESAMPLES,
        top=diagnostics.TOP,
        candidates=diagnostics.CANDIDATES,
    )
    (folder / "report.html").write_text(page, encoding="utf-8")


def _number(value: float | None, form: str = ".4f") -> str:
    return "–" if value is None else format(value, form).replace("-", "−")
