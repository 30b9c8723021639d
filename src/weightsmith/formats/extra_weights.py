"""Side files that hold weights, such as a projector or a sentence-transformers Dense module."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.containers.safetensors import PYTORCH, SafetensorsFile
from weightsmith.formats.containers.torch_writer import TorchFile
from weightsmith.formats.file_roles import LFS_POINTER, is_extra_weights
from weightsmith.formats.output import CopiedFile, OutputFile
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import Bytes, Source, memory_file
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True)
class ComputedFile(Source):
    """A side file whose tensors are computed as it is written."""

    name: str
    tensors: tuple[tuple[str, Tensor], ...]

    @cached_property
    def _written(self) -> Source:
        """The whole file in memory, which only an exact delta of an unsaved model needs."""
        _make_output(self.name, dict(self.tensors)).write(sink := io.BytesIO(), SERIAL)
        return memory_file(self.label, sink.getvalue())

    @property
    def identity(self) -> str:
        return self._written.identity

    def read(self, offset: int, size: int) -> Bytes:
        return self._written.read(offset, size)


def make_weights_file(name: str, tensors: Mapping[str, Tensor]) -> ComputedFile:
    return ComputedFile(name, _make_output(name, tensors).size, name, tuple(tensors.items()))


def _make_output(name: str, tensors: Mapping[str, Tensor]) -> OutputFile:
    return SafetensorsFile(name, tensors, PYTORCH) if name.endswith(".safetensors") else TorchFile(name, tensors)


def lay_out_side_files(files: SideFiles) -> list[OutputFile]:
    return [
        _make_output(name, dict(file.tensors)) if isinstance(file, ComputedFile) else CopiedFile(name, file)
        for name, file in files.items()
    ]


def read_extra_weights(file: Source, whole: bool = True) -> dict[str, Tensor] | None:
    """Read a file's tensors, or return None. If `whole`, it must hold nothing else, so that it can be written anew."""
    if isinstance(file, ComputedFile):
        return dict(file.tensors)
    try:
        contents = read_weights_file(file)
    except WeightsmithError:  # a voice, a codebook or the like, which can still be copied
        return None
    would_lose = contents.unread or (whole and (contents.ignored or contents.is_nested))
    return contents.tensors if contents.tensors and not would_lose else None


def can_merge(contents: Sequence[Mapping[str, Tensor]]) -> bool:
    """Tell whether several files have the same names and shapes, no quantised weights, and equal integers."""
    first = contents[0]

    def agree(tensor: Tensor, like: Tensor) -> bool:
        if tensor.shape != like.shape or tensor.dtype.itemsize == 1:
            return False
        return like.is_float if tensor.is_float else tensor.dtype == like.dtype and are_equal(tensor, like)

    return bool(first) and all(c.keys() == first.keys() and all(agree(c[k], first[k]) for k in c) for c in contents)


def warn_of_unusable(model: Checkpoint, was_dequantised: bool) -> Checkpoint:
    """Warn of extra weights files that were never downloaded, or that stay quantised while the model does not."""
    files = {name: file for name, file in model.files.items() if is_extra_weights(name)}
    absent = (name for name, file in files.items() if not file.size or file.head(len(LFS_POINTER)) == LFS_POINTER)
    model = model.with_warning(f"empty or Git LFS pointers in {model.name}, so download them again", absent)
    contents = {name: read_extra_weights(file) or {} for name, file in files.items() if was_dequantised}
    quantised = (name for name, tensors in contents.items() if any(t.dtype.itemsize == 1 for t in tensors.values()))
    return model.with_warning(f"still quantised, unlike the main weights of {model.name}", quantised)


class SharedWeights:
    """The extra weights files that several models all have, with tensors of the same names and shapes.

    `unpack` adds their tensors to a model's own, so that any operation treats them alike, and `pack` takes them out.
    """

    def __init__(self, models: Sequence[Checkpoint]) -> None:
        self._files: dict[str, dict[Source, dict[str, Tensor]]] = {}
        if models and all(model.kind is Kind.WEIGHTS for model in models):
            for name in filter(is_extra_weights, models[0].files):
                sources = {model.files[name] for model in models if name in model.files}
                if len(sources) > 1 and all(name in model.files for model in models):
                    self._add(name, sources)

    def _add(self, name: str, sources: Iterable[Source]) -> None:
        contents = {source: read_extra_weights(source) or {} for source in sources}
        if can_merge(list(contents.values())):
            self._files[name] = contents

    def __bool__(self) -> bool:
        return bool(self._files)

    def unpack(self, model: Checkpoint) -> Checkpoint:
        added = {
            _qualify(name, key): tensor
            for name, contents in self._files.items()
            for key, tensor in contents[model.files[name]].items()
        }
        return replace(model, tensors={**model.tensors, **added}) if added else model

    def pack(self, result: Checkpoint) -> Checkpoint:
        tensors, files = dict(result.tensors), {}
        for name, contents in self._files.items():
            keys = sorted(next(iter(contents.values())))
            if taken := {key: tensors.pop(_qualify(name, key)) for key in keys if _qualify(name, key) in tensors}:
                files[name] = make_weights_file(name, taken)
        result = replace(result, tensors=tensors, files=result.files.with_files(files))
        return result.with_note("weights beside the model, merged like its own", files)


def _qualify(file: str, tensor: str) -> str:
    """Name a tensor of a side file, without the dots by which it could pass for a layer or an embedding."""
    return f"{file}/{tensor.replace('.', '/')}"
