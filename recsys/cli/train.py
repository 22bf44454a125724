import json
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import recsys
from recsys.folders import has_ended, require, taken


def train(
    config: Annotated[str, Argument(help="A preset's name or a YAML file.")],
    data: Annotated[Path, Option(help="A dataset made by `prepare`.")],
    out: Annotated[Path, Option(help="The run's folder.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    init: Annotated[
        Path | None, Option(help="Start from this run, and train on what came after its rows.")
    ] = None,
    to_end: Annotated[
        bool, Option("--to-end", help="Train up to the newest event, and do not validate.")
    ] = False,
) -> None:
    """Train a ranker, keeping the checkpoint that validates best."""
    from recsys.config import load

    settings = load(config, overrides or ())  # before torch loads, so that a slip is told at once
    if "RANK" not in os.environ:  # ranks meet first, so that all learn of a folder that one lacks
        require(data, "dataset")
        may_resume = resume or "RECSYS_JOB_ID" in os.environ  # a job's retry takes up its own run
        if has_ended(folder := out.expanduser()) and not may_resume:
            raise taken(folder)
        if init and not folder.exists():
            require(init, "run")
    rank = os.environ.get("RANK", "0")
    try:
        metrics = recsys.train(settings, data, out, resume=resume, init=init, to_end=to_end)
    except RuntimeError as error:
        from recsys.training.world import lost_contact

        if not lost_contact(error):
            raise
        print(
            f"error: rank {rank} lost contact with another rank. The last checkpoint stands, and "
            f"--resume goes on from it. The cause: {str(error).splitlines()[0]}",
            file=sys.stderr,
        )
        raise Exit(1) from None  # not 2: another try may well succeed
    if rank == "0":
        valid = {key: v for key, v in metrics["valid"].items() if not isinstance(v, list | dict)}
        print(json.dumps({"train": metrics["train"], "valid": valid}))
