"""What may be asked, and the limits on it: the same over HTTP, in a file and in Python."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, TypeVar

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
from recsys.errors import UserError, suggest

MAX_BODY = 32 << 20  # bytes
MAX_CANDIDATES = 10_000
MAX_SUPPLIED = min(200_000, MAX_HISTORY)  # events in a request's own history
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


Id = Annotated[str, PlainValidator(_id, json_schema_input_type=str | int)]
Fields = Annotated[dict[str, Any], Field(max_length=MAX_FIELDS)]


class Event(BaseModel):
    """Further fields, such as `label` and `outcome_time`, are read as the log's columns were."""

    model_config = ConfigDict(extra="allow")
    user_id: Id
    item_id: Id
    timestamp: Any = Field(examples=[1700000000])
    event_id: Id | None = None


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class UserRequest(Request):
    user_id: Id | None = Field(None, description="May be left out if `history` is given.")
    timestamp: Any = Field(
        None, description="Only events strictly before it count. Default: now.", examples=[None]
    )
    history: Annotated[list[Fields], Field(max_length=MAX_SUPPLIED)] | None = Field(
        None, description="Events to use instead of the stored ones.", examples=[None]
    )
    context: Fields = Field(
        default_factory=dict,
        description="Context features: a value, or a list with one for each candidate.",
        examples=[{}],
    )
    explain: StrictBool = False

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

    @field_validator("events")
    @classmethod
    def _narrow(cls, events: list[Event]) -> list[Event]:
        if len(set().union(*(event.model_extra or () for event in events))) > MAX_FIELDS:
            raise ValueError(f"at most {MAX_FIELDS} different fields")
        return events


R = TypeVar("R", bound=Request)


def parse(kind: type[R], given: R | Mapping[str, Any] | bytes | str) -> R:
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
        return kind.model_validate(given)
    except ValidationError as error:
        mistakes = error.errors(include_url=False, include_input=False)[:5]
        raise UserError("; ".join(_describe(kind, mistake) for mistake in mistakes)) from None


def _describe(kind: type[Request], mistake: Mapping[str, Any]) -> str:
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:80]}" for p in mistake["loc"])[1:]
    if mistake["type"] == "extra_forbidden":
        return f"{place}: unknown field; {suggest(place, kind.model_fields)}"
    if mistake["type"] == "too_long":
        return f"{place}: the limit is {mistake['ctx']['max_length']:,}"
    if mistake["type"] == "missing":
        return f"{place}: required"
    return f"{place}: {mistake['msg'].removeprefix('Value error, ')}"
