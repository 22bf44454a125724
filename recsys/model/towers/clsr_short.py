"""CLSR's short-term encoder (Zheng et al., WWW 2022): attention over a recurrent net's states."""

from torch import nn

from recsys.config.towers import ClsrShortConfig
from recsys.model.context import Context
from recsys.model.layers import ActivationUnit
from recsys.model.sharing import Prefixes, distinct_windows
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.dense import Linear
from recsys.ops.indexed import masked_softmax, pool
from recsys.ops.recurrent import recur


class ShortTermEncoder(Tower):
    """v_j = W_s o_j; b = softmax_j MLP([v_j ; q_s ; v_j - q_s ; v_j * q_s]); u_s = Σ b_j o_j.

    The o_j are a recurrent net's outputs, and q_s is the last state of a GRU.
    """

    Config = ClsrShortConfig
    sees_candidate = False

    def __init__(self, config: ClsrShortConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config, self.source = config, shapes.recent(config.length)
        self.sources = (self.source,)
        self.width = item = shapes.item
        self.query = nn.GRU(item, item, batch_first=True)
        recurrence = nn.LSTM if config.recurrence == "lstm" else nn.GRU
        self.recurrence = recurrence(item, item, batch_first=True)
        self.w_s = Linear(item, item, bias=False)
        self.unit = ActivationUnit(item, config.hidden)

    def forward(self, context: Context) -> Interest:
        prefixes = Prefixes.of(context, self.source, self.config.block)
        history, events = prefixes.history, prefixes.events()
        outputs = recur(self.recurrence, events, prefixes.runs)  # [M, D]
        rows, window = distinct_windows(history)
        query = prefixes.last(recur(self.query, events, prefixes.runs))
        windows = prefixes.windows[rows]
        steps = windows.index(events.device)  # [W, T]
        scores = self.unit(self.w_s(outputs), windows, query.index_select(0, history.send(rows)))
        weights = masked_softmax(scores, steps >= 0)[:, None]
        interest = pool(weights, outputs, steps)[:, 0].index_select(0, window)
        attention = Attention(history, history.positions, lambda: weights[window])
        return Interest(interest, history.lengths, interest, attention=attention)
