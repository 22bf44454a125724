"""The figure: speed against the length of the history, beside FuxiCTR's."""

import math

from matplotlib.figure import Figure

from benchmarks.suite.bench import Bench
from benchmarks.suite.cases import PEERS, Peer
from benchmarks.suite.sweeps import LENGTHS, at_length
from recsys.evaluation.report import drawing

_PANELS = {
    "train": ("training rows a second", lambda seconds: 1 / seconds),
    "score": ("milliseconds to score 500 candidates", lambda seconds: 1000 * seconds),
}


def by_length(bench: Bench) -> Figure | None:
    """Of whatever has been measured."""
    figure, lengths, named = drawing.canvas(3.8), LENGTHS["twin"], {}
    for axes, (job, (title, value)) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for preset, colour in zip([*LENGTHS, "sim-soft"], drawing.COLOURS, strict=False):
            lines = {(preset, "o-"): [bench(job, at_length(preset, n)) for n in lengths]}
            if peer := PEERS.get(preset):
                theirs = [bench("peer", job, Peer(peer, n)) for n in lengths]
                lines[f"FuxiCTR's {peer}", "s--"] = theirs
            for (name, style), results in lines.items():
                points = [(n, value(r["seconds"])) for n, r in zip(lengths, results, strict=True)]
                if points := [point for point in points if not math.isnan(point[1])]:
                    (named[name],) = axes.plot(*zip(*points, strict=True), style, color=colour)
        if not axes.lines:
            return None
        drawing.log_x(axes)
        axes.set_xticks(lengths, ["10", "10²", "10³", "10⁴", "10⁵", "10⁶"])
        axes.set(title=title, xlabel="events of history", yscale="log")
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    figure.legend(named.values(), named, loc="outside right upper")
    return figure


def svg(bench: Bench) -> str | None:
    return drawing.svg(by_length, bench)
