"""The "SIM cluster" baseline of TWIN's papers: hard search by a clustering of item embeddings."""

from recsys.config.towers import SimClusterConfig
from recsys.data.similar import Similar
from recsys.model.esu import SearchTower
from recsys.model.tower import Shapes


class ClusterSearch(SearchTower):
    Config = SimClusterConfig

    def __init__(self, config: SimClusterConfig, shapes: Shapes) -> None:
        super().__init__()
        levels = (("cluster", config.k),)
        self.sources = (Similar(levels, shapes.max_length, shapes.inputs.items, config.clusters),)
        self.searched = shapes.recent()
        self.attend_with(shapes, config.heads)
