"""Inside a kernel: typed pointers, the half types, and an exponential that vectorises.

A kernel gets addresses, which cost far less to pass than arrays, and a `token`: a scalar whose type stands for the
dtype. Numba has no half types, so uint16 stands for bfloat16 and int16 for float16.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import overload

Pointer = Any
intrinsic: Any = numba.extending.intrinsic  # Callers leave out its first argument, which mypy cannot know.
_FLOAT, _INT32, _INT16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)

# Sums may be reordered, so that they vectorise. The other fast-math flags would assume away NaN and infinity.
inline = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)
summing = numba.njit(error_model="numpy", fastmath={"contract", "reassoc", "nsz"})
looping = numba.njit(error_model="numpy", fastmath={"contract"})


@intrinsic
def pointer(_: Any, address: Any, token: Any) -> Any:
    result = types.CPointer(types.unliteral(token))
    return result(types.int64, token), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@intrinsic
def advance(_: Any, start: Any, count: Any) -> Any:
    return start(start, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


def _accumulator(element: Any) -> Any:
    return types.float64 if element == types.float64 else types.float32


@intrinsic
def wide(_: Any, value: Any, like: Any) -> Any:
    """The value in the dtype that a token, or a pointer's elements, accumulate in."""
    result = _accumulator(like.dtype if isinstance(like, types.CPointer) else like)
    return result(value, like), lambda context, builder, signature, args: context.cast(builder, args[0], value, result)


@intrinsic
def load(_: Any, start: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(builder.gep(args[0], [args[1]]))
        if start.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(value, _INT32), _INT32(16)), _FLOAT)
        return builder.fpext(builder.bitcast(value, ir.HalfType()), _FLOAT) if start.dtype == types.int16 else value

    return _accumulator(start.dtype)(start, types.int64), generate


@intrinsic
def store(_: Any, start: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[2]
        if start.dtype == types.uint16:  # to nearest, ties to even
            bits = builder.bitcast(value, _INT32)
            odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
            rounded = builder.lshr(builder.add(builder.add(bits, _INT32(0x7FFF)), odd), _INT32(16))
            value = builder.trunc(
                builder.select(builder.fcmp_unordered("uno", value, value), _INT32(0x7FC0), rounded), _INT16
            )
        elif start.dtype == types.int16:
            value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), _INT16)
        builder.store(value, builder.gep(args[0], [args[1]]))
        return context.get_dummy_value()

    return types.void(start, types.int64, _accumulator(start.dtype)), generate


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """A maximum that vectorises. It may pass over a NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        function = builder.module.declare_intrinsic("llvm.maxnum", [kind], ir.FunctionType(kind, [kind, kind]))
        return builder.call(function, args, fastmath=("nsz",))

    return a(a, a), generate


@intrinsic
def minus(_: Any, a: Any, b: Any) -> Any:
    """A difference that stays one inside a reordered sum, where the compiler would factor out `b` and lose digits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        function = builder.module.declare_intrinsic("llvm.fma", [kind], ir.FunctionType(kind, [kind] * 3))
        return builder.call(function, [args[1], kind(-1), args[0]], fastmath=("contract",))

    return a(a, a), generate


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.add(builder.fptosi(args[0], _INT32), _INT32(127))
        return builder.bitcast(builder.shl(biased, _INT32(23)), _FLOAT)

    return types.float32(types.float32), generate


def exp_below_zero(x: Any) -> Any:
    raise NotImplementedError("It exists only inside kernels.")


@overload(exp_below_zero, jit_options={"fastmath": {"contract"}, "forceinline": True})
def _exp_below_zero(x: Any) -> Any:
    """Numba's own exp is a scalar call. For float32 this splits off a power of two and sums the Taylor series."""

    def exact(x: Any) -> Any:
        return np.exp(x)

    f = np.float32
    c2, c3, c4, c5, c6, c7 = (f(1 / factorial) for factorial in (2, 6, 24, 120, 720, 5040))

    def exp(x: Any) -> Any:
        n = np.rint((x if x > f(-87) else f(-87)) * f(1.4426950408889634))
        r = (x - n * f(0.693359375)) + n * f(2.12194440e-4)  # ln 2 in two parts
        series = f(1) + r * (f(1) + r * (c2 + r * (c3 + r * (c4 + r * (c5 + r * (c6 + r * c7))))))
        return f(0) if x < f(-87) else series * _power_of_two(n)

    return exact if x == types.float64 else exp
