"""SDIM (Cao et al., CIKM 2022): hash collisions with the candidate stand in for attention."""

from functools import reduce

from torch import Tensor

from recsys.config.towers import SdimConfig
from recsys.model.context import Context
from recsys.model.hashing import SimHash
from recsys.model.sharing import embed_once
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.windows import colliding_sums, collisions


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
        events, windows = embed_once(history)
        bits = self.hash(context.items).gt(0).byte().unflatten(1, (self.config.signatures, -1))
        codes = reduce(lambda code, bit: 2 * code + bit, bits.unbind(2))  # [U, signatures]
        keys = codes.index_select(0, history.slots), codes.index_select(0, context.batch.candidate)
        sums, found = colliding_sums(events, windows, *keys)  # [R, signatures, D]
        norms = sums.norm(dim=2, keepdim=True)
        scale = (norms > 0) / norms.clamp(min=1e-6) / self.config.signatures
        interest = (scale * sums).sum(1)

        def weights() -> Tensor:
            return scale.detach().mT @ collisions(windows, *keys).to(scale.dtype)

        attention = Attention(history, history.positions, weights)
        return Interest(interest, found, interest, attention=attention)
