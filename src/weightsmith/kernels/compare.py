"""Everything that `diff` measures, in one pass over two arrays and in float64."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.floats import flatten, widen
from weightsmith.kernels.jit import kernel


def compare(a: Array, b: Array, parts: int) -> Array:
    """Compute ten figures for each of `parts` equal runs of two float arrays.

    Over the places where both are finite: the sums of a², b², ab and (b - a)², and the largest |b - a|.
    Then the counts of places that changed, that are not finite in a, and in b, of those that changed from or to
    such a value, and of all places. NaN equals NaN here.
    """
    figures = np.zeros((parts, 10))
    figures[:, 9] = a.size // parts
    a, b = flatten(a).reshape(parts, -1), flatten(b).reshape(parts, -1)
    _compare_finite(figures, a, b)
    for part in np.flatnonzero(~np.isfinite(figures[:, 0] + figures[:, 1])):
        _compare_any(figures[part], a[part], b[part])
    return figures


def _larger(_context: Any, first: Any, _second: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flags = ("nnan", "nsz")
        return builder.select(builder.fcmp_ordered(">", *args, flags=flags), *args, flags=flags)

    return first(first, first), generate


def _add_product(_context: Any, total: Any, _first: Any, _second: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flags = ("reassoc", "contract")
        return builder.fadd(args[0], builder.fmul(*args[1:], flags=("contract",)), flags=flags)

    return total(total, total, total), generate


# `total + first * second` in any order, and as one instruction where the CPU has it.
add_product = intrinsic(_add_product)
# `max` in any order, so that it vectorises. Its result means nothing once it has met a NaN.
larger = intrinsic(_larger)


@kernel
def _compare_finite(figures: Array, a: Array, b: Array) -> None:
    for part in range(len(figures)):
        a_part, b_part = a[part], b[part]
        aa = bb = ab = dd = largest = 0.0
        changed = 0
        for i in range(a_part.size):
            x, y = np.float64(widen(a_part[i])), np.float64(widen(b_part[i]))
            aa, bb, ab = add_product(aa, x, x), add_product(bb, y, y), add_product(ab, x, y)
            dd = add_product(dd, y - x, y - x)
            largest = larger(largest, abs(y - x))
            changed += x != y
        for column, figure in enumerate((aa, bb, ab, dd, largest, float(changed))):
            figures[part, column] = figure


@kernel
def _compare_any(figures: Array, a: Array, b: Array) -> None:
    for column in range(9):
        figures[column] = 0
    for i in range(a.size):
        x, y = np.float64(widen(a[i])), np.float64(widen(b[i]))
        changed = x != y and (x == x or y == y)
        figures[5] += changed
        if np.isfinite(x) and np.isfinite(y):
            for column, term in enumerate((x * x, y * y, x * y, (y - x) * (y - x))):
                figures[column] += term
            figures[4] = max(figures[4], abs(y - x))
        else:
            figures[6] += not np.isfinite(x)
            figures[7] += not np.isfinite(y)
            figures[8] += changed
