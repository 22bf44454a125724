import json
import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import recsys
from recsys.folders import require_run


def cluster(
    run: Annotated[Path, Argument(help="The folder of a twin-v2 run.")],
    split: Annotated[
        Literal["adaptive", "binary", "balanced"] | None,
        Option(help="Try this rule instead of the run's own."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of text.")] = False,
    data: Annotated[Path | None, Option(help="The run's dataset, if it has moved.")] = None,
) -> None:
    """Cluster the histories with a run's best checkpoint, and report on the clusters."""
    require_run(run, data)
    reports = recsys.cluster(run, split, data=data)
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(reports))
        return
    for tower, report in reports.items():
        if not report["clusters"]:
            print(f"{tower}: no history has `block` + `newest` events, so none is clustered")
            continue
        print(_REPORT.format(tower=tower, **report))


_REPORT = """\
{tower} ({split} splits)
  clustered        {clustered_events:,} of {events:,} events, of {users:,} users
  clusters         {clusters:,}
  compression      {compression:.1f}x
  similarity       {similarity:.3f} (mean cosine between an event and its centroid)
  largest cluster  {largest}
  seconds          {seconds:.2f}"""
