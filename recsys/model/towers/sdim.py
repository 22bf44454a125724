"""SDIM (Cao et al., CIKM 2022): hash collisions with the candidate stand in for attention."""

from functools import reduce

import torch
from torch import Tensor

from recsys.config.towers import SdimConfig
from recsys.model.context import Context
from recsys.model.hashing import SimHash
from recsys.model.sharing import embed_once
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.windows import Windows, colliding_sums, collisions


class HashSampling(Tower):
    """The mean over signatures of ℓ2(Σ_j [e_j has the candidate's signature] e_j)."""

    Config = SdimConfig

    def __init__(self, config: SdimConfig, shapes: Shapes) -> None:
        super().__init__()
        self.config = config
        self.sources = (shapes.recent(config.length),)
        self.hash = SimHash(shapes.item, config.signatures * config.bits)
        self.width = shapes.item

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        bits = self.hash(context.items).gt(0).byte().unflatten(1, (self.config.signatures, -1))
        codes = reduce(lambda code, bit: 2 * code + bit, bits.unbind(2))  # [U, signatures]
        held, wanted = (codes.index_select(0, i) for i in (history.slots, context.batch.candidate))
        parts = [
            colliding_sums(events, windows, held.index_select(0, positions), wanted[rows])
            for rows, positions, events, windows in embed_once(history)
        ]
        sums, found = map(torch.cat, zip(*parts, strict=True))  # [R, signatures, D], [R]
        norms = sums.norm(dim=2, keepdim=True)
        scale = (norms > 0) / norms.clamp(min=1e-6) / self.config.signatures
        interest = (scale * sums).sum(1)

        def weights() -> Tensor:
            collides = collisions(Windows(*history.host_windows), held, wanted)
            return scale.detach().mT @ collides.to(scale.dtype)

        attention = Attention(history, history.positions, weights)
        return Interest(interest, found, interest, attention=attention)
