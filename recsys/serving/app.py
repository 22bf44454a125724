"""The HTTP routes."""

import codecs
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema
from pydantic_core import to_json

from recsys.errors import UserError
from recsys.serving.guard import Lane, authorise
from recsys.serving.requests import EventsRequest, RecommendRequest, ScoreRequest
from recsys.serving.service import Service

WATCH_EVERY = 1.0  # seconds between looks for a new bundle
_SCHEMAS = "#/components/schemas/{model}"
_REFUSALS = {
    401: "The token is missing or wrong",
    403: "A page from elsewhere, and the server has no token",
    408: "The body came too slowly",
    413: "The body is too large",
    422: "Malformed, or past a limit",
    503: "Overloaded, or the event log cannot be written",
}


class Refusal(BaseModel):
    detail: str


class Scores(BaseModel):
    scores: list[float]
    tasks: dict[str, list[float]] | None = Field(None, description="The further labels' scores.")
    explanations: list[dict[str, Any]] | None = Field(None, description="By candidate and tower.")
    unknown: dict[str, int] | None = Field(None, description="Counts of what was not known.")


class Recommendations(Scores):
    items: list[str | int]


class Receipt(BaseModel):
    accepted: int
    repeated: int = Field(description="Retries, and versions older than the one held.")


class Status(BaseModel):
    status: str = "ok"
    version: str


def create_app(service: Service, token: str | None = None, max_pending: int = 64) -> FastAPI:
    """The service is closed when the app shuts down."""
    scoring, writing, loading = (Lane(name, max_pending) for name in ("score", "write", "load"))
    metrics = service.metrics
    metrics.in_flight.set_function(lambda: len(scoring) + len(writing))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        watcher = threading.Thread(target=service.watch, args=(stop, WATCH_EVERY), daemon=True)
        watcher.start()
        yield
        stop.set()
        watcher.join()
        for lane in (scoring, writing, loading):
            lane.close()
        service.log.close()

    app = FastAPI(title="recsys", version="1", lifespan=lifespan, redoc_url=None)

    def route(
        name: str, lane: Lane, takes: type[BaseModel] | None, gives: type[BaseModel]
    ) -> Callable[[Callable[[bytes], tuple[str, Any]]], None]:
        """Bodies are parsed in the lane's thread, so a large one holds up no other route."""

        def register(work: Callable[[bytes], tuple[str, Any]]) -> None:
            def respond(body: bytes) -> Response:
                version, answer = work(body.removeprefix(codecs.BOM_UTF8))
                return Response(
                    to_json(answer), 200, {"X-Model-Version": version}, "application/json"
                )

            async def endpoint(request: Request) -> Response:
                began = time.perf_counter()
                try:
                    authorise(request, token)
                    response = await lane.run(request, respond)
                except UserError as error:
                    response = JSONResponse({"detail": str(error)}, 422)
                except HTTPException as error:
                    response = JSONResponse(
                        {"detail": error.detail}, error.status_code, error.headers
                    )
                metrics.requests.labels(name, response.status_code).inc()
                metrics.latency.labels(name).observe(time.perf_counter() - began)
                return response

            app.post(
                f"/v1/{name}",
                name=name,
                description=work.__doc__,
                response_model=gives,
                responses={c: {"model": Refusal, "description": t} for c, t in _REFUSALS.items()},
                openapi_extra=_operation(takes, bool(token)),
            )(endpoint)

        return register

    @route("score", scoring, ScoreRequest, Scores)
    def score(body: bytes) -> tuple[str, Any]:
        """Score candidates for a stored or a supplied history."""
        scorer = service.scorer
        return scorer.version, scorer.score(body)

    @route("recommend", scoring, RecommendRequest, Recommendations)
    def recommend(body: bytes) -> tuple[str, Any]:
        """A user's best items from the whole catalogue."""
        scorer = service.scorer
        return scorer.version, scorer.recommend(body)

    @route("events", writing, EventsRequest, Receipt)
    def events(body: bytes) -> tuple[str, Any]:
        """Add events, all or none. Once this answers, they are on disk and count."""
        try:
            return service.scorer.version, service.post(body)
        except OSError as error:
            raise HTTPException(503, f"the event log cannot be written: {error.strerror}") from None

    @route("reload", loading, None, Status)
    def reload(_: bytes) -> tuple[str, Any]:
        """Swap in the bundle now at the server's path, without waiting for it to be noticed."""
        try:
            service.reload()
        except OSError as error:
            raise UserError(f"the bundle cannot be opened: {error}") from None
        version = service.scorer.version
        return version, Status(version=version)

    @app.get("/health")
    async def health() -> Status:
        return Status(version=service.scorer.version)

    @app.get("/metrics", response_class=Response, openapi_extra=_operation(None, bool(token)))
    async def prometheus(request: Request) -> Response:
        authorise(request, token)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    bodies: list[Any] = [(m, "validation") for m in (ScoreRequest, RecommendRequest, EventsRequest)]
    components = app.openapi()["components"]
    components["schemas"] |= models_json_schema(bodies, ref_template=_SCHEMAS)[1]["$defs"]
    if token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app


def _operation(takes: type[BaseModel] | None, secured: bool) -> dict[str, Any]:
    extra: dict[str, Any] = {"security": [{"token": []}]} if secured else {}
    if takes:
        schema = {"$ref": _SCHEMAS.format(model=takes.__name__)}
        extra["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": schema}},
        }
    return extra
