"""SIM whose search goes by the dataset's pretrained item vectors, which stay as they are."""

from pydantic import PositiveInt

from recsys.config import Length
from recsys.data.nearest import Nearest
from recsys.model.esu import ExactSearch
from recsys.model.tower import Shapes, Tower, WindowConfig
from recsys.model.towers.sim_hard import HardSearch


class VectorSearch(Tower):
    class Config(WindowConfig):
        k: Length = 100
        heads: PositiveInt = 4

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.searched = window = shapes.recent(config.length)
        self.sources = (Nearest(window, config.k),)
        self.esu = ExactSearch(shapes, config.heads)
        self.width = self.esu.width

    forward, opened = HardSearch.forward, HardSearch.opened
