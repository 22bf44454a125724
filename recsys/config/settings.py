"""The settings of a run, as types."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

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

    def check_in(self, run: "Config") -> None:
        """Of a tower or a fusion: raise `UserError` if it does not fit the rest of the config."""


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
