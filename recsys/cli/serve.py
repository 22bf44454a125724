import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Bundle = Annotated[Path, Argument(help="A bundle made by `export`.")]


def export(
    run: Annotated[Path, Argument(help="A run's folder.")],
    out: Annotated[Path, Option(help="The bundle's folder.")],
    data: Annotated[Path | None, Option(help="The run's dataset, if it has moved.")] = None,
) -> None:
    """Turn a run's best checkpoint into a self-contained bundle."""
    from recsys.training.export import export

    print(json.dumps(export(run, out, data=data)))


def score(
    bundle: Bundle,
    requests: Annotated[str, Argument(help="JSON Lines, a request a line; - is standard input.")],
) -> None:
    """Score requests: one JSON line out for each line in."""
    from recsys.serving.offline import score

    for answer in score(bundle, requests):
        print(json.dumps(answer))
