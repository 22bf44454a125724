"""Time every operation, beside a peer or the machine's limit. docs/speed.md explains the tables.

Each result is added to OUT/results.jsonl as it comes, so a section can be run again alone.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.suite import commands, growth, markdown, sweeps, targets
from benchmarks.suite.bench import Bench
from benchmarks.suite.jobs import Jobs
from recsys import config

DEFAULT = {
    "machine": targets.machine,
    "targets": targets.targets,
    "start-up": commands.start_up,
    "presets": sweeps.presets,
    "histories": sweeps.histories,
    "long-tails": sweeps.long_tails,
    "catalogues": sweeps.catalogues,
    "shapes": sweeps.shapes,
    "unseen": sweeps.unseen,
    "commands": commands.commands,
    "growth": growth.growth,
}
ON_REQUEST = {
    "next-item": targets.next_item,
    "sharing": targets.sharing,
    "large": sweeps.large,
    "all-commands": commands.all_commands,
}
SECTIONS = DEFAULT | ON_REQUEST
PAGE = Path(__file__).parents[1] / "docs" / "speed.md"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = f"by default {', '.join(DEFAULT)}; on request {', '.join(ON_REQUEST)}"
    add("sections", nargs="*", metavar="SECTION", help=names)
    add("--out", type=Path, default=Path("build/benchmark"), help="for results, and scratch files")
    add("--presets", nargs="+", default=[], choices=config.presets(), metavar="PRESET")
    add("--fuxictr", default=".venv-peer/bin/python", help="a Python with FuxiCTR")
    add("--rectools", default=".venv-rectools/bin/python", help="a Python with RecTools")
    add("--data", type=Path, help="for `unseen`: events.parquet, items.parquet, maybe split.json")
    add("--beauty", type=Path, help="for `next-item`: Amazon Beauty's events.parquet and items")
    add("--resume", action="store_true", help="measure only what has no result yet")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it all runs")
    mode.add_argument("--docs", action="store_true", help=f"only write the results to {PAGE.name}")
    args = parser.parse_intermixed_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}: {names}")
    if "next-item" in args.sections and not (args.beauty or args.docs):
        parser.error("next-item needs --beauty")
    for folder in filter(None, (args.data, args.beauty)):
        if not (folder / "events.parquet").exists():
            parser.error(f"{folder} has no events.parquet")
    return args


def write_docs(results: Path, names: list[str]) -> None:
    """A section that was not run in full keeps its table."""
    from benchmarks.suite import plot  # matplotlib

    page = PAGE.read_text()
    for name in names:
        text = SECTIONS[name](bench := Bench(results))
        if bench.missing:
            print(f"{name} is left as it was: it lacks {bench.missing[0]}", file=sys.stderr)
        else:  # `all-commands` is the table of `commands`, with more rows
            page = markdown.filled(page, name.removeprefix("all-"), text)
    PAGE.write_text(page)
    if figure := plot.svg(Bench(results)):
        PAGE.with_suffix(".svg").write_text(figure)


def main() -> None:
    args = arguments()
    results = args.out / ("smoke.jsonl" if args.smoke else "results.jsonl")
    if args.docs:
        write_docs(results, args.sections or list(SECTIONS))
        return
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out) as scratch:
        given = args.fuxictr, args.rectools, args.data, args.beauty, args.smoke
        bench = Bench(results, Jobs(Path(scratch).resolve(), *given), args.resume, args.presets)
        for name in args.sections or [*DEFAULT, *["next-item"] * bool(args.beauty)]:
            print(f"## {name}\n\n{SECTIONS[name](bench)}\n", flush=True)
    if bench.failed:
        sys.exit("\n".join([f"These failed; {results} says why:", *bench.failed]))


if __name__ == "__main__":
    main()
