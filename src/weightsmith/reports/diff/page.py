"""A diff as one HTML page."""

import math
from typing import TYPE_CHECKING

from weightsmith.errors import abridge
from weightsmith.reports import pages, wording
from weightsmith.reports.diff.distance import Distance, sum_distances
from weightsmith.reports.diff.heat import find_top_of_scale, group_by_stack, heat

if TYPE_CHECKING:
    from weightsmith.reports.diff.result import Diff

MOST_ROWS = 3000  # a large mixture of experts has thirty times as many tensors, which would stall a browser


def render_page(diff: "Diff") -> str:
    formats = (wording.percent, wording.figure, wording.cosine, wording.amount, wording.setting)
    stacks, outside = group_by_stack(diff.distances)
    cells = (cell for stack in stacks for row in stack.modules.values() for cell in row.values())
    rows = sorted(diff.distances.items(), key=lambda row: _rate(row[1]), reverse=True)
    return pages.render(
        __package__,
        (*formats, abridge, sum_distances, heat),
        diff=diff,
        stacks=stacks,
        outside=outside,
        top=find_top_of_scale([*cells, *outside.values()]),
        rows=rows[:MOST_ROWS],
        places={name: place for place, name in enumerate(diff.distances)},
    )


def _rate(distance: Distance) -> float:
    return math.inf if distance.changed_not_finite or distance.relative_norm is None else distance.relative_norm
