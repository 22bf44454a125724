"""The candidate attends over every event of a window: SIM's short-term interest."""

from recsys.config.towers import AttentionConfig
from recsys.model.context import Context
from recsys.model.esu import ExactSearch
from recsys.model.tower import Interest, Shapes, Tower


class TargetAttention(Tower):
    Config = AttentionConfig

    def __init__(self, config: AttentionConfig, shapes: Shapes) -> None:
        super().__init__()
        self.sources = (shapes.recent(config.length),)
        self.esu = ExactSearch(shapes, config.heads)
        self.width = self.esu.width

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        return self.esu(history, history.positions())
