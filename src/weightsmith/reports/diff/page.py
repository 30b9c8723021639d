"""A diff as one HTML page. Jinja escapes every value, and the page's policy allows no request and no other script."""

import base64
import hashlib
import math
from importlib.resources import files
from typing import TYPE_CHECKING

import jinja2
from markupsafe import Markup

from weightsmith.errors import abridge, escape
from weightsmith.reports import wording
from weightsmith.reports.diff.distance import Distance, sum_distances
from weightsmith.reports.diff.heat import find_top_of_scale, group_by_stack, heat

if TYPE_CHECKING:
    from weightsmith.reports.diff.result import Diff

MOST_ROWS = 3000  # a large mixture of experts has thirty times as many tensors, which would stall a browser


def render_page(diff: "Diff") -> str:
    template, style, script = (
        files(__package__).joinpath(f"page.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_as_text
    )
    formats = (wording.percent, wording.figure, wording.cosine, wording.amount, wording.setting)
    shown = (*formats, abridge, sum_distances, heat)
    environment.filters |= {function.__name__: function for function in shown}
    stacks, outside = group_by_stack(diff.distances)
    cells = (cell for stack in stacks for row in stack.modules.values() for cell in row.values())
    rows = sorted(diff.distances.items(), key=lambda row: _rate(row[1]), reverse=True)
    return environment.from_string(template).render(
        diff=diff,
        stacks=stacks,
        outside=outside,
        top=find_top_of_scale([*cells, *outside.values()]),
        rows=rows[:MOST_ROWS],
        places={name: place for place, name in enumerate(diff.distances)},
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _rate(distance: Distance) -> float:
    return math.inf if distance.changed_not_finite or distance.relative_norm is None else distance.relative_norm


def _as_text(value: object) -> object:
    """Spell out what would be invisible, or would reorder the text around it."""
    return escape(value) if type(value) is str else value
