"""Files on another machine, read by range."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from threading import Event

import numpy as np

from weightsmith.storage.source import Bytes, Source

CONNECTIONS = 12
OPENING = 1 << 16  # bytes; most headers fit, so that opening a file takes one request


@dataclass(frozen=True)
class RemoteFile(Source):
    url: str
    opening: bytes = field(compare=False, repr=False)  # its first bytes

    @abstractmethod
    def download(self, offset: int, size: int, cancelled: Event) -> Bytes:
        """Fetch exactly these bytes from the network."""

    def read(self, offset: int, size: int) -> Bytes:
        if not size:
            return np.empty(0, np.uint8)
        if offset + size <= len(self.opening):
            return np.frombuffer(self.opening, np.uint8, size, offset).copy()
        return self.download(offset, size, Event())


class Opener:
    """Opens a file together with the others of its kind, since a model's shards are asked for one by one."""

    def __init__(self, names: Iterable[str], open_one: Callable[[str, Event], Source]) -> None:
        self._names, self._open_one = list(names), open_one
        self._opened: dict[str, Source] = {}

    def __call__(self, name: str) -> Source:
        if name not in self._opened:
            family = list(
                dict.fromkeys((name, *(other for other in self._names if _find_family(other) == _find_family(name))))
            )
            cancelled = Event()
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                try:
                    sources = pool.map(lambda member: self._open_one(member, cancelled), family)
                    self._opened.update(zip(family, sources, strict=True))
                finally:
                    cancelled.set()
        return self._opened[name]


def _find_family(name: str) -> tuple[PurePosixPath, str]:
    path = PurePosixPath(name)
    return path.parent, "".join(char for char in path.name if not char.isdigit())
