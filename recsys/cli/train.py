import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def train(
    config: Annotated[str, Argument(help="A preset's name or a YAML file.")],
    data: Annotated[Path, Option(help="A dataset made by `prepare`.")],
    out: Annotated[Path, Option(help="The run's folder.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
) -> None:
    """Train a ranker, keeping the checkpoint that validates best."""
    import recsys
    from recsys.config import load

    settings = load(config, overrides or ())  # before torch loads, so that a slip is told at once
    metrics = recsys.train(settings, data, out, resume=resume)
    if os.environ.get("RANK", "0") == "0":
        valid = {key: v for key, v in metrics["valid"].items() if not isinstance(v, list | dict)}
        print(json.dumps({"train": metrics["train"], "valid": valid}))
