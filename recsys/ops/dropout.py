"""Dropout whose mask is a hash of a seed and the place, and so is neither drawn nor stored.

On the CPU, torch's generator takes longer over a mask than a layer takes over its product.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recsys.ops import Array
from recsys.ops.kernels import kernel


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu) or input.dtype == torch.float64:
            return super().forward(input)
        return _Mask.apply(input.float(), int(torch.randint(1 << 62, ())), self.p)


class _Mask(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, seed: int, share: float) -> Tensor:
        ctx.mask = seed, share
        out = values.new_empty(values.shape)
        _mask(values.detach().contiguous().numpy().ravel(), seed, share, out.numpy().ravel())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Mask.apply(grad, *ctx.mask), None, None


@kernel
def _mask(values: Array, seed: int, share: float, out: Array) -> None:
    """The hash is MurmurHash3's finaliser. Numba widens each result, so each is cut back."""
    least, scale = np.uint32(share * 2**32), np.float32(1 / (1 - share))
    for i in range(len(values)):
        bits = np.uint32(np.uint32(i) * np.uint32(0x9E3779B9) + np.uint32(seed))
        bits = np.uint32((bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B) + np.uint32(seed >> 32))
        bits = np.uint32((bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35))
        out[i] = values[i] * (scale if bits >= least else np.float32(0))
