"""What is settled before any model is loaded."""

from collections.abc import Callable
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.engine.digest import digest
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.extras import check_extra
from weightsmith.reports.evaluation.data import FEWEST_HELD_OUT
from weightsmith.reports.evaluation.scoring import Scoring
from weightsmith.searching.space import TRIALS, Point, Space
from weightsmith.searching.study import Sampling
from weightsmith.tensors.statistics import are_equal

SAMPLERS = ("grid", "gp", "tpe", "cmaes", "random")
DEFAULT_TRIALS = 20
MOST_AXES_FOR_GP = 12  # past these, it needs more trials than it can model quickly


def choose_sampling(space: Space, sampler: str | None, trials: int | None, seed: int) -> Sampling:
    if sampler is None:
        is_listed = all(variable.choices for variable in space.variables)
        sampler = "grid" if is_listed else "gp" if len(space.axes) <= MOST_AXES_FOR_GP else "cmaes"
    if sampler not in SAMPLERS:
        raise WeightsmithError(f"Unknown sampler {sampler}. Use one of {abridge(SAMPLERS, 10)}.")
    if trials is not None and trials < 1:
        raise WeightsmithError(f"`trials` must be at least 1, not {trials}.")
    TRIALS.check(count := trials or DEFAULT_TRIALS, "`trials`")
    if sampler == "cmaes":
        check_extra(["cmaes"], "search", "`sampler='cmaes'`")
    grid = space.list_grid(count, is_limit=trials is not None) if sampler == "grid" else []
    return Sampling(sampler, len(grid) or count, seed, grid)


def hold_out(scoring: Scoring, share: float) -> tuple[Scoring, list[str]]:
    """Hold out a share of each kind of data if all of them allow it, or else return the reason."""
    if not 0 <= share < 1:
        raise WeightsmithError(f"`holdout` is a share from 0 to below 1, such as 0.25, not {share}.")
    split = replace(scoring, holdout=share)
    few = [name for name, count in split.count_examples("held_out").items() if count < FEWEST_HELD_OUT]
    if not share or not (few or scoring.scorer):
        return split, []
    reason = "the scorer brings its own data" if scoring.scorer else f"{abridge(few)} has too few examples"
    return scoring, [f"nothing is held out, since {reason}; the best trial's score may flatter it"]


def check_each_varies(space: Space, build: Callable[[Point], Checkpoint]) -> None:
    """Refuse a variable that gives the same weights at both ends of its range and between them.

    The others are tried at two values, since one may switch this variable off, as t = 1 does in `(1 - t)*s`.
    """
    starts = space.typical, {axis: variable.alternative for axis, variable in space.axes.items()}
    for variable in space.variables:
        ends = [dict.fromkeys(variable.axes, value) for value in (variable.low, variable.high)]
        if not any(_changes(start, end, build) for start in starts for end in ends):
            raise WeightsmithError(
                f"{variable.name} varies nothing: the weights are the same from {variable.low:g} to {variable.high:g}. "
                "Does the method use it, do the models differ, and is the range wide enough for their dtype?"
            )


def _changes(start: Point, change: Point, build: Callable[[Point], Checkpoint]) -> bool:
    try:
        typical, other = build(start).tensors, build({**start, **change}).tensors
        by_size = sorted(typical, key=lambda name: typical[name].size)
        suspects = (name for name in by_size if digest(typical[name]) != digest(other[name]))
        return typical.keys() != other.keys() or not all(are_equal(typical[name], other[name]) for name in suspects)
    except WeightsmithError:  # it would be a failed trial, which is a difference too
        return True
