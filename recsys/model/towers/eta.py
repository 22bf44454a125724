"""ETA (Chen et al., 2021): the top K events by the Hamming distance between hashes."""

from pydantic import Field, PositiveInt

from recsys.config import Length
from recsys.model.context import Context, History
from recsys.model.esu import ExactSearch
from recsys.model.hashing import SimHash
from recsys.model.tower import Interest, Shapes, Tower, WindowConfig


class HashSearch(Tower):
    class Config(WindowConfig):
        k: Length = 100
        bits: int = Field(64, gt=0, le=1024)
        heads: PositiveInt = 4

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config = config
        self.sources = (shapes.recent(config.length),)
        self.hash = SimHash(shapes.item, config.bits)
        self.searched = shapes.recent(config.length)
        self.esu = ExactSearch(shapes, config.heads)
        self.width = self.esu.width

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        with context.timed("gsu"):
            # The inner product of two vectors of ±1 is `bits` less twice their Hamming distance.
            signs = self.hash(context.items).to(context.items.dtype).mul_(2).sub_(1)
            query = signs[context.batch.candidate, None]
            found = history.search(query, signs, self.config.k)
        with context.timed("esu"):
            return self.esu(history, found)

    def opened(self, history: History) -> Interest:
        return self.esu(history, history.positions())
