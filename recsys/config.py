"""A run's typed settings, from a preset or a YAML file and `key=value` overrides.

A tower's settings sit beside the tower, and are checked when the model is built.
"""

import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from recsys.errors import UserError, suggest

_PART = re.compile(r"model\.(fusion|towers\.[^.]+)")
_SECTION = re.compile(r"history|features|loss|train|sharding|model(\.(towers|head|widths))?")

MAX_HISTORY = 1_000_000
Width = Annotated[int, Field(gt=0, le=2048, multiple_of=4)]  # FBGEMM wants multiples of 4
Length = Annotated[int, Field(gt=0, le=MAX_HISTORY)]
Kept = Annotated[int, Field(gt=0, le=10_000)]  # events that a search or a sample keeps for a row
Heads = Annotated[int, Field(gt=0, le=64)]
Units = Annotated[int, Field(gt=0, le=8192)]  # of a hidden layer
Placement = Literal["auto", "table", "columns", "rows"]
Interval = Annotated[int, Field(gt=0, le=4096)]  # in units of a user's smallest gap
Share = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """The base of every group of settings: immutable, and an unknown key is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Part(Settings):
    """A tower or a fusion: its `type`, and that type's own settings."""

    model_config = ConfigDict(extra="allow")
    type: str


class HistoryConfig(Settings):
    max_length: Length = 10_000  # no tower sees further back than this many events
    events: Literal["all", "positive"] = "all"


class FeaturesConfig(Settings):
    user_id: bool = True
    context: tuple[str, ...] = ()  # further event columns known at the request
    outcome: tuple[str, ...] = ()  # further event columns known only afterwards
    ignore: tuple[str, ...] = ()  # item, user or event columns to leave out


class Widths(Settings):
    item: Width = 32
    author: Width = 16
    category: Width = 16
    user: Width = 16
    feature: Width = 8  # each profile or context feature
    time: Width = 16  # an event's age, and its outcome


class HeadConfig(Settings):
    type: Literal["click", "next-item"] = "click"
    hidden: tuple[Units, ...] = (256, 128)
    dropout: Share = 0.0
    cross: bool = False  # click: also feed each interest times the candidate
    similarity: Literal["dot", "cosine", "distance"] = "dot"  # next item: of query and item
    temperature: PositiveFloat = 0.1  # that a cosine is divided by


class ModelConfig(Settings):
    towers: dict[str, Part]
    fusion: Part | None = None
    head: HeadConfig = HeadConfig()
    widths: Widths = Widths()
    init_scale: NonNegativeFloat = 0.1  # the standard deviation that embeddings start with
    start_from_vectors: bool = False  # start the items at the dataset's pretrained vectors


class TrainConfig(Settings):
    epochs: PositiveFloat = 2
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 1024  # scored rows a step, over all ranks
    rows_per_history: PositiveInt = 32
    shared_negatives: PositiveInt = 2048  # of a softmax; with no more items than this, it is full
    negatives_per_row: Annotated[int, Field(gt=0, le=1000)] = 4  # of a click model without labels
    item2vec_epochs: NonNegativeFloat = 0.0  # of fitting the item vectors alone, first
    item2vec_window: Length = 5
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    lr: PositiveFloat = 2e-3  # AdamW, for the towers and the head
    weight_decay: NonNegativeFloat = 0.0
    average_weights: bool = False  # validate and export a running mean of the dense weights
    table_lr: PositiveFloat = 0.05  # row-wise Adagrad, fused into the tables
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of steps; auto: bfloat16 on CUDA
    checkpoint_every: PositiveInt = 1000  # steps
    keep_checkpoints: PositiveInt = 2  # besides the best
    validations_per_epoch: PositiveFloat = 4
    validation_rows: PositiveInt = 50_000  # a larger split is validated on a fixed sample
    monitor: str | None = None  # the metric that picks the best checkpoint; default: the task's
    patience: PositiveInt = 3  # validations without a better metric before stopping


class ShardingConfig(Settings):
    """How the tables are placed: by the planner, unless pinned here."""

    default: Placement = "auto"
    tables: dict[str, Placement] = {}  # by table, such as `item_id: rows`
    device_memory_gb: PositiveFloat | None = None  # by default, what the device has


class Config(Settings):
    model: ModelConfig
    history: HistoryConfig = HistoryConfig()
    features: FeaturesConfig = FeaturesConfig()
    loss: dict[str, NonNegativeFloat] = {}  # weights by name; a loss not named here weighs 1
    train: TrainConfig = TrainConfig()
    sharding: ShardingConfig = ShardingConfig()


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
    return check(Config, tree)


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
