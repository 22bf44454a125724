"""Which implementation of an operator serves a tensor."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

from recsys.errors import UserError

Path = Literal["reference", "numba", "torch", "triton"]

_forced: list[Path] = []


def path_of(table: Tensor) -> Path:
    if table.dtype == torch.float64:
        return "reference"
    if _forced:
        return _forced[-1]
    if table.is_cpu:
        return "reference" if table.dtype in (torch.float16, torch.bfloat16) else "numba"
    return gpu_path()


def gpu_path() -> Path:
    """Triton is opt-in until its kernels have run right, and faster, on a real GPU."""
    name = os.environ.get("RECSYS_KERNELS") or "torch"
    if name == "torch":
        return "torch"
    if name != "triton":
        raise UserError(f"RECSYS_KERNELS is torch or triton, not '{name}'")
    if find_spec("triton") is None:
        raise UserError("RECSYS_KERNELS=triton needs Triton: pip install triton")
    return "triton"


@contextmanager
def forced(path: Path) -> Iterator[None]:
    """Take one of the GPU's paths on any device, to test or time it."""
    _forced.append(path)
    try:
        yield
    finally:
        _forced.pop()
