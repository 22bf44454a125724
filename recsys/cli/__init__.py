"""The command line: parse, call, print. Commands import what they need, so that help is quick."""

import atexit
import os
import sys
from contextlib import suppress

import typer

from recsys.cli import cluster, compare, data, evaluate, ranks, serve, train
from recsys.errors import UserError

app = typer.Typer(
    help="Rank items from a user's whole history.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    data.generate,
    data.prepare,
    data.inspect,
    train.train,
    evaluate.evaluate,
    compare.compare,
    cluster.cluster,
    ranks.plan,
    ranks.accept,
    serve.export,
    serve.score,
    serve.recommend,
    serve.serve,
):
    app.command()(command)


def main() -> None:
    """The program: `run`, and then a quick end."""
    try:
        run()
    except SystemExit as end:
        if isinstance(end.code, int):
            atexit.register(_leave, end.code)
        raise


def run() -> None:
    try:
        app(prog_name="recsys")
    except (UserError, OSError) as error:  # an OSError names its cause and its file
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _leave(code: int) -> None:
    """Run the other exit handlers, but skip the second or two in which Python takes torch apart."""
    atexit.unregister(_leave)
    atexit._run_exitfuncs()
    with suppress(OSError):  # Python's own exit then reports the output that was lost
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(code)
