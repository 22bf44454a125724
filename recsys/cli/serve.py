import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import recsys
from recsys.errors import UserError
from recsys.folders import require, require_run

Bundle = Annotated[Path, Argument(help="A bundle made by `export`.")]
Explain = Annotated[bool, Option("--explain", help="Add the past events that weighed most.")]
_TABLES = "Rows in a table"


def export(
    run: Annotated[Path, Argument(help="A run's folder.")],
    out: Annotated[Path, Option(help="The bundle's folder.")],
    int8: Annotated[bool, Option("--int8", help="Quantise the tables; report the cost.")] = False,
    newest: Annotated[
        bool, Option("--newest", help="With all that was appended to the dataset since the run.")
    ] = False,
    data: Annotated[Path | None, Option(help="The run's dataset, if it has moved.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the bundle.")] = False,
) -> None:
    """Turn a run's best checkpoint into a self-contained bundle."""
    require_run(run, data)
    print(json.dumps(recsys.export(run, out, int8, newest=newest, data=data, overwrite=overwrite)))


def score(
    bundle: Bundle,
    requests: Annotated[
        str,
        Argument(
            help="JSON Lines, a request a line (- is standard input); "
            "or a CSV or Parquet table of user_id, item_id and timestamp."
        ),
    ],
    explain: Explain = False,
    out: Annotated[
        Path | None, Option(help="A Parquet file for the scores.", rich_help_panel=_TABLES)
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace that file.", rich_help_panel=_TABLES)
    ] = False,
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", rich_help_panel=_TABLES)
    ] = None,
    header: Annotated[str | None, Option(metavar="A,B,C", rich_help_panel=_TABLES)] = None,
    separator: Annotated[str | None, Option(rich_help_panel=_TABLES)] = None,
    encoding: Annotated[str | None, Option(rich_help_panel=_TABLES)] = None,
    time_unit: Annotated[str | None, Option(metavar="s|ms|us|ns", rich_help_panel=_TABLES)] = None,
    date_order: Annotated[str | None, Option(metavar="dmy|mdy", rich_help_panel=_TABLES)] = None,
    time_format: Annotated[str | None, Option(metavar="STRFTIME", rich_help_panel=_TABLES)] = None,
    timezone: Annotated[str | None, Option(metavar="ZONE", rich_help_panel=_TABLES)] = None,
) -> None:
    """Score requests or rows: one JSON line out for each one in."""
    require(bundle, "bundle")
    score_table = recsys.score  # the quickest way to load it all
    from recsys.serving import offline

    reading = {"columns": column, "header": header, "separator": separator, "encoding": encoding}
    reading |= {"time_unit": time_unit, "date_order": date_order}
    reading |= {"time_format": time_format, "timezone": timezone}
    if not (out or any(reading.values()) or offline.is_table(requests)):
        scorer = recsys.Scorer(bundle)
        _print(offline.answers(scorer, offline.ScoreRequest, requests, {"explain": explain}))
        return
    scores = score_table(bundle, requests, explain, out=out, overwrite=overwrite, **reading)
    for part in () if out else scores.iter_slices():
        print(part.write_ndjson(), end="")


def recommend(
    bundle: Bundle,
    requests: Annotated[
        str | None, Argument(help="JSON Lines, a request a line; - is standard input.")
    ] = None,
    user: Annotated[list[str] | None, Option(help="A user's id, instead of a file.")] = None,
    k: Annotated[int, Option("-k", "--k", help="How many items.")] = 10,
    exclude_seen: Annotated[
        bool, Option("--exclude-seen", help="Leave out the items in the history.")
    ] = False,
    explain: Explain = False,
) -> None:
    """Give each user's best items from the whole catalogue, a JSON line each."""
    if bool(requests) == bool(user):
        raise UserError("name either a file of requests or --user ID")
    require(bundle, "bundle")
    scorer = recsys.Scorer(bundle)
    from recsys.serving import offline

    asked = requests or [{"user_id": each} for each in user or ()]
    defaults = {"k": k, "exclude_seen": exclude_seen, "explain": explain}
    _print(offline.answers(scorer, offline.RecommendRequest, asked, defaults))


def serve(
    bundle: Bundle,
    host: Annotated[str, Option(help="Beyond loopback, a token is required.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None, Option(envvar="RECSYS_TOKEN", help="What clients send as a Bearer token.")
    ] = None,
    events: Annotated[
        Path | None, Option(help="The event log's folder.", show_default="BUNDLE.events")
    ] = None,
    cache_mb: Annotated[int, Option(min=0, help="Memory for cached users.")] = 1024,
    max_pending: Annotated[int, Option(min=1, help="Requests queued before a 503.")] = 64,
    copy: Annotated[
        bool, Option(help="Serve from a private copy, so that the bundle may be written over.")
    ] = True,
) -> None:
    """Serve a bundle over HTTP, and take up a new one when it appears at the same path."""
    require(bundle, "bundle")
    limits = {"cache_mb": cache_mb, "max_pending": max_pending}
    recsys.serve(bundle, host, port, token=token, events=events, copy=copy, **limits)


def _print(answers: Iterable[Any]) -> None:
    for answer in answers:
        print(json.dumps(answer), flush=True)
