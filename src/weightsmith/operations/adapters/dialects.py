"""The libraries whose adapters we read."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, cast

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.operations.adapters.edits import Patch

# From the format that an adapter was read by to the module of this package that understands it.
DIALECTS = {"huggingface": "peft", "paddle": "paddle", "mlx_adapter": "mlx"}
# The orders of lora_B's columns on fused experts, by Unsloth's names. The first is PEFT's.
RANK_MAJOR, GROUPED_BY_EXPERT = EXPERT_LAYOUTS = ("rank_major", "grouped_by_expert")


@dataclass(frozen=True)
class AdapterOptions:
    """What the user says about the adapters, where their files leave something open."""

    rename: Mapping[str, str] = field(default_factory=dict)  # replaces parts of their names
    qlora: str | None = None
    ignore_options: Sequence[str] = ()
    expert_layout: str | None = None


class Dialect(Protocol):
    def find_base_name(self, adapter: Checkpoint) -> str | None:
        """Find the folder or Hub id that the adapter says it was trained on."""

    def list_unknown_options(self, adapter: Checkpoint) -> list[str]:
        """List the options that the adapter's config sets, and whose effect we do not know."""

    def as_trained(self, base: Checkpoint, adapter: Checkpoint, qlora: str | None) -> Checkpoint:
        """Return the base as training saw it: after a round trip through that 4-bit type, if there is one."""

    def lower(self, adapter: Checkpoint, base: Checkpoint, options: AdapterOptions) -> Patch:
        """Account for every tensor and known option of the adapter, or refuse."""


def import_dialect(adapter: Checkpoint) -> Dialect:
    module = DIALECTS[adapter.expect(Kind.ADAPTER).format]
    return cast(Dialect, importlib.import_module(f"weightsmith.operations.adapters.{module}"))
