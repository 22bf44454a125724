"""`recsys score` and `recsys recommend`: files of requests or rows, answered without a server."""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from recsys.data.codec.rules import REQUIRED
from recsys.data.ingest.options import Options, flag
from recsys.data.ingest.reading import ROW, read_events
from recsys.data.ingest.sources import DELIMITED, PARQUET, suffix_of
from recsys.errors import UserError
from recsys.serving.requests import Asked, RecommendRequest, ScoreRequest, parse
from recsys.serving.scorer import Answer, Scorer

_TOGETHER = 1 << 14  # about the most candidates of requests that share batches


def score(
    bundle: str | Path | Scorer,
    requests: Any,
    explain: bool = False,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> Any:
    """An answer for one request, or a list for many (a list, or a JSON Lines file).

    Rows of user, item and time (a frame, or a CSV or Parquet file) come back as a Polars frame
    with a `score` column, also written to `out`. `reading` is `prepare`'s options for the file.
    """
    table, out = is_table(requests), out and Path(out).expanduser()
    if table and explain:
        raise UserError("--explain is for requests in JSON, not for a table of rows")
    if not table and (given := Options.of(reading).model_fields_set):
        raise UserError(f"{flag(min(given))} is for a table of rows, not for requests in JSON")
    if out and not (table and suffix_of(Path(out)) in PARQUET):
        raise UserError("--out is a .parquet file, for the scores of a table of rows")
    if out and Path(out).exists() and not overwrite:
        raise UserError(f"{out} exists: choose another file, or pass --overwrite")
    scorer = bundle if isinstance(bundle, Scorer) else Scorer(bundle)
    if not table:
        return _collect(scorer, ScoreRequest, requests, {"explain": explain})
    scores = score_table(scorer, requests, reading)
    if out:
        draft = Path(out).with_name(f".{Path(out).name}.partial")
        scores.write_parquet(draft, mkdir=True)
        draft.replace(out)
    return scores


def recommend(
    bundle: str | Path | Scorer,
    requests: Any,
    k: int = 10,
    exclude_seen: bool = False,
    explain: bool = False,
) -> Any:
    """An answer for one request, or a list for many. A request's own settings come first."""
    scorer = bundle if isinstance(bundle, Scorer) else Scorer(bundle)
    defaults = {"k": k, "exclude_seen": exclude_seen, "explain": explain}
    return _collect(scorer, RecommendRequest, requests, defaults)


def is_table(given: Any) -> bool:
    if isinstance(given, str | Path):
        return suffix_of(Path(given)) in (*PARQUET, *DELIMITED)
    return isinstance(given, pl.LazyFrame) or hasattr(given, "columns")


def answers(
    scorer: Scorer,
    kind: type[ScoreRequest] | type[RecommendRequest],
    requests: str | Path | Iterable[Any],
    defaults: Mapping[str, Any],
) -> Iterator[Answer]:
    """In order, up to the first mistake. Requests in a file or a list share batches.

    From a pipe each is answered as it comes, so that another program can hold a conversation.
    """
    if isinstance(requests, str | Path):
        placed = _lines(requests)
        at_hand = str(requests) != "-" and Path(requests).expanduser().is_file()
    else:
        placed = ((f"request {i}", request) for i, request in enumerate(requests))
        at_hand = isinstance(requests, Sequence)
    waiting: list[tuple[str, Any]] = []
    size = 0

    def flush() -> Iterator[Answer]:
        nonlocal waiting, size
        taken, waiting, size = waiting, [], 0
        if len(taken) > 1:
            with suppress(UserError):  # one by one, the mistake is met in its place
                yield from scorer.score_together([request for _, request in taken])
                return
        for place, request in taken:
            with _placed(place):
                yield scorer.score(request)

    try:
        for place, given in placed:
            with _placed(place):
                request: Any = parse(kind, given, defaults)
            if at_hand and kind is ScoreRequest and request.history is None and not request.explain:
                waiting.append((place, request))
                if (size := size + 1 + len(request.candidates)) >= _TOGETHER:
                    yield from flush()
                continue
            yield from flush()
            with _placed(place):
                yield scorer.score(request) if kind is ScoreRequest else scorer.recommend(request)
    except UserError:
        yield from flush()
        raise
    yield from flush()


def score_table(scorer: Scorer, rows: Any, reading: Mapping[str, Any]) -> pl.DataFrame:
    """`user_id`, `item_id` and `timestamp` as they were given, then each label's score."""
    bundle, options = scorer.bundle, Options.of(reading)
    dataset, rules = bundle.dataset, bundle.dataset.codec.rules
    rules = rules.model_copy(update={"clock": options.clock(rules.clock)})
    codec = replace(dataset.codec, rules=rules)
    columns = dataset.meta.settings.get("columns", {}) | options.columns
    raw, reader = read_events(rows, options.model_copy(update={"columns": columns}))
    clean, faults = codec.rules.clean(raw.select(REQUIRED))
    for fault in sorted(faults, key=lambda fault: fault.first):
        raise UserError(f"{reader.place(raw[ROW][fault.first])}: {fault.message}")
    if rules.clock.unit and (first := clean["timestamp"].arg_min()) is not None:
        with _placed(reader.place(raw[ROW][first])):
            codec.time(raw["timestamp"][first])  # refused if it is in a coarser unit
    if missing := bundle.context - {*raw.columns, *bundle.item_context}:
        raise UserError(f"the rows have no column {min(missing)!r}, which the model reads")
    context = {name: codec.feature(name, raw[name]) for name in bundle.context & {*raw.columns}}
    asked = Asked(clean["timestamp"].to_numpy(), codec.items.encode(clean["item_id"]), context)
    scores = scorer.score_rows(clean["user_id"], asked)
    names = ["score", *(f"{label}_score" for label in bundle.model.inputs.labels[1:])]
    return raw.select(REQUIRED).with_columns(
        **dict(zip(names, np.ascontiguousarray(scores.T), strict=False)),
        known_user=codec.users.encode(clean["user_id"]) != 0,
        known_item=asked.item != 0,
    )


def _collect(scorer: Scorer, kind: Any, requests: Any, defaults: Mapping[str, Any]) -> Any:
    if isinstance(requests, Mapping):
        return next(answers(scorer, kind, [requests], defaults))
    return list(answers(scorer, kind, requests, defaults))


@contextmanager
def _placed(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _lines(path: str | Path) -> Iterator[tuple[str, Any]]:
    piped = str(path) == "-"
    name = "standard input" if piped else str(path)
    with nullcontext(sys.stdin.buffer) if piped else Path(path).expanduser().open("rb") as file:
        text = io.TextIOWrapper(file, "utf-8-sig")
        try:
            for number, line in enumerate(text, 1):
                if line.strip() in ("{", "["):
                    raise UserError(f"{name}, line {number}: write each request on one line")
                if line.strip():
                    yield f"{name}, line {number}", line
        except UnicodeError:
            raise UserError(f"{name} is not UTF-8 text: save it as UTF-8") from None
        finally:
            text.detach()
