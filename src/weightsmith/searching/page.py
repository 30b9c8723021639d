"""A search as one HTML page, with its plots in SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from weightsmith.errors import abridge
from weightsmith.reports import pages
from weightsmith.searching.space import format_number

if TYPE_CHECKING:
    from weightsmith.searching.result import Findings, Standing, Trial

MOST_DOTS = 30_000  # more would stall a browser


class Axis(NamedTuple):
    """`low` and `high` leave a margin around the values."""

    title: str
    low: float
    high: float
    ticks: Sequence[float]

    def place(self, value: float) -> float:
        """Return a value's distance along the axis, in percent."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


class Mark(NamedTuple):
    """A trial or an input. An input with no x is a level, and a failed trial has no y."""

    kind: str
    label: str
    x: float | None
    y: float | None


class Plot(NamedTuple):
    x: Axis
    y: Axis
    marks: Sequence[Mark]


def render_page(findings: "Findings") -> str:
    plots = list(_list_plots(findings))
    shown = plots[: max(1, MOST_DOTS // len(findings.trials))]
    return pages.render(__package__, (format_number,), found=findings, plots=shown, hidden=len(plots) - len(shown))


def _list_plots(found: "Findings") -> Iterator[Plot]:
    """Plot the score against each parameter. Several terms are also plotted alone, and the first two as a trade."""
    terms = found.terms if len(found.terms) > 1 else []
    for term in (None, *terms):
        for axis in found.best.point:
            yield _make_plot(found, axis, term, lambda trial, axis=axis: trial.point[axis], lambda _: None)  # type: ignore[misc]
    if terms:
        first = terms[0]
        yield _make_plot(found, first, terms[1], lambda t: _read(t.standing, first), lambda s: _read(s, first))


def _make_plot(
    found: "Findings",
    title: str,
    term: str | None,
    place_trial: Callable[["Trial"], float | None],
    place_input: Callable[["Standing"], float | None],
) -> Plot:
    scored = (one for one in found.inputs if one.searched.score)
    marks = [Mark("input", one.name, place_input(one.searched), _read(one.searched, term)) for one in scored]
    for trial in sorted(found.trials, key=lambda trial: trial is found.best):  # the best is drawn last, on top
        kind = "best" if trial is found.best else "trial" if trial.standing.score else "failed"
        if (x := place_trial(trial)) is not None:
            label = f"trial {trial.number}: {abridge(trial.describe_values())}"
            marks.append(Mark(kind, label, x, _read(trial.standing, term)))
    xs, ys = [m.x for m in marks if m.x is not None], [m.y for m in marks if m.y is not None]
    return Plot(_make_axis(title, xs), _make_axis(term or found.objective, ys), marks)


def _read(standing: "Standing", term: str | None) -> float | None:
    if not standing.score:
        return None
    value = standing.metrics[term].value if term else standing.score.value
    return value if math.isfinite(value) else None


def _make_axis(title: str, values: Sequence[float]) -> Axis:
    low, high = min(values, default=0), max(values, default=0)
    margin = 0.07 * max(high - low, 1e-6 * abs(high)) or 0.5
    low, high = low - margin, high + margin
    power = math.floor(math.log10((high - low) / 6))
    step = next(size * 10.0**power for size in (1, 2, 5, 10, 20) if (high - low) / (size * 10.0**power) <= 6)
    ticks = [round(index * step, -power) for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(title, low, high, ticks)
