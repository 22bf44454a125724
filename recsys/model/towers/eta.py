"""ETA (Chen et al., 2021): the top K events by the Hamming distance between hashes."""

from recsys.config.towers import EtaConfig
from recsys.model.context import Context
from recsys.model.esu import SearchTower
from recsys.model.hashing import SimHash
from recsys.model.tower import Interest, Shapes


class HashSearch(SearchTower):
    Config = EtaConfig

    def __init__(self, config: EtaConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config = config
        self.searched = shapes.recent(config.length)
        self.sources = (self.searched,)
        self.hash = SimHash(shapes.item, config.bits)
        self.attend_with(shapes, config.heads)

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        with context.timed("gsu"):
            # The inner product of two vectors of ±1 is `bits` less twice their Hamming distance.
            signs = self.hash(context.items)
            query = signs[context.batch.candidate, None]
            found = history.search(query, signs, self.config.k)
        with context.timed("esu"):
            return self.esu(history, found)
