"""SDIM (Cao et al., CIKM 2022): hash collisions with the candidate stand in for attention."""

import torch

from recsys.config.towers import SdimConfig
from recsys.model.context import Context
from recsys.model.hashing import SimHash
from recsys.model.tower import Attention, Interest, Shapes, Tower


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
        positions = history.positions()  # [R, T]
        bits = self.hash(context.items).unflatten(1, (self.config.signatures, -1))
        place = torch.arange(self.config.bits, dtype=torch.uint8, device=bits.device)
        codes = (bits.byte() << place).sum(2, dtype=torch.uint8)  # [U, signatures]
        collides = codes[history.slots_at(positions)] == codes[context.batch.candidate, None]
        collides = (collides & (positions >= 0)[..., None]).mT  # [R, signatures, T]
        weights = collides.to(context.items.dtype, memory_format=torch.contiguous_format)
        sums = history.pool(weights, positions)
        norms = sums.norm(dim=2, keepdim=True)
        scale = (norms > 0) / norms.clamp(min=1e-6) / self.config.signatures
        interest = (scale * sums).sum(1)
        attention = Attention(history, positions, scale.detach().mT @ weights)
        return Interest(interest, collides.any(1).sum(1), interest, attention=attention)
