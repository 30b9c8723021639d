"""What a format hands to the engine: files that can write themselves, front to back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from weightsmith.storage.sink import Sink
from weightsmith.storage.source import COPY_CHUNK, Source
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import Tensor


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
        for offset in range(0, self.size, COPY_CHUNK):
            sink.write(self.source.read(offset, min(COPY_CHUNK, self.size - offset)).data)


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
