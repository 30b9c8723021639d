"""16-bit floats for Numba, which has none. In a kernel bfloat16 travels as uint16 and float16 as int16.

The conversions are the CPU's own where it has them, and otherwise integer arithmetic that LLVM vectorises.
Numba's cache notices changes only in a kernel's own file: after editing this one, delete `__pycache__`.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from weightsmith.kernels.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, Array
from weightsmith.kernels.jit import kernel

__all__ = ["accumulate", "flatten", "from_bits", "kernel", "multiply_add", "narrow", "to_bits", "widen"]

u32, f32 = np.uint32, np.float32

_CARRIERS = {BFLOAT16: np.uint16, FLOAT16: np.int16}


def flatten(array: Array) -> Array:
    """View a float array as kernels take it: one contiguous axis, of a type that `widen` and `narrow` know."""
    if array.dtype in FLOAT8:
        array = array.astype(FLOAT32)
    return np.ascontiguousarray(array).reshape(-1).view(_CARRIERS.get(array.dtype, array.dtype))


def widen(element: Any) -> Any:
    """Convert an element of a flattened array to float32, unless it is float64. Only kernels can call this."""
    raise TypeError("only kernels can call this")


def narrow(value: Any, array: Array) -> Any:
    """Round a value to nearest even, as an element for that flattened array. Only kernels can call this."""
    raise TypeError("only kernels can call this")


def _bitcast(source: Any, target: Any) -> Any:
    def typed(_context: Any, _value: Any) -> Any:
        return target(source), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(target)
        )

    return intrinsic(typed)


to_bits = _bitcast(types.float32, types.uint32)
from_bits = _bitcast(types.uint32, types.float32)


def _native_from_float16(_context: Any, _element: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), generate


def _native_to_float16(_context: Any, _value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.int16(types.float32), generate


def _choose_float16_conversions() -> tuple[Any, Any]:
    """Use the CPU's instructions only where it has them, since Numba does not link LLVM's substitutes."""
    with suppress(ImportError, AttributeError, ValueError):  # this is not a public interface of Numba
        from numba.core.registry import cpu_target

        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
            return intrinsic(_native_from_float16), intrinsic(_native_to_float16)
    return _from_float16, _to_float16


@kernel
def _from_float16(element: Any) -> Any:
    magnitude = u32(u32(element & 0x7FFF) << u32(13))
    normal = u32(magnitude + u32(0x38000000))
    subnormal = to_bits(from_bits(u32(normal + u32(0x00800000))) - f32(2.0**-14))
    bits = subnormal if magnitude < u32(0x00800000) else normal
    bits = u32(magnitude | u32(0x7F800000)) if magnitude >= u32(0x0F800000) else bits
    return from_bits(u32(bits | u32(u32(element & 0x8000) << u32(16))))


@kernel
def _to_float16(value: Any) -> Any:
    magnitude = u32(to_bits(value) & u32(0x7FFFFFFF))
    odd = u32(u32(magnitude >> u32(13)) & u32(1))
    normal = u32(u32(magnitude + u32(0xC8000FFF) + odd) >> u32(13))
    # Adding 0.5 makes the FPU shift a subnormal's digits to the end of the word, and round them.
    subnormal = u32(to_bits(from_bits(magnitude) + f32(0.5)) - u32(0x3F000000))
    bits = subnormal if magnitude < u32(0x38800000) else normal
    bits = u32(0x7C00) if magnitude >= u32(0x47800000) else bits
    bits = u32(0x7E00) if magnitude > u32(0x7F800000) else bits
    return np.int16(bits | u32(u32(to_bits(value) >> u32(16)) & u32(0x8000)))


@kernel
def _to_bfloat16(value: Any) -> Any:
    bits = to_bits(value)
    rounded = u32(bits + u32(0x7FFF) + u32(u32(bits >> u32(16)) & u32(1)))
    return np.uint16((rounded if value == value else u32(0x7FC00000)) >> u32(16))


@kernel
def _round_to_odd(value: Any) -> Any:
    """Round float64 to float32, such that rounding again to 16 bits equals rounding only once."""
    nearest = f32(value)
    if nearest == value or value != value:
        return nearest
    return from_bits(u32(u32(to_bits(nearest) - u32(abs(nearest) > abs(value))) | u32(1)))


def _widen(element: Any) -> Any:
    if element == types.uint16:
        return lambda element: from_bits(u32(u32(element) << u32(16)))
    if element == types.int16:
        from_float16, _ = _choose_float16_conversions()
        return lambda element: from_float16(element)
    return lambda element: element


def _narrow(value: Any, array: Any) -> Any:
    if isinstance(array.dtype, types.Float):
        to_float = array.dtype
        return lambda value, array: to_float(value)
    to_16_bits = _to_bfloat16 if array.dtype == types.uint16 else _choose_float16_conversions()[1]
    if value == types.float64:
        return lambda value, array: to_16_bits(_round_to_odd(value))
    return lambda value, array: to_16_bits(value)


overload(widen, strict=False)(_widen)
overload(narrow, strict=False)(_narrow)


def _add_in_any_order(_context: Any, total: Any, _term: Any) -> Any:
    return total(total, total), lambda _, builder, __, args: builder.fadd(*args, flags=("reassoc",))


# `total + term` in any order, so that a sum vectorises without loosening the arithmetic around it.
accumulate = intrinsic(_add_in_any_order)


def _multiply_and_add(_context: Any, _left: Any, _right: Any, total: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(*args[:2], flags=("contract",)), args[2], flags=("contract",))

    return total(total, total, total), generate


# `left * right + total`, in one instruction and with one rounding where the CPU has that.
multiply_add = intrinsic(_multiply_and_add)
