"""What the figures share: a style, colours by rank, and the way to SVG."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from recsys.evaluation.standings import Json

COLOURS = ("#0b62d6", "#e8710a", "#12925f", "#c2377c", "#7b52d1", "#1a9fb5", "#a88400", "#8a4b2d")
INK, GREY, FAINT = "#1d2433", "#8791a3", "#e6e9ef"
_WIDTH = 10  # inches
_STYLE: dict[str, Any] = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # a name may hold dollar signs
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "lines.markersize": 4.5,
}


def svg(draw: Callable[[Json], Figure | None], results: Json) -> str | None:
    """None where the results have nothing for this figure."""
    salt = {"svg.hashsalt": draw.__name__}  # ids that repeat from run to run, but not in a page
    with style.context(["default", _STYLE | salt]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw it
        if (figure := draw(results)) is None:
            return None
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
        )
    return text.getvalue()


def canvas(height: float) -> Figure:
    return Figure((_WIDTH, height), layout="constrained")


def colour(rank: int) -> str:
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def leaders(results: Json) -> list[tuple[Json, str]]:
    """The best models and their colours: more lines than that cannot be told apart."""
    return list(zip(results["models"], COLOURS, strict=False))


def fitted(name: str, width: int = 34) -> str:
    return textwrap.fill(name, width, max_lines=2, placeholder="…", break_on_hyphens=False)


def legend(figure: Figure, named: Sequence[tuple[str, str]]) -> None:
    """Of (name, colour) pairs."""
    marks = [Line2D([], [], color=shade, marker="o", linestyle="", ms=7) for _, shade in named]
    labels = [fitted(name, 28) for name, _ in named]
    figure.legend(marks, labels, loc="outside right upper", handletextpad=0.2)


def log_x(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.dataLim.intervalx
    axes.set_xlim(low / 1.6, high * 1.6)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.xaxis.set_minor_locator(NullLocator())
