"""How the CPU's kernels are declared and called."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from recsys.ops import Array
from recsys.ops.compiling import compiled

intrinsic: Any = numba.extending.intrinsic  # its own types count the typing context as an argument
kernel = compiled(error_model="numpy", _nrt=True)
parallel_kernel = compiled(parallel=True)
# These make no arrays, and so need not count references, for which threads would take turns.
lean = compiled(error_model="numpy", _nrt=False)
inlined = compiled(error_model="numpy", _nrt=False, forceinline=True)

# In a kernel's symbol, Numba names a record by the order in which the process met it. Two runs can
# then cache the kernels of two `fixed` numbers under one symbol, and a third run one for both.
types.Record.mangling_args = property(lambda record: (record.name, ()))  # type: ignore


def threads() -> int:
    """Give this thread's next kernel as many threads as torch has, and return the count."""
    wanted = torch.get_num_threads()
    count = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(count)
    if torch.get_num_threads() != wanted:  # starting Numba's pool resets the shared OpenMP count
        torch.set_num_threads(wanted)
    return int(count)


def arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def send(array: Array, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    return torch.from_numpy(array).to(device, non_blocking=True)


@cache
def fixed(number: int) -> Any:
    """A number carried in a type, for `constant`: a kernel is then compiled for each one it meets.

    A loop over a row of four vectors is several times faster once its length is known.
    """
    return np.empty(0, [("size", np.uint8, (number,))])  # records are quick to dispatch on


@intrinsic
def constant(_: Any, number: Any) -> Any:
    return types.int64(number), lambda *_: ir.IntType(64)(number.dtype.size)


@intrinsic
def item(_: Any, array: Any, offset: Any) -> Any:
    """One value of an array of any type, without Numba's allowance for a negative index."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.load(builder.gep(data, [values[1]]))

    return array.dtype(array, types.int64), generate


@kernel
def aligned(rows: int, columns: int, dtype: Any) -> Any:
    """As `np.empty`, but starting on a cache line: a vector across two costs two loads."""
    room = np.empty(rows * columns + 64, dtype)
    first = -np.int64(room.ctypes.data) % 64 // room.itemsize
    return room[first : first + rows * columns].reshape(rows, columns)
