"""Sixteen float32 lanes as one Numba value.

LLVM's own vectoriser keeps no accumulators in registers across a gather, which costs the scan
most of its speed. It lowers these explicit vectors to whatever the processor has. Arrays are
contiguous, float32 unless said, addressed by flat offset, and not bounds-checked.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model
from torch import Tensor

from recsys.ops.kernels import constant, inlined, intrinsic

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)


def in_lanes(vectors: Tensor) -> Tensor:
    """Padded with zeros to a width of whole lanes."""
    missing = -vectors.shape[-1] % LANES
    return F.pad(vectors, (0, missing)) if missing else vectors


@cache
def multiplies_bytes() -> bool:
    """Whether the processor that Numba compiles for has AVX-512 VNNI, for `scale_add` of bytes."""
    return "+avx512vnni" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@intrinsic
def registers(_: Any, width: Any) -> Any:
    """Room for a `fixed` number of floats, which the compiler keeps in registers if they fit.

    It ends with the function that asked for it.
    """

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_VECTOR, -(-width.dtype.size // LANES)))
        return builder.bitcast(room, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(width), generate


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


def _address(builder: Any, data: Any, offset: Any, vector: Any = _VECTOR) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


@_instruction(_lanes, None, types.int64)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_address(builder, data, offset), align=4)


@_instruction(types.void, None, types.int64, _lanes)
def store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, _address(builder, data, offset), align=4)


def _first(builder: Any, count: Any) -> Any:
    lanes = _INTS(list(range(LANES)))
    return builder.icmp_signed("<", lanes, _broadcast(builder, builder.trunc(count, _INT)))


@_instruction(_lanes, None, types.int64, types.int64)
def load_first(builder: Any, data: Any, offset: Any, count: Any) -> Any:
    """At most `count` values, then zeros: for a row's last vector. A known count costs nothing."""
    given = _address(builder, data, offset), _INT(4), _first(builder, count), _VECTOR(None)
    return _call(builder, "llvm.masked.load.v16f32.p0", _VECTOR, *given)


@_instruction(types.void, None, types.int64, types.int64, _lanes)
def store_first(builder: Any, data: Any, offset: Any, count: Any, value: Any) -> None:
    given = value, _address(builder, data, offset), _INT(4), _first(builder, count)
    _call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *given)


@_instruction(types.void, None, types.int64, _lanes)
def store_low_bytes(builder: Any, data: Any, offset: Any, value: Any) -> None:
    """The lowest byte of each lane's bits, into a uint8 array."""
    low = builder.trunc(builder.bitcast(value, _INTS), ir.VectorType(ir.IntType(8), LANES))
    builder.store(low, _address(builder, data, offset, low.type), align=1)


@_instruction(types.void, None, types.int64)
def prefetch(builder: Any, data: Any, offset: Any) -> None:
    address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))


@_instruction(_lanes, None, types.int64)
def load_one(builder: Any, data: Any, offset: Any) -> Any:
    """`data[offset]` in every lane."""
    return _broadcast(builder, builder.load(builder.gep(data, [offset])))


