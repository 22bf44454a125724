"""The candidate attends over every event of a window: SIM's short-term interest."""

from recsys.config import Heads
from recsys.model.context import Context
from recsys.model.esu import ExactSearch
from recsys.model.sharing import MOST_WEIGHED, bounded
from recsys.model.tower import Interest, Shapes, Tower, WindowConfig


class TargetAttention(Tower):
    class Config(WindowConfig):
        heads: Heads = 4

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.sources = (bounded(shapes.recent(config.length), MOST_WEIGHED),)
        self.esu = ExactSearch(shapes, config.heads)
        self.width = self.esu.width

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        return self.esu(history, history.positions())
