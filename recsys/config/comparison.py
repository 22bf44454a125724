"""What is compared: the configs that a call asks for, and those that the folder already holds."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recsys.config import Config, load, presets
from recsys.errors import UserError

MOST_RUNS = 10_000
_VARIANT = re.compile(r"(.+?):([\w.-]+=.*)", re.DOTALL)

Overrides = Iterable[str] | Mapping[str, Any]
Sweep = Iterable[str] | Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Entry:
    source: str  # a preset's name, or a file's full path
    overrides: dict[str, str]  # each value as YAML text
    swept: list[str]  # which of them came from a sweep
    digest: str  # of every setting that results, so that a changed config is another one
    head: str

    @property
    def folder(self) -> str:
        """Of its runs. Entries that come to the same settings share them."""
        return f"runs/{self.digest}"

    def replaces(self, other: "Entry") -> bool:
        return (self.source, self.overrides) == (other.source, other.overrides)


def entries(
    specs: Sequence[str | Path], overrides: Overrides, sweep: Sweep
) -> list[tuple[Entry, Config]]:
    """Each config at each point of the sweep. A sweep overrules a variant, and that the rest."""
    if not specs:
        raise UserError("name at least one config: a preset or a YAML file")
    shared, axes, found = _pairs(overrides), _axes(sweep), []
    points = list(itertools.islice(itertools.product(*axes.values()), MOST_RUNS + 1))
    if len(points) * len(specs) > MOST_RUNS:
        raise UserError(f"--sweep asks for more than {MOST_RUNS:,} configs")
    for spec, point in itertools.product(specs, points):
        source, own = _variant(str(spec))
        changes = [*shared, *own, *zip(axes, point, strict=True)]
        try:
            config = load(source, [f"{key}={value}" for key, value in changes])
        except UserError as error:
            raise UserError(f"{spec}: {error}") from None
        source = source.lower() if source.lower() in presets() else str(Path(source).resolve())
        entry = Entry(source, dict(changes), list(axes), _digest(config), config.model.head.type)
        found.append((entry, config))
    return found


def is_override(argument: str) -> bool:
    """Whether a command's argument is KEY=VALUE, and not a config."""
    return bool(re.match(r"[\w.-]+=", argument)) and not Path(_variant(argument)[0]).is_file()


def shared_overrides(listed: Sequence[Entry]) -> dict[str, str]:
    pairs = listed[0].overrides.items()
    return {k: v for k, v in pairs if all(entry.overrides.get(k) == v for entry in listed)}


def names(listed: Sequence[Entry]) -> list[str]:
    """Each config's name, with the overrides that set it apart; as short as stays unambiguous."""
    shared = shared_overrides(listed)
    keys = _shortest({key for e in listed for key in e.overrides if key not in shared}, ".")
    sources = _shortest({entry.source for entry in listed}, "/")
    return [
        " ".join(
            [sources[e.source], *(f"{keys[k]}={v}" for k, v in e.overrides.items() if k in keys)]
        )
        for e in listed
    ]


def _shortest(paths: set[str], separator: str) -> dict[str, str]:
    """Each one's last part, or the whole of it where two end alike."""
    ends = {path: path.rpartition(separator)[2] for path in paths}
    counts = Counter(ends.values())
    return {path: end if counts[end] == 1 else path for path, end in ends.items()}


def _digest(config: Config) -> str:
    settings = [config.model_dump(mode="json"), list(config.model.towers)]  # their order counts
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def _variant(spec: str) -> tuple[str, list[tuple[str, str]]]:
    """`dsin:a=1,b=2` is the config `dsin` with two overrides."""
    match = _VARIANT.fullmatch(spec)
    return (match[1], _pairs(_listed(match[2]))) if match else (spec, [])


def _pairs(overrides: Overrides) -> list[tuple[str, str]]:
    if isinstance(overrides, Mapping):
        return [(key, _text(value)) for key, value in overrides.items()]
    pairs = []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' is not KEY=VALUE, such as train.epochs=2")
        pairs.append((key.strip(), value.strip()))
    return pairs


def _axes(sweep: Sweep) -> dict[str, list[str]]:
    if isinstance(sweep, Mapping):
        given = [(key, [_text(value) for value in values]) for key, values in sweep.items()]
    else:
        given = [(key, _listed(values)) for key, values in _pairs(sweep)]
    axes: dict[str, list[str]] = {}
    for key, values in given:
        if not values or not all(values):
            raise UserError(f"--sweep {key}: a value is missing; write {key}=V1,V2")
        axes.setdefault(key, []).extend(values)
    return axes


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ": "))


def _listed(text: str) -> list[str]:
    """Split at the commas that stand outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]
