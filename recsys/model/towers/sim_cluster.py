"""The "SIM cluster" baseline of TWIN's papers: hard search by a clustering of item embeddings."""

from pydantic import Field

from recsys.config import Heads, Kept, Settings
from recsys.data.similar import Similar
from recsys.model.esu import SearchTower
from recsys.model.tower import Shapes


class ClusterSearch(SearchTower):
    class Config(Settings):
        clusters: int = Field(1000, gt=0, le=100_000)  # "SIM cluster+" has 10,000
        k: Kept = 100
        heads: Heads = 4

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        levels = (("cluster", config.k),)
        self.sources = (Similar(levels, shapes.max_length, shapes.inputs.items, config.clusters),)
        self.searched = shapes.recent()
        self.attend_with(shapes, config.heads)
