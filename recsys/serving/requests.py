"""What may be asked, and the limits on it: the same over HTTP, in a file and in Python."""

import uuid
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from numbers import Integral
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    ValidationError,
    field_validator,
)
from pydantic_core import from_json

from recsys.config import MAX_HISTORY
from recsys.data.codec.rules import REQUIRED
from recsys.data.codec.values import column_name
from recsys.data.ingest.formats import format_named
from recsys.data.store import Array
from recsys.errors import UserError, suggest

MAX_BODY = 32 << 20  # bytes
MAX_CANDIDATES = 10_000
MAX_SUPPLIED = MAX_HISTORY  # events in a request's own history
MAX_EVENTS = 10_000  # posted at once
MAX_RECOMMENDED = 1_000
MAX_FIELDS = 256  # of an event or a context
MAX_ID = 4_096  # characters


def _id(value: object) -> str:
    """An id is its text, as in a log: 7 and 7.0 are "7", and "007" is not."""
    if type(value) is not str:
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        if isinstance(value, bool) or not (whole or isinstance(value, str | Integral)):
            raise ValueError("an id is a text or an exact integer")
        value = str(int(value) if isinstance(value, float) else value)
    if not 0 < len(value) <= MAX_ID:
        raise ValueError(f"an id has from 1 to {MAX_ID:,} characters")
    return value


_Text = Annotated[str, Field(min_length=1, max_length=MAX_ID)]
Id = Annotated[str, PlainValidator(_id, json_schema_input_type=_Text | int)]
# The dataset's own clock reads it.
Time = Annotated[Any, PlainValidator(lambda time: time, json_schema_input_type=float | datetime)]
Fields = Annotated[dict[str, Any], Field(max_length=MAX_FIELDS)]


class Event(BaseModel):
    """Further fields, such as `label` and `outcome_time`, are read as the log's columns were."""

    model_config = ConfigDict(extra="allow")
    user_id: Id
    item_id: Id
    timestamp: Time = Field(examples=[1700000000])
    event_id: Id | None = None


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class UserRequest(Request):
    user_id: Id | None = Field(None, description="May be left out if `history` is given.")
    timestamp: Time | None = Field(
        None, description="Only events strictly before it count. Default: now.", examples=[None]
    )
    history: Annotated[list[Fields], Field(max_length=MAX_SUPPLIED, fail_fast=True)] | None = Field(
        None, description="Events to use instead of the stored ones.", examples=[None]
    )
    context: Fields = Field(
        default_factory=dict,
        description="Context features: a value, or a list with one for each candidate.",
        examples=[{}],
    )
    explain: StrictBool = False

    @field_validator("context")
    @classmethod
    def _as_lists(cls, context: dict[str, Any]) -> dict[str, Any]:
        """In Python, a list may be a tuple, an array or a series."""
        return {
            name: list(value)
            if isinstance(value, Collection) and not isinstance(value, str | Mapping)
            else value
            for name, value in context.items()
        }

    def model_post_init(self, _: Any) -> None:
        if self.user_id is None and self.history is None:
            raise UserError("user_id: required, unless a history is given")


class ScoreRequest(UserRequest):
    candidates: list[Id] = Field(max_length=MAX_CANDIDATES, fail_fast=True)


class RecommendRequest(UserRequest):
    k: int = Field(10, ge=1, le=MAX_RECOMMENDED, description="How many items.")
    exclude_seen: StrictBool = Field(False, description="Leave out the items in the history.")


class EventsRequest(Request):
    events: list[Event] = Field(max_length=MAX_EVENTS, fail_fast=True)


@dataclass(frozen=True)
class Asked:
    """Candidates, encoded, each with its time and context."""

    time: Array  # [R] int64
    item: Array  # [R]
    context: Mapping[str, Array]  # event column -> [R]

    def take(self, rows: Array | slice) -> "Asked":
        context = {name: codes[rows] for name, codes in self.context.items()}
        return Asked(self.time[rows], self.item[rows], context)

    def about(self, items: Array) -> "Asked":
        """Other items, at the time and in the context of the first."""
        return replace(self.take(np.zeros(len(items), np.int64)), item=items)


Given = Mapping[str, Any] | bytes | str  # a request, or its JSON
R = TypeVar("R", bound=Request)


def parse(kind: type[R], given: R | Given, defaults: Mapping[str, Any] | None = None) -> R:
    """From JSON text or a mapping. The error names the first few fields at fault."""
    if isinstance(given, kind):
        return given
    if isinstance(given, bytes | str):
        try:
            given = from_json(given, cache_strings="keys")
        except ValueError as error:
            raise UserError(f"the request is not valid JSON: {error}") from None
    if not isinstance(given, Mapping):
        raise UserError(f"a request is a JSON object with {', '.join(kind.model_fields)}")
    try:
        return kind.model_validate({**(defaults or {}), **given})
    except ValidationError as error:
        mistakes = error.errors(include_url=False, include_input=False)[:5]
        raise UserError("; ".join(_describe(kind, mistake) for mistake in mistakes)) from None


def posted_events(request: EventsRequest | Given, settings: Mapping[str, Any]) -> list[dict]:
    """By role, and each with an id, by which a later bundle knows whether it holds the event."""
    given = [dict(event) for event in parse(EventsRequest, request).events]
    for event in given:
        if event["event_id"] is None:
            del event["event_id"]
    events = by_role(given, settings)
    for i, event in enumerate(events):
        key = event.get("event_id")  # not yet checked, if it came by another name
        try:
            event["event_id"] = uuid.uuid4().hex if key is None else _id(key)
        except ValueError as error:
            raise UserError(f"events[{i}].event_id: {error}") from None
    return events


def by_role(events: list[dict[str, Any]], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Fields named as `prepare`, with a dataset's `settings`, names columns."""
    usual = format_named(settings.get("format")).table("events", "").columns
    roles = {name: role for role, name in {**usual, **settings.get("columns", {})}.items()}
    names = {key: column_name(str(key)) for key in set().union(*events)}
    if len(names) > MAX_FIELDS:
        raise UserError(f"events may have at most {MAX_FIELDS} different fields")
    names = {
        key: name if name in REQUIRED else roles.get(name, name) for key, name in names.items()
    }
    if all(key == name for key, name in names.items()):
        return events
    renamed = [{names[key]: value for key, value in event.items()} for event in events]
    for i, (event, now) in enumerate(zip(events, renamed, strict=True)):
        if len(now) < len(event):
            twice = Counter(names[key] for key in event).most_common(1)[0][0]
            raise UserError(f"event {i}: two of its fields are read as {twice!r}")
    return renamed


def _describe(kind: type[Request], mistake: Mapping[str, Any]) -> str:
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:80]}" for p in mistake["loc"])[1:]
    if mistake["type"] == "extra_forbidden":
        return f"{place}: unknown field; {suggest(place, kind.model_fields)}"
    if mistake["type"] == "too_long":
        return f"{place}: the limit is {mistake['ctx']['max_length']:,}"
    if mistake["type"] == "missing":
        return f"{place}: required"
    return f"{place}: {mistake['msg'].removeprefix('Value error, ')}"
