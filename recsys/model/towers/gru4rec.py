"""GRU4Rec (Hidasi et al., ICLR 2016): a GRU's state after the last event."""

from torch import Tensor, nn

from recsys.config import Units
from recsys.model.causal import CausalConfig, CausalTower, Dropout, Sequences
from recsys.model.tower import Shapes


class Recurrent(CausalTower):
    class Config(CausalConfig):
        hidden: Units = 128

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.gru = nn.GRU(self.width, config.hidden, batch_first=True)
        self.out = nn.Linear(config.hidden, self.width)
        self.dropout, self.norm = Dropout(config.dropout), nn.LayerNorm(self.width)

    def encode(self, events: Tensor, sequences: Sequences) -> tuple[Tensor, None]:
        states = sequences.padded(lambda x: self.gru(x)[0], self.dropout(events))
        return self.norm(self.out(self.dropout(states))), None
