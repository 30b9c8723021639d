"""Libraries that only some options need."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from weightsmith.errors import WeightsmithError


def import_extra(module: str, name: str, needed_for: str) -> Any:
    """Import a module that the extra called `name` installs."""
    if not find_spec(module):
        raise WeightsmithError(f'{needed_for} needs {module}. In your weightsmith clone, run pip install ".[{name}]"')
    return import_module(module)
