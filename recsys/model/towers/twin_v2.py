"""TWIN-V2 (Si et al., CIKM 2024): TWIN over a history whose older events are clustered."""

from torch import Tensor

from recsys.config.towers import TwinV2Config
from recsys.data.clusters import Clusters
from recsys.data.store import COMPLETION
from recsys.model.context import History
from recsys.model.tower import Shapes
from recsys.model.towers import twin


class TwinV2(twin.Twin):
    """In both stages α' = α + ln n, so that a cluster of n events weighs as they would."""

    Config = TwinV2Config

    def __init__(self, config: TwinV2Config, shapes: Shapes) -> None:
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
