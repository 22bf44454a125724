import json
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

import recsys
from recsys.errors import UserError
from recsys.folders import require

Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _count(text: str) -> int:
    try:
        return int(float(text.replace(",", "")))
    except (ValueError, OverflowError):
        raise BadParameter(f"'{text}' is not a number such as 5000000 or 1e9") from None


def plan(
    config: Annotated[str, Argument(help="A preset's name or a YAML file.")],
    data: Annotated[Path, Option(help="The dataset whose lookups are counted.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...")] = None,
    nodes: int = 1,
    gpus: Annotated[int, Option(help="On each node.")] = 8,
    items: Annotated[
        int | None, Option(parser=_count, metavar="N", help="Plan for this many, such as 1e9.")
    ] = None,
    users: Annotated[int | None, Option(parser=_count, metavar="N", help="Likewise.")] = None,
    as_json: Json = False,
) -> None:
    """Show where the tables would lie on a cluster, and each rank's memory and traffic."""
    from recsys.config import load

    settings = load(config, overrides or ())
    require(data, "dataset")
    found = recsys.plan(settings, data, nodes=nodes, gpus=gpus, items=items, users=users)
    if as_json:
        print(json.dumps(found))
    else:
        _show(found)
    if found["problem"]:
        raise UserError(found["problem"])


def _show(found: dict[str, Any]) -> None:
    from rich import print as show
    from rich.filesize import decimal
    from rich.table import Table

    tables = Table("table", "rows", "width", "size", "split", "ranks", "ids a step", box=None)
    for t in found["tables"]:
        size = f"{t['rows']:,}", str(t["width"]), decimal(t["bytes"])
        tables.add_row(
            t["table"], *size, t["split"], _span(t["ranks"]), f"{t['lookups_per_rank']:,}"
        )
    ranks = Table("ranks", "tables", "memory", "sent a step", box=None)
    lines = [tuple(decimal(n) for n in rank.values()) for rank in found["ranks"]]
    for line, alike in groupby(range(len(lines)), lines.__getitem__):
        ranks.add_row(_span(list(alike)), *line)
    show(tables, "", ranks, "")
    verdict = "It does not fit" if found["problem"] else "It fits"
    print(
        f"{verdict} in {decimal(found['device_bytes'])} a GPU, the towers' activations aside. "
        f"A rank scores {found['rows_per_rank']:,g} rows a step."
    )


def _span(ranks: list[int]) -> str:
    unbroken = len(ranks) > 1 and ranks[-1] - ranks[0] == len(ranks) - 1
    return f"{ranks[0]}-{ranks[-1]}" if unbroken else ",".join(map(str, ranks))


def accept(
    ranks: Annotated[int | None, Option(help="By default one a GPU, or two on CPUs.")] = None,
    as_json: Json = False,
) -> None:
    """Check that this machine's devices train, resume and export as one process does."""
    report = recsys.accept(ranks)
    if as_json:
        print(json.dumps(report))
    else:
        print(f"{report['ranks'][0]['backend']}:", *(rank["device"] for rank in report["ranks"]))
        for check in report["checks"]:
            figures = f"off by {check['difference']:.1e}, limit {check['limit']:.0e}"
            print(f"{'ok    ' if check['passed'] else 'FAILED'} {check['check']} ({figures})")
    if not report["passed"]:
        raise Exit(1)
