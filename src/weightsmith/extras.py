"""Libraries that only some options need."""

import importlib.util
from collections.abc import Iterable
from typing import Any

from weightsmith.errors import WeightsmithError, abridge


def check_extra(modules: Iterable[str], name: str, needed_for: str) -> None:
    """Refuse if any of these modules, which the extra called `name` installs, is missing. None is imported."""
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise WeightsmithError(
            f'{needed_for} needs {abridge(missing)}. In your clone of weightsmith, run: pip install ".[{name}]"'
        )


def import_extra(module: str, name: str, needed_for: str) -> Any:
    """Import a module that the extra called `name` installs."""
    check_extra([module], name, needed_for)
    return importlib.import_module(module)
