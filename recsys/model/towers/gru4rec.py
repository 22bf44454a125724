"""GRU4Rec (Hidasi et al., ICLR 2016): a GRU's state after the last event."""

from torch import Tensor, nn

from recsys.config.towers import Gru4RecConfig
from recsys.model.causal import CausalTower, Sequences
from recsys.model.tower import Shapes
from recsys.ops.dense import Linear
from recsys.ops.dropout import Dropout
from recsys.ops.recurrent import recur


class Recurrent(CausalTower):
    Config = Gru4RecConfig

    def __init__(self, config: Gru4RecConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.gru = nn.GRU(self.width, config.hidden, batch_first=True)
        self.out = Linear(config.hidden, self.width)
        self.dropout, self.norm = Dropout(config.dropout), nn.LayerNorm(self.width)

    def encode(self, events: Tensor, sequences: Sequences) -> tuple[Tensor, None]:
        states = recur(self.gru, self.dropout(events), sequences.runs)
        return self.norm(self.out(self.dropout(states.index_select(0, sequences.read)))), None
