"""Searches for the scale, and the offset, with which a group of values loses least by rounding.

Each row of `values` is a group. The groups are transposed in batches, so that every step of a search, its choices
included, is one vector instruction for eight of them. A value's weight is given, or is a blend of its square, its
magnitude and its group's root mean square. A group that is not finite gets a scale of NaN.
"""

from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.floats import multiply_add
from weightsmith.kernels.jit import kernel

f32 = np.float32

_LANES = 128  # groups in a batch; with their weights they fit in the first-level cache
_ROWS = 8  # values of each group whose sums stay in registers


@kernel
def _transpose(values: Array, start: int, out: Array) -> None:
    for lane in range(min(_LANES, values.shape[0] - start)):
        group = values[start + lane]
        for j in range(group.size):
            out[j, lane] = group[j]


@kernel
def _load(values: Array, weights: Any, blend: Any, start: int, x: Array, w: Array, squares: Array) -> None:
    _transpose(values, start, x)
    squares[:] = 0
    for j in range(x.shape[0]):
        for k in range(_LANES):
            squares[k] += x[j, k] * x[j, k]
    if weights is not None:
        _transpose(weights, start, w)
        return
    for k in range(_LANES):
        squares[k] = np.sqrt(squares[k] / f32(x.shape[0]))
    of_square, of_magnitude, of_group = f32(blend[0]), f32(blend[1]), f32(blend[2])
    for j in range(x.shape[0]):
        for k in range(_LANES):
            w[j, k] = (of_square * abs(x[j, k]) + of_magnitude) * abs(x[j, k]) + of_group * squares[k]


@kernel
def _round(value: Any, low: Any, high: Any) -> Any:
    return min(max(np.rint(value), low), high)


@kernel
def _replace(values: Array, others: Array, losses: Array, other_losses: Array, one: Any) -> None:
    """Take the others where they lose less. Without the factor of one this becomes masked stores, which are slow."""
    for k in range(_LANES):
        value, other = values[k], others[k]
        values[k] = (other if other_losses[k] < losses[k] else value) * one


@kernel
def _keep_least(losses: Array, others: Array) -> None:
    for k in range(_LANES):
        losses[k] = min(losses[k], others[k])


@kernel
def _sum_fit(x: Array, w: Array, start: Any, factor: Array, low: Any, high: Any, sums: Array) -> None:
    """Round `(x - start) * factor` to codes, and fill the rows of `sums` with those of w*l, w*l*l and w*l*x."""
    values, weights, totals = x.reshape(-1), w.reshape(-1), sums.reshape(-1)  # constant strides need no checks
    totals[:] = 0
    for first in range(0, values.size, _ROWS * _LANES):
        xs, ws = values[first : first + _ROWS * _LANES], weights[first : first + _ROWS * _LANES]
        for k in range(_LANES):
            sum_l, sum_ll, sum_xl = totals[k], totals[_LANES + k], totals[2 * _LANES + k]
            for j in range(_ROWS):
                value = xs[j * _LANES + k]
                code = _round((value if start is None else value - start[k]) * factor[k], low, high)
                weighted = ws[j * _LANES + k] * code
                sum_l = multiply_add(ws[j * _LANES + k], code, sum_l)
                sum_ll, sum_xl = multiply_add(weighted, code, sum_ll), multiply_add(weighted, value, sum_xl)
            totals[_LANES + k], totals[2 * _LANES + k] = sum_ll, sum_xl
            if start is not None:
                totals[k] = sum_l


@kernel
def search_scales(values: Array, weights: Any, blend: Any, bounds: Any, targets: Array, scales: Array) -> None:
    """Try mapping the value of largest magnitude to each target, and keep the best fit by weighted least squares.

    With one target nothing is fitted: the scale is that value over the target.
    """
    low, high = f32(bounds[0]), f32(bounds[1])
    x, w = np.zeros((values.shape[1], _LANES), f32), np.zeros((values.shape[1], _LANES), f32)
    state, sums = np.empty((7, _LANES), f32), np.empty((3, _LANES), f32)
    squares, peak, factor, best, scale = state[0], state[1], state[2], state[3], state[4]
    fitted, error, sum_ll, sum_xl = state[5], state[6], sums[1], sums[2]
    for start in range(0, values.shape[0], _LANES):
        _load(values, weights, blend, start, x, w, squares)
        peak[:] = 0
        for j in range(x.shape[0]):
            for k in range(_LANES):
                value, largest = x[j, k], peak[k]
                peak[k] = value if abs(value) > abs(largest) else largest
        for k in range(_LANES):
            scale[k], best[k] = peak[k] / targets[0], 0
        for target in targets if targets.size > 1 else targets[:0]:
            for k in range(_LANES):
                factor[k] = target / peak[k]
            _sum_fit(x, w, None, factor, low, high, sums)
            for k in range(_LANES):
                fitted[k] = sum_xl[k] / sum_ll[k]
                error[k] = -fitted[k] * sum_xl[k]  # less the part that no fit changes
            _replace(scale, fitted, best, error, high / high)
            _keep_least(best, error)
        for k in range(min(_LANES, values.shape[0] - start)):
            scales[start + k] = scale[k] + 0 * squares[k]


