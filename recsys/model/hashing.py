"""SimHash: vectors that point the same way get mostly the same bits."""

import torch
from torch import Tensor, nn

from recsys.ops.hashing import sides


class SimHash(nn.Module):
    """The side of each of some fixed random planes that a vector lies on."""

    planes: Tensor

    def __init__(self, width: int, bits: int) -> None:
        super().__init__()
        self.register_buffer("planes", torch.randn(width, bits))

    def forward(self, vectors: Tensor) -> Tensor:
        """[n, D] -> [n, bits] of ±1."""
        return sides(vectors, self.planes)
