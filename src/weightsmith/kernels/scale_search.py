"""Searches for the scale, and the offset, with which a group of values loses least by rounding.

Each row of `values` is a group. The groups are transposed in batches, so that every step of a search, its choices
included, is one vector instruction for eight of them. A value's weight is given, or is a blend of its square, its
magnitude and its group's root mean square. A group that is not finite gets a scale of NaN.
"""

from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.jit import kernel

f32 = np.float32

_LANES = 96  # groups in a batch; with their weights they fit in the first-level cache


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
def search_scales(values: Array, weights: Any, blend: Any, bounds: Any, targets: Array, scales: Array) -> None:
    """Try mapping the value of largest magnitude to each target, and keep the best fit by weighted least squares.

    With one target nothing is fitted: the scale is that value over the target.
    """
    low, high = f32(bounds[0]), f32(bounds[1])
    x, w, state = (
        np.zeros((values.shape[1], _LANES), f32),
        np.zeros((values.shape[1], _LANES), f32),
        np.empty((7, _LANES), f32),
    )
    squares, peak, factor, sum_xl, sum_ll, best, scale = (
        state[0],
        state[1],
        state[2],
        state[3],
        state[4],
        state[5],
        state[6],
    )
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
                factor[k], sum_xl[k], sum_ll[k] = target / peak[k], 0, 0
            for j in range(0, x.shape[0], 2):  # two at a time, to halve the stores
                x0, x1, w0, w1 = x[j], x[j + 1], w[j], w[j + 1]
                for k in range(_LANES):
                    l0, l1 = _round(x0[k] * factor[k], low, high), _round(x1[k] * factor[k], low, high)
                    a, b = w0[k] * l0, w1[k] * l1
                    sum_xl[k] += a * x0[k] + b * x1[k]
                    sum_ll[k] += a * l0 + b * l1
            for k in range(_LANES):
                fitted, old_scale, old_best = sum_xl[k] / sum_ll[k], scale[k], best[k]
                is_better = fitted * sum_xl[k] > old_best
                scale[k], best[k] = fitted if is_better else old_scale, fitted * sum_xl[k] if is_better else old_best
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
    x, w, state = (
        np.zeros((values.shape[1], _LANES), f32),
        np.zeros((values.shape[1], _LANES), f32),
        np.empty((14, _LANES), f32),
    )
    squares, highest, factor, scale, offset, best = state[0], state[1], state[2], state[3], state[4], state[5]
    sum_w, sum_x, sum_l, sum_ll, sum_xl = state[6], state[7], state[8], state[9], state[10]
    new_scale, new_offset, error = state[11], state[12], state[13]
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
                factor[k], sum_l[k], sum_ll[k], sum_xl[k] = targets[trial] / (highest[k] - offset[k]), 0, 0, 0
            for j in range(0, x.shape[0], 2):
                x0, x1, w0, w1 = x[j], x[j + 1], w[j], w[j + 1]
                for k in range(_LANES):
                    l0 = _round((x0[k] - offset[k]) * factor[k], zero, top)
                    l1 = _round((x1[k] - offset[k]) * factor[k], zero, top)
                    a, b = w0[k] * l0, w1[k] * l1
                    sum_l[k] += a + b
                    sum_ll[k] += a * l0 + b * l1
                    sum_xl[k] += a * x0[k] + b * x1[k]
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
            for k in range(_LANES):
                old, new = (scale[k], offset[k], best[k]), (new_scale[k], new_offset[k], error[k])
                scale[k], offset[k], best[k] = new if new[2] < old[2] else old
        for k in range(min(_LANES, values.shape[0] - start)):
            scales[start + k], offsets[start + k] = scale[k] + 0 * squares[k], offset[k]
