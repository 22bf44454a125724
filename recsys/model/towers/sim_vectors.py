"""SIM whose search goes by the dataset's pretrained item vectors, which stay as they are."""

from recsys.config.towers import SimVectorsConfig
from recsys.data.nearest import Nearest
from recsys.model.esu import SearchTower
from recsys.model.tower import Shapes


class VectorSearch(SearchTower):
    Config = SimVectorsConfig

    def __init__(self, config: SimVectorsConfig, shapes: Shapes) -> None:
        super().__init__()
        self.searched = window = shapes.recent(config.length)
        self.sources = (Nearest(window, config.k),)
        self.attend_with(shapes, config.heads)
