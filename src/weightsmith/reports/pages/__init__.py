"""Reports as single HTML files. Jinja escapes every value, and the policy allows no request and no other script."""

import base64
import hashlib
from collections.abc import Callable, Iterable
from importlib.resources import files

import jinja2
from markupsafe import Markup

from weightsmith.errors import escape


def render(package: str, filters: Iterable[Callable[..., object]], **values: object) -> str:
    """Fill in a package's page.html, which extends base.html, and style it with base.css and its own page.css."""
    environment = jinja2.Environment(
        loader=jinja2.DictLoader({"base.html": _read(__name__, "base.html")}),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.filters |= {function.__name__: function for function in filters}
    script = _read(__name__, "tables.js")
    return environment.from_string(_read(package, "page.html")).render(
        style=Markup(_read(__name__, "base.css") + _read(package, "page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )


def _read(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    """Spell out what would be invisible, or would reorder the text around it."""
    return escape(value) if type(value) is str else value
