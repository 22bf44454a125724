"""The "SIM cluster" baseline of TWIN's papers: hard search by a clustering of item embeddings."""

from pydantic import Field, PositiveInt

from recsys.config import Length, Settings
from recsys.data.similar import Similar
from recsys.model.esu import ExactSearch
from recsys.model.tower import Shapes, Tower
from recsys.model.towers.sim_hard import HardSearch


class ClusterSearch(Tower):
    class Config(Settings):
        clusters: int = Field(1000, gt=0, le=100_000)  # "SIM cluster+" has 10,000
        k: Length = 100
        heads: PositiveInt = 4

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        levels = (("cluster", config.k),)
        self.sources = (Similar(levels, shapes.max_length, shapes.inputs.items, config.clusters),)
        self.searched = shapes.recent()
        self.esu = ExactSearch(shapes, config.heads)
        self.width = self.esu.width

    forward = HardSearch.forward
    opened = HardSearch.opened
