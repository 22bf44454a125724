"""The shipped towers' and fusions' settings: apart from them, so as to be checked without torch.

The symbols are those of each tower's own file in `recsys/model/towers`.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from recsys.config.settings import (
    MAX_HISTORY,
    Config,
    Heads,
    Interval,
    Kept,
    Length,
    Settings,
    Share,
    Units,
)
from recsys.errors import UserError, suggest

MOST_STEPS = 2000  # of a recurrence
MOST_WEIGHED = 20_000  # events of a window that is weighed whole, with no search
COMPLETION_LEVELS = 20  # the steps that play_time / duration is stored in
Count = Annotated[int, Field(gt=0, le=100)]
Split = Literal["adaptive", "binary", "balanced"]


class WindowConfig(Settings):
    length: Length | None = None  # events seen; by default `history.max_length`

    # Lower for a tower that holds something for every row and event: a long window would not fit.
    most_events: ClassVar[int] = MAX_HISTORY

    def check_in(self, run: Config) -> None:
        length = min(self.length or MAX_HISTORY, run.history.max_length)
        if length > self.most_events:
            raise UserError(
                f"it reads at most {self.most_events:,} events, not {length:,}; "
                "set its length, or lower history.max_length"
            )


class PrefixConfig(WindowConfig):
    block: PositiveInt = 32  # see `Prefixes`; 1 keeps every window whole, and shares little


class CausalConfig(WindowConfig):
    dropout: Share = 0.2
    pretrain_epochs: NonNegativeFloat = 0.0  # of predicting the next item alone, before the rest

    most_events = 1024  # each row of an evaluation pays for a whole pass over its window


class AveragePoolConfig(WindowConfig):
    most_events = MOST_WEIGHED


class AttentionConfig(WindowConfig):
    heads: Heads = 4

    most_events = MOST_WEIGHED


class CaserConfig(Settings):
    length: int = Field(5, gt=0, le=32)  # the horizontal filters' work grows as its cube
    horizontal: Units = 16  # filters of each height, from 1 to `length`
    vertical: Units = 4
    dropout: Share = 0.2


class ClsrConfig(PrefixConfig):  # `length` is the window of the proxies
    long: str = "long"  # the names of the two towers
    short: str = "short"
    project: bool = True  # off: both interests already lie in the embeddings' space
    keep: bool = False  # the head also gets both interests, beside the gated one
    gate: Annotated[float, Field(ge=0, le=1)] | None = None  # a fixed g: the paper's ablation
    gate_length: int = Field(50, gt=0, le=MOST_STEPS)  # events that the gate's GRU reads
    hidden: tuple[Units, ...] = (64,)  # of the gate
    contrast: Literal["triplet", "bpr"] = "triplet"
    margin: NonNegativeFloat = 1.0
    recent: Kept = 3  # k, the events in the short proxy
    threshold: NonNegativeInt = 5  # l_t: only longer histories have proxies
    sample: Kept = 256  # events in the long proxy

    def check_in(self, run: Config) -> None:
        for key, name in (("long", self.long), ("short", self.short)):
            if name not in run.model.towers:
                hint = suggest(name, run.model.towers)
                raise UserError(f"{key}: there is no tower '{name}'; {hint}")
        if self.long == self.short:
            raise UserError(f"long and short both name the tower '{self.long}'")


class ClsrLongConfig(PrefixConfig):
    hidden: Units = 32

    most_events = MOST_WEIGHED


class ClsrShortConfig(PrefixConfig):
    recurrence: Literal["lstm", "gru"] = "lstm"
    hidden: Units = 32

    most_events = MOST_STEPS


class CountsConfig(WindowConfig):
    hidden: tuple[Units, ...] = (128,)


class DienConfig(PrefixConfig):
    # The paper's ablations: a_t replaces the update gate (agru), or scales the input (aigru).
    evolution: Literal["augru", "agru", "aigru"] = "augru"

    most_events = MOST_STEPS


class DinConfig(WindowConfig):
    hidden: Units = 32
    softmax: bool = False  # the paper leaves the weights as they are, to keep their intensity

    most_events = 5000  # it holds a vector for every row and event


class DsinConfig(WindowConfig):
    gap_minutes: float = Field(30, ge=0, le=1e7)  # a longer pause ends a session
    sessions: Count = 5  # K, the newest
    events: Count = 10  # T, the newest of each session
    heads: Heads = 4
    hidden: Units = 128  # of the feed-forward net
    encoding: Literal["bias", "sinusoidal"] = "bias"  # sinusoidal: the paper's DSIN-PE
    interaction: bool = True  # off: the paper's ablation without the Bi-LSTM and its unit


class EtaConfig(WindowConfig):
    k: Kept = 100
    bits: int = Field(64, gt=0, le=1024)
    heads: Heads = 4


class Gru4RecConfig(CausalConfig):
    hidden: Units = 128


class SasRecConfig(CausalConfig):
    layers: int = Field(2, gt=0, le=64)
    heads: Heads = 1
    hidden: Units = 128  # of the feed-forward nets
    positions: Literal["input", "attention"] = "input"  # attention: added to keys and values
    intervals: bool = False
    max_interval: Interval = 256


class SdimConfig(WindowConfig):
    signatures: int = Field(16, gt=0, le=64)  # the paper's m / τ
    bits: int = Field(3, gt=0, le=8)  # τ, of each signature

    most_events = MOST_WEIGHED


class SimClusterConfig(Settings):
    clusters: int = Field(1000, gt=0, le=100_000)  # "SIM cluster+" has 10,000
    k: Kept = 100
    heads: Heads = 4


class SimHardConfig(Settings):
    key: str | tuple[str, ...] = Field("category", min_length=1)  # or levels, finest first
    k: Kept | tuple[Kept, ...] = 100  # the cap of each level
    heads: Heads = 4

    @property
    def levels(self) -> tuple[tuple[str, int], ...]:
        keys = (self.key,) if isinstance(self.key, str) else self.key
        caps = (self.k,) * len(keys) if isinstance(self.k, int) else self.k
        if len(caps) != len(keys):
            raise UserError(f"k gives {len(caps)} caps for {len(keys)} keys")
        return tuple(zip(keys, caps, strict=True))

    def check_in(self, run: Config) -> None:
        _ = self.levels


class SimSoftConfig(WindowConfig):
    k: Kept = 100
    heads: Heads = 4
    sample: Kept = 256  # events in the auxiliary loss
    hidden: tuple[Units, ...] = (64,)  # of the auxiliary head


class SimVectorsConfig(WindowConfig):
    k: Kept = 100
    heads: Heads = 4


class TcnConfig(CausalConfig):
    kernel: int = Field(3, gt=0, le=64)
    # It reaches 1 + (kernel - 1) * their sum events.
    dilations: tuple[Length, ...] = Field((1, 2, 4), min_length=1)
    intervals: bool = True
    max_interval: Interval = 256


class TwinConfig(WindowConfig):
    k: Kept = 100
    heads: Heads = 4
    cross_bias: bool = True  # off: the paper's ablation without cross features in the score


class TwinV2Config(TwinConfig):
    gamma: Length = 20  # the most events in a cluster
    # What no cluster mixes. A log without play times falls back on its first outcome.
    group_by: Literal["completion", "outcome", "none"] = "completion"
    groups: Annotated[int, Field(gt=0, le=COMPLETION_LEVELS)] = 5  # ranges of completion: M
    block: Length = 2048  # events that are clustered together
    newest: Annotated[int, Field(ge=0, le=MAX_HISTORY)] = 256  # events never clustered
    split: Split = "adaptive"  # `binary` and `balanced` are the paper's ablations
    size_bias: bool = True  # off: the paper's ablation without ln n


TOWERS: dict[str, type[Settings]] = {
    "attention": AttentionConfig,
    "avg-pool": AveragePoolConfig,
    "bpr-mf": Settings,
    "caser": CaserConfig,
    "clsr-long": ClsrLongConfig,
    "clsr-short": ClsrShortConfig,
    "counts": CountsConfig,
    "dien": DienConfig,
    "din": DinConfig,
    "dsin": DsinConfig,
    "eta": EtaConfig,
    "gru4rec": Gru4RecConfig,
    "popularity": Settings,
    "sasrec": SasRecConfig,
    "sdim": SdimConfig,
    "sim-cluster": SimClusterConfig,
    "sim-hard": SimHardConfig,
    "sim-soft": SimSoftConfig,
    "sim-vectors": SimVectorsConfig,
    "tcn": TcnConfig,
    "transrec": Settings,
    "twin": TwinConfig,
    "twin-v2": TwinV2Config,
}
FUSIONS: dict[str, type[Settings]] = {"clsr": ClsrConfig}
