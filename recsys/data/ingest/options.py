"""What a user can tell `prepare`."""

import codecs
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, PositiveInt, ValidationError, field_validator

from recsys.data.codec.times import Clock, Unit
from recsys.data.codec.values import ROLES, column_name
from recsys.data.ingest.formats import format_named
from recsys.data.ingest.report import DIRT
from recsys.errors import UserError, suggest

# An append reads its files as the dataset's first ones were read, unless it is told otherwise.
INHERITED = {"format", "columns", "ignore", "lists", "decimal_comma", "keep_duplicates"}
# These shape the codes, so they hold for every version.
FIXED = {"labels", "categorical", "min_count", "hash_items", "hash_users"}
_KEYS = ("items.item_id", "users.user_id")  # for a file that names its key in its own way


class Options(BaseModel, extra="forbid", frozen=True):
    format: str | None = None
    columns: dict[str, str] = {}  # role -> the name in the files
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    lists: dict[str, str] = {}  # column -> what separates its members, if not |
    labels: tuple[str, ...] = ()

    separator: str | None = None
    header: tuple[str, ...] = ()  # for event files that have none
    encoding: str | None = None
    decimal_comma: bool = False

    time_unit: Unit | None = None
    time_format: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    timezone: str | None = None

    allow: tuple[str, ...] = ()
    keep_duplicates: bool = False

    valid_from: str | None = None
    test_from: str | None = None
    leave_one_out: bool = False

    min_count: PositiveInt | None = None
    hash_items: PositiveInt | None = None
    hash_users: PositiveInt | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Options that are None or empty count as not given."""
        if unknown := given.keys() - cls.model_fields.keys():
            name = min(unknown)
            raise UserError(f"prepare has no option {name!r}; {suggest(name, cls.model_fields)}")
        stated = {name: value for name, value in given.items() if _is_stated(value)}
        try:
            return cls(**stated)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ")
            raise UserError(f"{flag(str(first['loc'][0]))} {first['input']!r}: {reason}") from None

    def clock(self, earlier: Clock) -> Clock:
        given = {
            "unit": self.time_unit,
            "format": self.time_format,
            "date_order": self.date_order,
            "zone": self.timezone,
        }
        return earlier.model_copy(update={key: value for key, value in given.items() if value})

    def role_of(self, name: str) -> str:
        """Other options may call a column as its file does, though it is read as a role."""
        mappings = (self.columns, *(table.columns for table in format_named(self.format).tables))
        return next((role for roles in mappings for role in roles if roles[role] == name), name)

    @field_validator("valid_from", "test_from", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> str:
        return str(value)

    @field_validator("columns", mode="before")
    @classmethod
    def _roles(cls, pairs: Mapping[str, str] | Sequence[str] | str) -> dict[str, str]:
        pairs = _mapping(pairs, "ROLE=NAME, like user_id=visitor")
        columns = {role.strip().lower(): column_name(name) for role, name in pairs.items()}
        for role in columns.keys() - {*ROLES, *_KEYS}:
            raise ValueError(f"{role!r} is not a role; {suggest(role, [*ROLES, *_KEYS])}")
        named = [name for role, name in columns.items() if role in ROLES]
        if len(set(named)) < len(named):
            raise ValueError(f"{max(named, key=named.count)!r} can have only one role")
        return columns

    @field_validator("lists", mode="before")
    @classmethod
    def _lists(cls, pairs: Mapping[str, str] | Sequence[str] | str) -> dict[str, str]:
        pairs = _mapping(pairs, "COLUMN=SEPARATOR, like category=,")
        return {column_name(name): separator for name, separator in pairs.items()}

    @field_validator("labels", mode="before")
    @classmethod
    def _rules(cls, rules: Sequence[str] | str) -> Sequence[str]:
        return [rules] if isinstance(rules, str) else rules

    @field_validator("ignore", "categorical", "header", "allow", mode="before")
    @classmethod
    def _names(cls, names: Any) -> list[str]:
        is_one = isinstance(names, str) or not isinstance(names, Iterable)
        joined = ",".join(map(str, [names] if is_one else names))
        return [column_name(name) for name in joined.split(",")]

    @field_validator("allow")
    @classmethod
    def _kinds(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        kinds = tuple(name.replace("_", "-") for name in names)
        for kind in set(kinds) - {*DIRT, "all"}:
            raise ValueError(suggest(kind, [*DIRT, "all"]))
        return tuple(DIRT) if "all" in kinds else kinds

    @field_validator("separator")
    @classmethod
    def _separator(cls, text: str) -> str:
        if not text or not text.isascii() or set(text) & set('"\r\n'):
            raise ValueError("give ASCII characters other than a quote or a line break")
        return "\t" if text in ("\\t", "tab") else text

    @field_validator("encoding")
    @classmethod
    def _encoding(cls, name: str) -> str:
        try:
            " ".encode(name)
        except LookupError:
            raise ValueError("not a known encoding; try cp1252, latin-1 or utf-16") from None
        return codecs.lookup(name).name

    @field_validator("timezone")
    @classmethod
    def _zone(cls, name: str) -> str:
        try:
            return ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError("not a known time zone; write it like Europe/Berlin") from None


def _is_stated(value: object) -> bool:
    if isinstance(value, Sized) and not isinstance(value, str):
        return len(value) > 0
    return value is not None and value is not False


def _mapping(pairs: Mapping[str, str] | Sequence[str] | str, form: str) -> Mapping[str, str]:
    if isinstance(pairs, Mapping):
        return {str(key): str(value) for key, value in pairs.items()}  # pandas numbers columns
    parts = [pair.partition("=") for pair in ([pairs] if isinstance(pairs, str) else pairs)]
    if not all(key and value for key, _, value in parts):
        raise ValueError(f"write {form}")
    return {key: value for key, _, value in parts}


def flag(option: str) -> str:
    repeated = option in ("columns", "labels", "lists")
    return "--" + (option.removesuffix("s") if repeated else option.replace("_", "-"))
