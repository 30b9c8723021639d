"""The layout file, and choosing one."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from weightsmith.checkpoint import Checkpoint, PipelineInfo
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.limits import Limit
from weightsmith.naming.pipeline_layouts.sizes import FORMULA, list_names, split_terms
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.local import open_local_file

VERSION = 1
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
LAYOUT_FILE = Limit(100_000, "bytes in a layout file")

_one_or_more = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Formula = Annotated[str, StringConstraints(pattern=FORMULA, max_length=200)]
Formulas = Annotated[list[Formula], Field(min_length=1, max_length=16), _one_or_more]
Names = Annotated[list[str], Field(max_length=16), _one_or_more]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class TensorSpec(_Strict):
    """One key of a layer's file."""

    name: Names = []
    formerly: Names = []
    shape: Formulas
    split: Annotated[int, Field(ge=0)] | None = None
    pad: Annotated[int, Field(ge=1, le=65536)] | None = None
    summed_if: Formula | None = None
    optional: bool = False
    tied_to: str | None = None
    when_tied: Literal["shared", "copied", "omitted"] = "shared"

    @model_validator(mode="after")
    def _is_reversible(self) -> "TensorSpec":
        if self.split is not None and (self.split >= len(self.shape) or self.summed_if):
            raise ValueError("split must be an axis of the shape, and does not go with summed_if")
        count = 0 if self.split is None else len(split_terms(self.shape[self.split]))
        if len(self.name) > 1 and (len(self.name) != count or self.tied_to):
            raise ValueError("several names need a split axis with one term for each, and cannot be tied")
        if self.pad and count != 1:
            raise ValueError("pad needs a split axis with one term")
        return self


class LayerSpec(_Strict):
    index: Formula
    prefix: str = ""
    tensors: Annotated[dict[str, TensorSpec], Field(max_length=256)]

    @property
    def is_block(self) -> bool:
        return "i" in list_names(self.index)


class Layout(_Strict):
    version: Literal[1]
    name: str
    model_types: Names = []
    blocks: Formula
    sizes: dict[str, Formulas] = {}
    layers: Annotated[list[LayerSpec], Field(min_length=1, max_length=32)]


def read_layout(name_or_path: str | os.PathLike[str]) -> Layout:
    text = os.fspath(name_or_path)
    return _read_built_in(text) if text in BUILT_IN else _read(os.path.expanduser(text))


@cache
def _read_built_in(name: str) -> Layout:
    return _read(str(BUILT_IN[name]))


def _read(path: str) -> Layout:
    if not os.path.isfile(path):
        raise WeightsmithError(f"The layout {path} is neither a file nor one of {', '.join(BUILT_IN)}.")
    source = open_local_file(path)
    LAYOUT_FILE.check(source.size, path)
    try:
        return _validate(yaml.safe_load(source.contents()), path)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        advice = "\nIndent with spaces: YAML allows no tabs there." if "character '\\t'" in str(error) else ""
        raise WeightsmithError(f"{path} is not valid YAML: {error}{advice}") from None


def with_layout(model: Checkpoint, layout: Layout, pp: int | None = None, tp: int | None = None) -> Checkpoint:
    """Keep a built-in layout's name in the record, or the whole of another, so that reading needs no other file."""
    is_built_in = layout.name in BUILT_IN and layout == read_layout(layout.name)
    table = layout.name if is_built_in else layout.model_dump(exclude_defaults=True)
    return replace(model, pipeline=PipelineInfo(table, pp, tp))


def _recall_layout(model: Checkpoint) -> Layout | None:
    if not model.pipeline:
        return None
    table = model.pipeline.layout
    is_built_in = isinstance(table, str) and table in BUILT_IN
    return read_layout(str(table)) if is_built_in else _validate(table, f"The layout in the record of {model.label}")


def _validate(contents: Any, where: str) -> Layout:
    version = contents.get("version") if isinstance(contents, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise WeightsmithError(f"{where} is a layout of version {version}. Upgrade weightsmith to read it.")
    try:
        return Layout.model_validate(contents)
    except ValidationError as error:
        problems = (
            f"{' > '.join(map(str, problem['loc'])) or 'the top'}: "
            + ("not a formula such as `a * b + 1`" if "pattern" in problem["type"] else problem["msg"])
            for problem in error.errors()
        )
        raise WeightsmithError(f"{where} is not a valid layout. At {abridge(problems)}.") from None


def read_built_in_layouts() -> Iterator[Layout]:
    return map(read_layout, BUILT_IN)


def choose_layout(model: Checkpoint) -> Layout:
    """Choose the layout that the model was last stored in, or else the built-in one for its type."""
    if layout := _recall_layout(model):
        return layout
    model_type = model.files.config.get("model_type")
    if layout := next((layout for layout in read_built_in_layouts() if model_type in layout.model_types), None):
        return layout
    raise WeightsmithError(
        f"No built-in layout is meant for the model type {model_type} in the {CONFIG} of {model.label}. "
        f"Give `layout` with one of {', '.join(BUILT_IN)}, or with a layout file of your own."
    )
