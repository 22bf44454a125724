"""From a preset or a YAML file and `key=value` overrides to checked settings."""

import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from recsys.config.settings import Config, Part, Settings
from recsys.config.towers import FUSIONS, TOWERS
from recsys.errors import UserError, suggest

_PART = re.compile(r"model\.(fusion|towers\.[^.]+)")
_SECTION = re.compile(r"history|features|loss|train|sharding|model(\.(towers|head|widths))?")


def presets() -> dict[str, str]:
    """The text of each shipped preset, by name."""
    files = resources.files("recsys.configs").iterdir()
    return {f.name.removesuffix(".yaml"): f.read_text() for f in files if f.name.endswith(".yaml")}


def load(source: str | Path | Config, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Config:
    """A preset's name or a YAML file, which may start from a preset with `extends: NAME`."""
    if isinstance(source, Config):
        tree = source.model_dump(exclude_unset=True)
    else:
        tree = _read(str(source))
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_split, overrides)
    for key, value in pairs:
        tree = _merge(tree, _nest(key, value))
    config = check(Config, tree)
    _check_parts(config)
    return config


S = TypeVar("S", bound=Settings)


def check(kind: type[S], values: Any, place: str = "") -> S:
    """Validate, naming every mistake by its dotted key, below `place`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        lines = []
        for mistake in error.errors():
            key = ".".join(filter(None, [place, *map(str, mistake["loc"])]))
            if mistake["type"] == "extra_forbidden":
                *parents, name = map(str, mistake["loc"])
                lines.append(f"{key}: unknown key; {suggest(name, _keys(kind, parents))}")
            elif mistake["type"] == "missing":
                lines.append(f"{key}: required")
            else:
                lines.append(f"{key}: {mistake['msg']}, not {mistake['input']!r}")
        raise UserError("in the config:\n  " + "\n  ".join(lines)) from None


def check_part(kind: type[S], part: Part, place: str, run: Config) -> S:
    """A tower's or a fusion's own settings."""
    settings = check(kind, part.model_extra, place)
    try:
        settings.check_in(run)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    return settings


def _check_parts(config: Config) -> None:
    """A user's own part, `a.b:C`, is left until the model is built: its module imports torch."""
    model = config.model
    if "fusion" in model.towers:
        raise UserError("model.towers.fusion: that name is taken; call the tower otherwise")
    parts = [(f"model.towers.{name}", part, "tower", TOWERS) for name, part in model.towers.items()]
    if model.fusion:
        parts.append(("model.fusion", model.fusion, "fusion", FUSIONS))
    for place, part, role, shipped in parts:
        if part.type in shipped:
            check_part(shipped[part.type], part, place, config)
        elif part.type in TOWERS | FUSIONS:
            raise UserError(f"{place}.type: '{part.type}' is not a {role}")
        elif ":" not in part.type:
            raise UserError(f"{place}.type: unknown '{part.type}'; {suggest(part.type, shipped)}")


def _keys(kind: Any, parents: list[str]) -> list[str]:
    """The keys of the group at `parents`; at the top, also the dotted keys one level down."""
    for name in parents:
        kind = getattr(getattr(kind, "model_fields", {}).get(name), "annotation", None)
    fields = getattr(kind, "model_fields", {})
    below = [] if parents else [f"{name}.{key}" for name in fields for key in _keys(kind, [name])]
    return [*fields, *below]


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does, and refuses a key given twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"'{key.value}' given twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse(text: str | bytes, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{place} is not valid YAML: {error}") from None


def _read(source: str, presets_only: bool = False) -> dict[str, Any]:
    shipped = presets()
    if source.lower() in shipped:
        tree = _parse(shipped[source.lower()], source)
    elif Path(source).is_file() and not presets_only:
        tree = _parse(Path(source).read_bytes(), source)
    else:
        what = "not a preset" if presets_only else "neither a preset nor a file"
        raise UserError(f"'{source}' is {what}; {suggest(source, shipped)}")
    if not isinstance(tree, dict):
        raise UserError(f"{source} must hold keys and values, such as 'extends: sim-soft'")
    merged = _read(str(tree.pop("extends")), presets_only=True) if "extends" in tree else {}
    for key, value in tree.items():
        merged = _merge(merged, _nest(str(key), value))
    return merged


def _split(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals:
        raise UserError(f"'{override}' is not KEY=VALUE, such as train.epochs=2")
    return key.strip(), _parse(value, f"the value of {key}")


def _nest(dotted: str, value: Any) -> Any:
    for key in reversed(dotted.split(".")):
        value = {key: value}
    return value


def _merge(base: Any, change: Any, place: str = "") -> Any:
    """`null` removes a tower or the fusion. A part of another `type` starts afresh."""
    if not isinstance(change, dict):
        return change
    base = base if isinstance(base, dict) else {}
    if _PART.fullmatch(place) and change.get("type", base.get("type")) != base.get("type"):
        base = {}
    merged = dict(base)
    for key, value in change.items():
        path = f"{place}.{key}".lstrip(".")
        if value is None and place == "model.towers":
            if merged.pop(key, None) is None:
                raise UserError(f"{path}: there is no such tower; {suggest(str(key), base)}")
        elif value is not None or not _SECTION.fullmatch(path):  # a section may stand empty
            merged[key] = _merge(base.get(key), value, path)
    return merged
