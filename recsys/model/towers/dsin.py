"""DSIN (Feng et al., IJCAI 2019): an interest for each session, and attention over sessions.

Shapes: K sessions of T events for each of W distinct windows; S distinct sessions of M events.
"""

import torch
from torch import Tensor, nn

from recsys.config.towers import DsinConfig
from recsys.data.store import SECOND
from recsys.errors import UserError
from recsys.model.context import Context, History
from recsys.model.layers import mlp
from recsys.model.sharing import distinct_windows, one_of_each
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.dense import Linear
from recsys.ops.indexed import at, dot, masked_softmax, pool
from recsys.ops.recurrent import peephole_lstm
from recsys.ops.search import window_positions


class DeepSession(Tower):
    Config = DsinConfig

    def __init__(self, config: DsinConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config, item = config, shapes.item
        self.sources = (shapes.recent(config.length),)
        encoding = BiasEncoding if config.encoding == "bias" else SinusoidalEncoding
        self.encoding = encoding(config.sessions, config.events, item)
        self.extractor = SessionTransformer(item, config.heads, config.hidden)
        self.lstm = BiLSTM(item) if config.interaction else None
        widths = [item, 2 * item] if config.interaction else [item]
        self.units = nn.ModuleList(Linear(item, w, bias=False) for w in widths)  # W^I and W^H
        self.width = sum(widths)

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        rows, window = distinct_windows(history)
        first, sizes = self._divide(history, history.send(rows))  # [W, K], the newest first
        interests, session = self._extract(history, first, sizes)  # [S, D], [W, K]
        layers = [(interests, session[window])]
        if self.lstm is not None:
            places = torch.arange(session.numel(), device=session.device).view_as(session)
            states = self.lstm(interests, session).flatten(0, 1)
            layers.append((states, places.masked_fill(session < 0, -1)[window]))

        weights, vectors = [], []
        for unit, (table, index) in zip(self.units, layers, strict=True):
            scores = dot(unit(context.candidate)[:, None], table, index)
            weights.append(masked_softmax(scores, index[:, None] >= 0))  # [R, 1, K]
            vectors.append(pool(weights[-1], table, index)[:, 0])

        # Each event has an equal part of its session's weight.
        first, sizes, most = first[window], sizes[window], self.config.events
        positions = window_positions(first.flatten(), (first + sizes).flatten(), most)
        positions = positions.view(len(window), -1)  # [R, K * T]
        by_session = torch.cat(weights, 1)
        by_event = (by_session / sizes.clamp(min=1)[:, None]).repeat_interleave(most, 2)
        by_event = by_event * (positions >= 0)[:, None]
        return Interest(
            vector=torch.cat(vectors, 1),
            found=sizes.sum(1),
            pooled=history.pool(by_event[:, :1], positions)[:, 0],
            attention=Attention(history, positions, by_event),
            notes={"sessions": by_session.mean(1)},
        )

    def _divide(self, history: History, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The first kept event and the size [W, K] of the newest sessions in these rows' windows.

        A session in progress ends where the window does.
        """
        config, start, stop = self.config, history.start[rows, None], history.stop[rows, None]
        number = torch.zeros_like(history.slots)  # [N] each event's session
        number[1:] = history.times.diff() > round(config.gap_minutes * 60 * SECOND)
        number.cumsum_(0)
        wanted = at(number, stop - 1, 0) - torch.arange(config.sessions, device=stop.device)
        wanted = wanted.to(number.dtype)  # or the search would widen all of `number`
        end = torch.searchsorted(number, wanted, right=True).minimum(stop)
        first = torch.searchsorted(number, wanted).maximum(start).maximum(end - config.events)
        return first, (end - first).clamp(min=0)

    def _extract(self, history: History, first: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """I_k [S, D] of each distinct session, and the windows' sessions [W, K] among them."""
        config = self.config
        k = torch.arange(config.sessions, device=first.device).expand_as(first)
        keys = (first * (config.events + 1) + sizes) * config.sessions + k
        chosen, session = one_of_each(keys.masked_fill(sizes == 0, -1).flatten())
        session = session.view_as(sizes).masked_fill(sizes == 0, -1)
        first, sizes, k = (each.flatten()[chosen] for each in (first, sizes, k))  # [S]

        # The sessions' events are laid end to end, without padding.
        ends = sizes.cumsum(0)
        members = window_positions(ends - sizes, ends, config.events)  # [S, T]
        owner, t = (members >= 0).nonzero().unbind(1)  # [M]
        events = history.embed(first[owner] + t) + self.encoding(k[owner], t)
        encoded = self.extractor(events, members[owner])
        total = encoded.new_zeros(len(sizes), encoded.shape[1]).index_add(0, owner, encoded)
        return total / sizes.clamp(min=1)[:, None], session


class BiasEncoding(nn.Module):
    """BE[k, t, c] = w_session[k] + w_position[t] + w_unit[c]."""

    def __init__(self, sessions: int, events: int, width: int) -> None:
        super().__init__()
        self.w_session = nn.Parameter(torch.zeros(sessions, 1))
        self.w_position = nn.Parameter(torch.zeros(events, 1))
        self.w_unit = nn.Parameter(torch.zeros(width))

    def forward(self, k: Tensor, t: Tensor) -> Tensor:
        return self.w_session.index_select(0, k) + self.w_position.index_select(0, t) + self.w_unit


class SinusoidalEncoding(nn.Module):
    """The Transformer's fixed encoding of an event's position in its session."""

    waves: Tensor

    def __init__(self, sessions: int, events: int, width: int) -> None:
        super().__init__()
        angles = torch.arange(events)[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
        waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        self.register_buffer("waves", waves, persistent=False)

    def forward(self, k: Tensor, t: Tensor) -> Tensor:
        return self.waves[t]


class SessionTransformer(nn.Module):
    """Self-attention within each session, then a feed-forward net; each is added and normed."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"heads: {heads} does not divide the width of an item, {width}")
        self.heads = heads
        self.w_q, self.w_k, self.w_v, self.w_o = (
            Linear(width, width, bias=False) for _ in range(4)
        )
        self.feed_forward = mlp(width, (hidden,), width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, events: Tensor, mates: Tensor) -> Tensor:
        """[M, D], and the events [M, T] of each one's session -> [M, D]."""
        heads, width = self.heads, events.shape[1]
        # Each head of each event is a row of its own: [M * H, D / H].
        q, k, v = (w(events).view(-1, width // heads) for w in (self.w_q, self.w_k, self.w_v))
        head = torch.arange(heads, device=mates.device)[:, None]
        index = (mates[:, None] * heads + head).clamp_(min=-1).flatten(0, 1)  # [M * H, T]
        scores = dot(q[:, None] / width**0.5, k, index)[:, 0].masked_fill(index < 0, -torch.inf)
        weights = scores.T.softmax(0).T[:, None]  # on a CPU, slow along a last axis this short
        events = self.norms[0](events + self.w_o(pool(weights, v, index).reshape(-1, width)))
        return self.norms[1](events + self.feed_forward(events))


class BiLSTM(nn.Module):
    """With the paper's peephole gates, which torch's own LSTM lacks."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.directions = nn.ModuleList(PeepholeLSTM(width) for _ in range(2))

    def forward(self, interests: Tensor, session: Tensor) -> Tensor:
        """[S, D], [W, K] newest first -> H_k [W, K, 2 D]: with time, and against it."""
        onward, backward = self.directions
        return torch.cat(
            [onward(interests, session.flip(1)).flip(1), backward(interests, session)], 2
        )


class PeepholeLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_x = Linear(width, 4 * width)
        self.w_h = Linear(width, 4 * width, bias=False)
        self.w_c = nn.Parameter(torch.zeros(3, width))

    def forward(self, table: Tensor, index: Tensor) -> Tensor:
        """The states [W, K, D] over `table[index]`. Padding, at either end, has a zero state."""
        return peephole_lstm(self.w_x(table), index, self.w_h.weight, self.w_c)
