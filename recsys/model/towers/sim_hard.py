"""SIM with hard search (Pi et al., CIKM 2020): the newest events in the candidate's category."""

from recsys.config.towers import SimHardConfig
from recsys.data.matching import Matching
from recsys.errors import UserError, suggest
from recsys.model.esu import SearchTower
from recsys.model.tower import Shapes


class HardSearch(SearchTower):
    Config = SimHardConfig

    def __init__(self, config: SimHardConfig, shapes: Shapes) -> None:
        super().__init__()
        columns = ["item_id", *shapes.schema.item_features]
        for key, _ in config.levels:
            if key not in columns:
                raise UserError(f"key: the items have no column '{key}'; {suggest(key, columns)}")
        self.sources = (Matching(config.levels, shapes.max_length),)
        self.searched = shapes.recent()
        self.attend_with(shapes, config.heads)
