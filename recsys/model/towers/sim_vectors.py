"""SIM whose search goes by the dataset's pretrained item vectors, which stay as they are."""

from recsys.config import Heads, Kept
from recsys.data.nearest import Nearest
from recsys.model.esu import SearchTower
from recsys.model.tower import Shapes, WindowConfig


class VectorSearch(SearchTower):
    class Config(WindowConfig):
        k: Kept = 100
        heads: Heads = 4

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.searched = window = shapes.recent(config.length)
        self.sources = (Nearest(window, config.k),)
        self.attend_with(shapes, config.heads)