@kernel
def polish_scales(values: Array, blend: Any, bounds: Any, passes: int, scales: Array) -> None:
    """Start from the scales given, and set each code in turn to suit the scale of the others, if that fits better."""
    low, high, zero = f32(bounds[0]), f32(bounds[1]), f32(0)
    shape = (values.shape[1], _LANES)
    x, w, codes, state = np.zeros(shape, f32), np.zeros(shape, f32), np.zeros(shape, f32), np.ones((4, _LANES), f32)
    squares, factor, sum_xl, sum_ll = state[0], state[1], state[2], state[3]
    for start in range(0, values.shape[0], _LANES):
        _load(values, None, blend, start, x, w, squares)
        batch = scales[start : start + _LANES]
        for k in range(batch.size):
            factor[k], sum_xl[k], sum_ll[k] = f32(1) / batch[k], 0, 0
        for j in range(x.shape[0]):
            x0, w0, l0 = x[j], w[j], codes[j]
            for k in range(_LANES):
                l0[k] = code = _round(x0[k] * factor[k], low, high)
                sum_xl[k] += w0[k] * code * x0[k]
                sum_ll[k] += w0[k] * code * code
        for step in range(passes * x.shape[0]):
            x0, w0, l0 = x[step % x.shape[0]], w[step % x.shape[0]], codes[step % x.shape[0]]
            for k in range(_LANES):
                old = l0[k], sum_xl[k], sum_ll[k]
                xl, ll = old[1] - w0[k] * old[0] * x0[k], old[2] - w0[k] * old[0] * old[0]
                code = _round(x0[k] * ll / xl, low, high)
                new = code, xl + w0[k] * code * x0[k], ll + w0[k] * code * code
                is_better = (xl > zero) & (new[2] > zero) & (new[1] * new[1] * old[2] > old[1] * old[1] * new[2])
                l0[k], sum_xl[k], sum_ll[k] = new if is_better else old
        for k in range(batch.size):
            batch[k] = sum_xl[k] / sum_ll[k] if sum_ll[k] > zero else batch[k]


@kernel
def _sum_absolute_errors(x: Array, w: Array, factor: Array, start: Array, top: Any, fit: Any, out: Array) -> None:
    scale, offset = fit
    out[:] = 0
    for j in range(x.shape[0]):
        values, weights = x[j], w[j]
        for k in range(_LANES):
            code = _round((values[k] - start[k]) * factor[k], f32(0), top)
            out[k] += weights[k] * abs(scale[k] * code + offset[k] - values[k])


@kernel
def search_offsets(
    values: Array, weights: Any, blend: Any, is_absolute: bool, targets: Array, scales: Array, offsets: Array
) -> None:
    """Map each group's range, from zero or below, to the codes up to the first target, and then try the others.

    Each fits a scale and an offset of at most zero, and a better fit's offset is the start of the later ranges.
    """
    zero, top = f32(0), targets[0]
    x, w = np.zeros((values.shape[1], _LANES), f32), np.zeros((values.shape[1], _LANES), f32)
    state, sums = np.empty((11, _LANES), f32), np.empty((3, _LANES), f32)
    squares, highest, factor, scale, offset, best = state[0], state[1], state[2], state[3], state[4], state[5]
    sum_w, sum_x, new_scale, new_offset, error = state[6], state[7], state[8], state[9], state[10]
    sum_l, sum_ll, sum_xl = sums[0], sums[1], sums[2]
    for start in range(0, values.shape[0], _LANES):
        _load(values, weights, blend, start, x, w, squares)
        for k in range(_LANES):
            highest[k], offset[k], sum_w[k], sum_x[k], best[k] = -np.inf, 0, 0, 0, np.inf
        for j in range(x.shape[0]):
            x0, w0 = x[j], w[j]
            for k in range(_LANES):
                highest[k], offset[k] = max(highest[k], x0[k]), min(offset[k], x0[k])
                sum_w[k] += w0[k]
                sum_x[k] += w0[k] * x0[k]
        for k in range(_LANES):
            new_scale[k] = scale[k] = (highest[k] - offset[k]) / top
            new_offset[k] = offset[k]
        for trial in range(targets.size if targets.size > 1 else 0):
            for k in range(_LANES):
                factor[k] = targets[trial] / (highest[k] - offset[k])
            _sum_fit(x, w, offset, factor, zero, top, sums)
            for k in range(_LANES if trial else 0):
                determinant = sum_w[k] * sum_ll[k] - sum_l[k] * sum_l[k]
                inverse = f32(1) / determinant if determinant > zero else f32(np.nan)
                shift = (sum_ll[k] * sum_x[k] - sum_l[k] * sum_xl[k]) * inverse
                free, pinned = (sum_w[k] * sum_xl[k] - sum_x[k] * sum_l[k]) * inverse, sum_xl[k] / sum_ll[k]
                new_scale[k], new_offset[k] = pinned if shift > zero else free, zero if shift > zero else shift
            if is_absolute:
                _sum_absolute_errors(x, w, factor, offset, top, (new_scale, new_offset), error)
            for k in range(0 if is_absolute else _LANES):  # the squared error, less the part that no fit changes
                s, m, two = new_scale[k], new_offset[k], f32(2)
                error[k] = s * (s * sum_ll[k] + two * (m * sum_l[k] - sum_xl[k])) + m * (m * sum_w[k] - two * sum_x[k])
            _replace(scale, new_scale, best, error, top / top)
            _replace(offset, new_offset, best, error, top / top)
            _keep_least(best, error)
        for k in range(min(_LANES, values.shape[0] - start)):
            scales[start + k], offsets[start + k] = scale[k] + 0 * squares[k], offset[k]
