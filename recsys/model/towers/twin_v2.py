"""TWIN-V2 (Si et al., CIKM 2024): TWIN over a history whose older events are clustered."""

from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from recsys.config import MAX_HISTORY, Length
from recsys.data.clusters import Clusters
from recsys.data.store import COMPLETION, COMPLETION_LEVELS
from recsys.model.context import History
from recsys.model.tower import Shapes
from recsys.model.towers import twin
from recsys.ops.cluster import Split


class TwinV2(twin.Twin):
    """In both stages α' = α + ln n, so that a cluster of n events weighs as they would."""

    class Config(twin.Twin.Config):
        gamma: Length = 20  # the most events in a cluster
        # What no cluster mixes. A log without play times falls back on its first outcome.
        group_by: Literal["completion", "outcome", "none"] = "completion"
        groups: Annotated[int, Field(gt=0, le=COMPLETION_LEVELS)] = 5  # ranges of completion: M
        block: Length = 2048  # events that are clustered together
        newest: Annotated[int, Field(ge=0, le=MAX_HISTORY)] = 256  # events never clustered
        split: Split = "adaptive"  # `binary` and `balanced` are the paper's ablations
        size_bias: bool = True  # off: the paper's ablation without ln n

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.size_bias = config.size_bias
        outcomes = [feature.column for feature in shapes.inputs.outcomes]
        wanted = {
            "completion": (COMPLETION, *shapes.schema.labels, *outcomes),
            "outcome": (*shapes.schema.labels, *outcomes),
            "none": (),
        }
        source = Clusters(
            length=shapes.recent(config.length).length,
            block=config.block,
            newest=config.newest,
            gamma=config.gamma,
            split=config.split,
            group_by=next((name for name in wanted[config.group_by] if name in outcomes), None),
            groups=config.groups,
        )
        self.sources, self.searched = (source,), source

    def event_bias(self, history: History) -> Tensor | None:
        if history.sizes is None or not self.size_bias:
            return None
        return history.sizes.to(self.beta.dtype).log()
