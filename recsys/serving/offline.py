"""`recsys score` and `recsys recommend`: files of requests, answered without a server."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from recsys.serving.scorer import Scorer


def score(bundle: str | Path, requests: str | Path | Iterable[Mapping[str, Any]]) -> list[Any]:
    scorer = Scorer(bundle)
    if isinstance(requests, str | Path):
        path = "/dev/stdin" if str(requests) == "-" else requests
        lines = Path(path).read_text("utf-8-sig").split("\n")
        return [scorer.score(line) for line in lines if line.strip()]
    return [scorer.score(request) for request in requests]
