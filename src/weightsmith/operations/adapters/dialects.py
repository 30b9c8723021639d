"""The libraries whose adapters we read."""

import importlib
from collections.abc import Mapping
from typing import Protocol, cast

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.operations.adapters.edits import Patch

# From the format that an adapter was read by to the module of this package that understands it.
DIALECTS = {"huggingface": "peft", "paddle": "paddle"}


class Dialect(Protocol):
    def find_base_name(self, adapter: Checkpoint) -> str | None:
        """Find the folder or Hub id that the adapter says it was trained on."""

    def as_trained(self, base: Checkpoint, adapter: Checkpoint, qlora: str | None) -> Checkpoint:
        """Return the base as training saw it: after a round trip through that 4-bit type, if there is one."""

    def lower(self, adapter: Checkpoint, base: Checkpoint, renames: Mapping[str, str]) -> Patch:
        """Account for every tensor and option of the adapter, or refuse. `renames` replaces parts of its names."""


def import_dialect(adapter: Checkpoint) -> Dialect:
    module = DIALECTS[adapter.expect(Kind.ADAPTER).format]
    return cast(Dialect, importlib.import_module(f"weightsmith.operations.adapters.{module}"))
