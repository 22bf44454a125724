"""Sixteen float32 lanes as one Numba value.

LLVM's own vectoriser keeps no accumulators in registers across a gather, which costs the scan
most of its speed. It lowers these explicit vectors to whatever the processor has. Arrays are
contiguous float32, addressed by flat offset, and not bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)

kernel: Any = numba.njit(cache=True, nogil=True, error_model="numpy")
parallel_kernel: Any = numba.njit(cache=True, nogil=True, parallel=True)


def threads() -> int:
    """Give this thread's next kernel as many threads as torch has, and return the count."""
    wanted = torch.get_num_threads()
    count = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(count)
    if torch.get_num_threads() != wanted:  # starting Numba's pool resets the shared OpenMP count
        torch.set_num_threads(wanted)
    return int(count)


class _Lanes(types.Type):
    pass


_lanes = _Lanes("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function for kernels. `None` stands for an array."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(*given: Any) -> Any:
            kinds = [kind or actual for kind, actual in zip(parameters, given, strict=False)]

            def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
                values = [
                    context.make_array(kind)(context, builder, value).data
                    if isinstance(kind, types.Array)
                    else value
                    for kind, value in zip(kinds, arguments, strict=True)
                ]
                return emit(builder, *values)

            return result(*kinds), generate

        # Numba reads the number of arguments from the typing function's signature.
        by_count = (
            lambda _, a: typer(a),
            lambda _, a, b: typer(a, b),
            lambda _, a, b, c: typer(a, b, c),
            lambda _, a, b, c, d: typer(a, b, c, d),
        )
        return intrinsic(by_count[len(parameters) - 1])

    return decorate


def _call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **flags)


def _address(builder: Any, data: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))


@_instruction(_lanes, None, types.int64)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_address(builder, data, offset), align=4)


@_instruction(types.void, None, types.int64, _lanes)
def store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, _address(builder, data, offset), align=4)


@_instruction(types.void, None, types.int64)
def prefetch(builder: Any, data: Any, offset: Any) -> None:
    address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))


@_instruction(_lanes, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return _broadcast(builder, value)


@_instruction(_lanes, None, types.int64, _lanes, _lanes)
def scale_add(builder: Any, data: Any, offset: Any, value: Any, to: Any) -> Any:
    """`data[offset] * value + to`."""
    factor = _broadcast(builder, builder.load(builder.gep(data, [offset])))
    return _call(builder, "llvm.fmuladd.v16f32", _VECTOR, factor, value, to)


@_instruction(_lanes, _lanes, _lanes, _lanes, _lanes)
def if_greater(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


@_instruction(types.int64, _lanes, _lanes)
def greater(builder: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which `a > b`."""
    bits = builder.bitcast(builder.fcmp_ordered(">", a, b), ir.IntType(LANES))
    return builder.zext(bits, ir.IntType(64))


@_instruction(types.int64, types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@_instruction(types.float32, _lanes)
def total(builder: Any, value: Any) -> Any:
    name, zero = "llvm.vector.reduce.fadd.v16f32", ir.FloatType()(0)
    return _call(builder, name, zero.type, zero, value, fastmath=("reassoc",))


def _define(symbol: Any, name: str) -> None:
    apply = _instruction(_lanes, _lanes, _lanes)(
        lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))
    )
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _lanes else None)


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
