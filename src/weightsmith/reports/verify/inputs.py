"""What can be checked before torch is imported, which takes seconds."""

from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.extras import check_extra
from weightsmith.history import list_origins
from weightsmith.kernels.dtypes import DType
from weightsmith.naming.roles import find_roles
from weightsmith.sidefiles import CONFIG

LIBRARIES = ("torch", "transformers", "peft", "psutil")


class Inputs(NamedTuple):
    model: Checkpoint
    base: Checkpoint | None = None
    adapter: Checkpoint | None = None
    against: Checkpoint | None = None

    @property
    def models(self) -> list[Checkpoint]:
        return [model for model in (self.model, self.base, self.against) if model]

    @property
    def rows(self) -> int:
        """Ids below this are in the embedding of every model that will run."""
        counts = (self.reference_rows if self.adapter and m is self.base else _count_rows(m) for m in self.models)
        return min(filter(None, counts), default=1)

    @property
    def reference_rows(self) -> int:
        """Of the adapted base or the model to compare with, or 0."""
        if self.base and self.adapter:
            return count_adapter_rows(self.adapter) or _count_rows(self.base)
        return _count_rows(self.against) if self.against else 0


def _count_rows(model: Checkpoint) -> int:
    stated = model.files.setting("vocab_size")
    return stated if type(stated) is int else find_roles(model.tensors).rows


def count_adapter_rows(adapter: Checkpoint) -> int:
    """Count the rows of the embedding or head that the adapter holds whole, if it holds one."""
    return find_roles({name.replace(".base_layer.", "."): tensor for name, tensor in adapter.tensors.items()}).rows


def check_libraries() -> None:
    check_extra(LIBRARIES, "torch", "verify")


def check(inputs: Inputs, dtype: DType) -> None:
    from weightsmith.reports.verify.memory import check_fits  # psutil comes with the extra

    if inputs.adapter:
        if inputs.adapter.expect(Kind.ADAPTER).format != "huggingface":
            raise WeightsmithError(
                f"{inputs.adapter.label} is a {inputs.adapter.format} adapter, which PEFT cannot run."
            )
        _check_loadable(inputs.adapter, "adapter_config.json")
    for model in inputs.models:
        if (format := list_origins(model.expect(Kind.WEIGHTS).history)[0].format) != "huggingface":
            raise WeightsmithError(
                f"{model.label} is in {format} format, and verify tests files as transformers loads them. Write it as "
                "a folder with `weightsmith convert` and verify that, or score it as it is with `weightsmith eval`."
            )
        _check_loadable(model, CONFIG)
        check_fits(model, dtype)


def _check_loadable(checkpoint: Checkpoint, config: str) -> None:
    if list_origins(checkpoint.history)[0].path is None:
        raise WeightsmithError(
            f"verify needs {checkpoint.label} on a disk. Copy it with `weightsmith convert`, then verify the copy."
        )
    if config not in checkpoint.files:
        raise WeightsmithError(
            f"{checkpoint.label} has no {config}, so transformers cannot load it. Give a folder with one."
        )