@_instruction(_lanes, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return _broadcast(builder, value)


@_instruction(_lanes, None, types.int64, _lanes, _lanes)
def scale_add(builder: Any, data: Any, offset: Any, value: Any, to: Any) -> Any:
    """`data[offset] * value + to`.

    If `data` is int32, it is four signed bytes, each lane of `value` four unsigned ones, and their
    inner product is added to `to` as an int32.
    """
    factor = _broadcast(builder, builder.load(builder.gep(data, [offset])))
    if factor.type == _VECTOR:
        return _call(builder, "llvm.fmuladd.v16f32", _VECTOR, factor, value, to)
    value, to = builder.bitcast(value, _INTS), builder.bitcast(to, _INTS)
    sums = _call(builder, "llvm.x86.avx512.vpdpbusd.512", _INTS, to, value, factor)
    return builder.bitcast(sums, _VECTOR)


@_instruction(_lanes, None, _lanes)
def as_floats(builder: Any, data: Any, sums: Any) -> Any:
    """What `scale_add` summed from `data`."""
    whole = data.type.pointee == _INT
    return builder.sitofp(builder.bitcast(sums, _INTS), _VECTOR) if whole else sums


@_instruction(types.void, None, types.int64, types.int64)
def order(builder: Any, data: Any, first: Any, second: Any) -> None:
    """Of two vectors in an int64 array, leave each lane's greater value in the first."""
    wide = ir.VectorType(ir.IntType(64), LANES)
    places = [_address(builder, data, offset, wide) for offset in (first, second)]
    values = [builder.load(place, align=8) for place in places]
    for name, place in zip(("smax", "smin"), places, strict=True):
        builder.store(_call(builder, f"llvm.{name}.v16i64", wide, *values), place, align=8)


@_instruction(types.int64, None, types.int64)
def claim(builder: Any, counter: Any, count: Any) -> Any:
    """Add to an int64 array's first value, which threads share, and return what it was."""
    return builder.atomic_rmw("add", counter, count, "monotonic")


@_instruction(_lanes, _lanes, _lanes)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """`b` where either is not a number."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_instruction(types.void, None, types.int64, _lanes)
def raise_to(builder: Any, data: Any, offset: Any, value: Any) -> None:
    """Store the maximum, or either if one is not a number. `maximum` gives a slow masked store."""
    place = _address(builder, data, offset)
    given = value, builder.load(place, align=4)
    most = _call(builder, "llvm.maxnum.v16f32", _VECTOR, *given, fastmath=("nnan", "nsz"))
    builder.store(most, place, align=4)


@_instruction(_lanes, _lanes, _lanes, _lanes, _lanes)
def if_greater(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


@_instruction(types.int64, _lanes, _lanes)
def greater(builder: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which `a > b`."""
    bits = builder.bitcast(builder.fcmp_ordered(">", a, b), ir.IntType(LANES))
    return builder.zext(bits, ir.IntType(64))


@_instruction(_lanes, types.int64, _lanes, _lanes)
def if_first(builder: Any, count: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(_first(builder, count), then, otherwise)


def _zip(half: int) -> Any:
    lanes = [half * LANES // 2 + n // 2 + n % 2 * LANES for n in range(LANES)]
    return _instruction(_lanes, _lanes, _lanes)(
        lambda builder, a, b: builder.shuffle_vector(a, b, _INTS(lanes))
    )


zip_low, zip_high = _zip(0), _zip(1)  # lanes of `a` and `b` in turn, from one half of each


@_instruction(types.int64, types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@_instruction(types.int64, types.int64)
def highest_bit(builder: Any, bits: Any) -> Any:
    return builder.xor(builder.ctlz(bits, cgutils.true_bit), bits.type(63))


@_instruction(types.int64, types.int64)
def count_bits(builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@_instruction(types.float32, _lanes)
def total(builder: Any, value: Any) -> Any:
    name, zero = "llvm.vector.reduce.fadd.v16f32", ir.FloatType()(0)
    return _call(builder, name, zero.type, zero, value, fastmath=("reassoc",))


@_instruction(types.float32, _lanes)
def largest(builder: Any, value: Any) -> Any:
    name = "llvm.vector.reduce.fmax.v16f32"
    return _call(builder, name, ir.FloatType(), value, fastmath=("nnan", "nsz"))


@_instruction(_lanes, _lanes)
def as_exponent(builder: Any, value: Any) -> Any:
    """The power of two whose exponent's bits are the lowest of `value`."""
    bits = builder.shl(builder.bitcast(value, _INTS), _INTS([23] * LANES))
    return builder.bitcast(bits, _VECTOR)


@inlined
def fetch(table: Any, row: int, width: Any) -> None:
    """Prefetch a row of a table of `fixed` width."""
    for column in range(0, constant(width), LANES):
        prefetch(table, row * constant(width) + column)


def _define(symbol: Any, name: str) -> None:
    apply = _instruction(_lanes, _lanes, _lanes)(
        lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))
    )
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _lanes else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
