"""The command line: parse, call, print. Commands import what they need, so that help is quick."""

import sys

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
    try:
        app(prog_name="recsys")
    except (UserError, OSError) as error:  # an OSError names its cause and its file
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
