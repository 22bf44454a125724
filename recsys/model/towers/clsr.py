"""CLSR's fusion (Zheng et al., WWW 2022), for any pair of a long-term and a short-term tower.

A contrastive loss keeps the two interests apart, and a gate mixes them.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config.towers import ClsrConfig
from recsys.errors import UserError
from recsys.model.context import Context, History
from recsys.model.layers import mlp
from recsys.model.sharing import Prefixes
from recsys.model.tower import Fusion, Interest, Shapes, Tower
from recsys.ops.recurrent import recur
from recsys.ops.search import window_positions


class ContrastiveGate(Fusion):
    """u = g u_l + (1 - g) u_s, with g = sigmoid(MLP([h ; e_a ; u_l ; u_s])) and h from a GRU."""

    Config = ClsrConfig
    loss_names = ("contrastive",)

    def __init__(self, config: ClsrConfig, shapes: Shapes, towers: Mapping[str, Tower]) -> None:
        super().__init__()
        self.config, self.width, self.pair = config, shapes.item, (config.long, config.short)
        for name in () if config.project else self.pair:
            if towers[name].width != shapes.item:
                raise UserError(
                    f"project: must be true, as tower '{name}' is not as wide as an item"
                )
        self.joins = () if config.keep else self.pair
        self.whole, self.latest = shapes.recent(config.length), shapes.recent(config.gate_length)
        self.sources = (self.whole, self.latest) if config.gate is None else (self.whole,)
        if config.project:
            widths = (towers[name].width for name in self.pair)
            self.projections = nn.ParameterList(torch.zeros(w, shapes.item) for w in widths)
        if config.gate is None:
            self.gru = nn.GRU(shapes.item, shapes.item, batch_first=True)
            self.mlp = mlp(4 * shapes.item, config.hidden, 1)

    def forward(self, context: Context, interests: Mapping[str, Interest]) -> Interest:
        long, short = (interests[name] for name in self.pair)
        u_l, u_s = self.comparable(interests)
        g = self._gate(context, u_l, u_s)  # [R, 1]
        fused = g * u_l + (1 - g) * u_s
        losses = {}
        if self.training:
            history = context.history(self.whole)
            usable = (history.lengths > self.config.threshold) & (long.found * short.found > 0)
            losses["contrastive"] = usable * self._contrast(u_l, u_s, *self.proxies(history))
        return Interest(fused, long.found + short.found, fused, losses, notes={"gate": g[:, 0]})

    def comparable(self, interests: Mapping[str, Interest]) -> list[Tensor]:
        """u_l and u_s [R, D], in the embeddings' space. A projection starts at what was pooled."""
        pair = [interests[name] for name in self.pair]
        if not self.config.project:
            return [interest.vector for interest in pair]
        return [u.pooled + u.vector @ w for u, w in zip(pair, self.projections, strict=True)]

    def proxies(self, history: History) -> list[Tensor]:
        """p_l and p_s [R, D]: the mean of the window, or of a sample of it, and of its last k."""
        k = min(self.config.recent, self.whole.length)
        newest = window_positions(history.start.maximum(history.stop - k), history.stop, k)
        means = []
        for positions in (history.sample(self.config.sample), newest):
            real = (positions >= 0).to(history.context.items.dtype)[:, None]
            means.append(history.pool(real / real.sum(2, True).clamp(min=1), positions)[:, 0])
        return means

    def _gate(self, context: Context, u_l: Tensor, u_s: Tensor) -> Tensor:
        if self.config.gate is not None:
            return u_l.new_full((len(u_l), 1), self.config.gate)
        prefixes = Prefixes.of(context, self.latest, self.config.block)
        h = prefixes.last(recur(self.gru, prefixes.events(), prefixes.runs))
        return self.mlp(torch.cat([h, context.candidate, u_l, u_s], 1)).sigmoid()

    def _contrast(self, u_l: Tensor, u_s: Tensor, p_l: Tensor, p_s: Tensor) -> Tensor:
        def f(a: Tensor, p: Tensor, q: Tensor) -> Tensor:
            if self.config.contrast == "bpr":
                return F.softplus((a * (q - p)).sum(1))
            return ((a - p).norm(dim=1) - (a - q).norm(dim=1) + self.config.margin).relu()

        return f(u_l, p_l, p_s) + f(p_l, u_l, u_s) + f(u_s, p_s, p_l) + f(p_s, u_s, u_l)
