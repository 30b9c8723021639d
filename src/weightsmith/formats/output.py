"""What a format hands to the engine: files that can write themselves, front to back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np

from weightsmith.storage.sink import FileSink, Sink, copy_bytes
from weightsmith.storage.source import Source
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.stored import Stored
from weightsmith.tensors.tensor import TILE, Tensor


class OutputFile(Protocol):
    """Picklable, and independent of the other files of its folder."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """Exact where it can be known beforehand, otherwise an upper bound."""

    def write(self, sink: Sink, evaluator: Evaluator) -> None: ...


@dataclass(frozen=True)
class CopiedFile:
    name: str
    source: Source

    @property
    def size(self) -> int:
        return self.source.size

    def write(self, sink: Sink, evaluator: Evaluator) -> None:
        if self.size <= TILE:
            copy_bytes(self.source, 0, self.size, sink)
        else:
            write_tensors({self.name: Stored(np.dtype(np.uint8), (self.size,), self.source, 0)}, 0, sink, evaluator)


def write_tensors(tensors: Mapping[str, Tensor], position: int, sink: Sink, evaluator: Evaluator) -> None:
    """Write the tensors end to end, from `position` in the file. Untouched ones share their blocks where they can."""
    shared: dict[str, Callable[[], None]] = {}
    for name, tensor in tensors.items():
        if isinstance(sink, FileSink) and isinstance(tensor, Stored) and tensor.strides is None:
            span = tensor.source, tensor.offset, tensor.nbytes
            shared |= {name: partial(sink.share, *span)} if sink.can_share(*span, position) else {}
        position += tensor.nbytes
    for is_shared, names in groupby(tensors, shared.__contains__):
        if is_shared:
            for name in names:
                shared[name]()
        else:
            for _, data in evaluator.stream_bytes({name: tensors[name] for name in names}):
                sink.write(data)


def sort_naturally(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put layer 2 before layer 10, whatever order and sharding the inputs had."""
    digits = re.compile(r"\d+")
    names = sorted(tensors, key=lambda name: digits.sub(lambda number: number[0].zfill(9), name))
    return {name: tensors[name] for name in names}


def split_into_shards(tensors: Mapping[str, Tensor], max_size: int) -> list[dict[str, Tensor]]:
    """Group the tensors into shards of at most `max_size` bytes. A larger tensor gets a shard of its own."""
    groups: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in sort_naturally(tensors).items():
        if groups[-1] and used + tensor.nbytes > max_size:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += tensor.nbytes
    return groups
