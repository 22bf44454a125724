"""SIM with hard search (Pi et al., CIKM 2020): the newest events in the candidate's category."""

from pydantic import Field

from recsys.config import Heads, Kept, Settings
from recsys.data.matching import Matching
from recsys.errors import UserError, suggest
from recsys.model.esu import SearchTower
from recsys.model.tower import Shapes


class HardSearch(SearchTower):
    class Config(Settings):
        key: str | tuple[str, ...] = Field("category", min_length=1)  # or levels, finest first
        k: Kept | tuple[Kept, ...] = 100  # the cap of each level
        heads: Heads = 4

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        keys = (config.key,) if isinstance(config.key, str) else config.key
        caps = (config.k,) * len(keys) if isinstance(config.k, int) else config.k
        if len(caps) != len(keys):
            raise UserError(f"k gives {len(caps)} caps for {len(keys)} keys")
        columns = ["item_id", *shapes.schema.item_features]
        for key in keys:
            if key not in columns:
                raise UserError(f"key: the items have no column '{key}'; {suggest(key, columns)}")
        self.sources = (Matching(tuple(zip(keys, caps, strict=True)), shapes.max_length),)
        self.searched = shapes.recent()
        self.attend_with(shapes, config.heads)
