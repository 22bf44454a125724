"""SimHash: vectors that point the same way get mostly the same bits."""

import torch
from torch import Tensor, nn


class SimHash(nn.Module):
    """The side of each of some fixed random planes that a vector lies on."""

    planes: Tensor

    def __init__(self, width: int, bits: int) -> None:
        super().__init__()
        self.register_buffer("planes", torch.randn(width, bits))

    @torch.no_grad()
    def forward(self, vectors: Tensor) -> Tensor:
        """[n, D] -> [n, bits] bool."""
        # In float64: the rounding of a product varies with the batch, and must not flip a bit.
        return vectors.double() @ self.planes.double() > 0
