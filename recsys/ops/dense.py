"""Matrix products at the processor's speed.

torch gives float32 products to MKL, which uses AVX-512 only on Intel's processors. oneDNN, which
torch also ships, uses it wherever it is, and is twice as fast on AMD's.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_WORK = 1 << 23  # multiplications; oneDNN spends a fraction of a millisecond on a new shape
_LEAST_SIDE = 16

# oneDNN and torch each keep the code of the last 1,024 shapes, a megabyte apiece, and the number of
# events is new in every batch. Both read their setting at the first product.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "128")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., K], [N, K], [N] -> [..., N], as `F.linear`."""
    large = x.numel() * len(weight) >= _LEAST_WORK and min(weight.shape) >= _LEAST_SIDE
    plain = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (_WIDE and x.is_cpu and large and plain):
        return F.linear(x, weight, bias)
    out = _Linear.apply(x.flatten(0, -2) if x.dim() > 1 else x[None], weight, bias)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], -1)


def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """[..., K], [K, N] -> [..., N]."""
    return linear(x, matrix.T)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN's fast kernels take only a dense weight, in either order.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x = _product(grad, weight.T) if ctx.needs_input_grad[0] else None
        of_weight = None
        if ctx.needs_input_grad[1]:  # the first factor is copied, so it is the narrower one
            narrow = grad.shape[1] <= x.shape[1]
            of_weight = _product(grad.T, x.T) if narrow else _product(x.T, grad.T).T
        return of_x, of_weight, grad.sum(0) if ctx.needs_input_grad[2] else None
