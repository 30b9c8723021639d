"""Fetching remote ranges before they are read, each of them once, in bounded memory.

The reader lists what each of its steps needs. That is cut into pieces, which are downloaded in the order of
their first use. A piece that has to leave memory before it is used up goes to disk until its last step is done.
"""

import math
import tempfile
import threading
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weightsmith.storage.local import LocalFile, open_local_file
from weightsmith.storage.remote import CONNECTIONS, RemoteFile
from weightsmith.storage.source import Bytes, Source

PIECE = 4 << 20  # bytes in one request
HELD = 12  # pieces in memory, beside those on their way
NEARBY = 16  # steps; neighbouring ranges share a request if they are needed within this many


class ByteRange(NamedTuple):
    source: RemoteFile
    start: int
    stop: int
    once: bool  # false if the step goes over it several times


@dataclass(eq=False)
class Piece:
    source: RemoteFile
    start: int
    stop: int
    turn: tuple[int, float]  # the first step that needs it, and how far into that step
    last_step: int
    reads: float  # how often each byte is expected to be read
    consumed: int = 0
    fetch: Future[None] | None = None
    data: Bytes | LocalFile | None = None

    def absorb(self, other: "Piece", reads: float) -> None:
        self.stop, self.reads = max(self.stop, other.stop), reads
        self.turn, self.last_step = min(self.turn, other.turn), max(self.last_step, other.last_step)


def cut_into_pieces(steps: Sequence[Iterable[ByteRange]]) -> dict[Source, list[Piece]]:
    """Cut each file's ranges into pieces that do not overlap, from front to back."""
    ranges = defaultdict[Source, list[Piece]](list)
    for step, needs in enumerate(steps):
        for source, start, stop, once in needs:
            ranges[source].append(Piece(source, start, stop, (step, 0), step, 1 if once else math.inf))
    return {source: _coalesce(_cut(_merge_overlaps(of_file))) for source, of_file in ranges.items()}


def _merge_overlaps(ranges: Iterable[Piece]) -> list[Piece]:
    kept: list[Piece] = []
    for piece in sorted(ranges, key=lambda piece: piece.start):
        if kept and piece.start < kept[-1].stop:
            kept[-1].absorb(piece, kept[-1].reads + piece.reads)
        else:
            kept.append(piece)
    return kept


def _cut(ranges: Iterable[Piece]) -> Iterator[Piece]:
    for whole in ranges:
        for start in range(whole.start, whole.stop, PIECE):
            turn = whole.turn[0], (start - whole.start) / (whole.stop - whole.start)
            yield replace(whole, start=start, stop=min(start + PIECE, whole.stop), turn=turn)


def _coalesce(pieces: Iterable[Piece]) -> list[Piece]:
    kept: list[Piece] = []
    for piece in pieces:
        last = kept[-1] if kept else piece
        fits = piece.start == last.stop and piece.stop - last.start <= PIECE
        if fits and abs(piece.turn[0] - last.turn[0]) <= NEARBY:
            last.absorb(piece, max(last.reads, piece.reads))
        else:
            kept.append(piece)
    return kept


class Prefetcher:
    """From `start` to `close`, it supplies the reads of remote files that fall within the steps' needs."""

    def __init__(self, steps: Sequence[Iterable[ByteRange]], scratch: Path | None = None) -> None:
        self._pieces, self._scratch = cut_into_pieces(steps), scratch
        pieces = [piece for of_file in self._pieces.values() for piece in of_file]
        self._waiting = deque(sorted(pieces, key=lambda piece: piece.turn))
        self._ending = deque(sorted(pieces, key=lambda piece: piece.last_step))
        self._ahead: dict[Piece, None] = {}  # requested, and not yet read
        self._held: dict[Piece, None] = {}  # the least recently read first
        self._lock, self._closed, self._cleanup = threading.Lock(), threading.Event(), ExitStack()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "weightsmith-fetch")
        self._started = False

    def start(self) -> None:
        if not self._started:
            with self._lock:
                self._started = True
                self._fill()

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)
        with self._lock:
            self._cleanup.close()
            for piece in [*self._held, *self._ahead]:
                self._forget(piece)

    def supply(self, source: Source, offset: int, size: int, consume: bool) -> Bytes | None:
        """Return the bytes if they were foreseen. Without `consume`, the caller uses only a few of them."""
        if not (self._started and self._pieces):
            return None
        of_file, stop = self._pieces.get(source, []), offset + size
        first, last = (bisect_right(of_file, at, key=lambda piece: piece.start) for at in (offset, stop - 1))
        pieces = of_file[max(first - 1, 0) : last]
        spans = [(max(piece.start, offset), min(piece.stop, stop)) for piece in pieces]
        if sum(max(0, end - start) for start, end in spans) != size:
            return None
        out = np.empty(size, np.uint8)
        for piece, (start, end) in zip(pieces, spans, strict=True):
            data, at = self._wait_for(piece, end - start if consume else 0), start - piece.start
            part = data.read(at, end - start) if isinstance(data, LocalFile) else data[at : at + end - start]
            out[start - offset : end - offset] = part
        return out

    def finish(self, step: int) -> None:
        """Drop what only this step and earlier ones needed."""
        with self._lock:
            self._stop_awaiting(piece for piece in self._ahead if piece.turn[0] <= step)
            while self._ending and self._ending[0].last_step <= step:
                self._forget(self._ending.popleft())
            while self._waiting and self._waiting[0].turn[0] <= step:
                self._waiting.popleft()
            self._fill()

    def _wait_for(self, piece: Piece, consumed: int) -> Bytes | LocalFile:
        while True:
            with self._lock:
                if piece.fetch is None:  # reads come in another order than foreseen, so make room to move on
                    self._stop_awaiting(self._ahead)
                fetch = piece.fetch or self._request(piece)
                self._ahead.pop(piece, None)
                self._held.pop(piece, None)
                if not isinstance(piece.data, LocalFile):
                    self._held[piece] = None
                self._fill()
                if (data := piece.data) is not None:
                    piece.consumed += consumed
                    return data
            fetch.result()

    def _stop_awaiting(self, pieces: Iterable[Piece]) -> None:
        for piece in list(pieces):
            self._held[piece] = self._ahead.pop(piece)

    def _fill(self) -> None:
        while self._waiting and len(self._ahead) < CONNECTIONS:
            if (piece := self._waiting.popleft()).fetch is None and not piece.consumed:
                self._request(piece)
                self._ahead[piece] = None

    def _request(self, piece: Piece) -> Future[None]:
        if piece.consumed:  # it was dropped too early, which must not happen twice
            piece.reads = math.inf
        piece.fetch = self._pool.submit(self._download, piece)
        return piece.fetch

    def _download(self, piece: Piece) -> None:
        data = piece.source.download(piece.start, piece.stop - piece.start, self._closed)
        with self._lock:
            if piece.fetch is not None:
                piece.data = data
            for old in [held for held in self._held if held.data is not None][:-HELD]:
                self._evict(old)

    def _evict(self, piece: Piece) -> None:
        if piece.consumed >= piece.reads * (piece.stop - piece.start):
            self._forget(piece)
        elif isinstance(piece.data, np.ndarray):
            path = self._spill_folder / str(id(piece))
            path.write_bytes(piece.data.data)
            piece.data = replace(open_local_file(path), label=piece.source.label)
            del self._held[piece]

    def _forget(self, piece: Piece) -> None:
        if isinstance(piece.data, LocalFile):
            with suppress(OSError):
                Path(piece.data.path).unlink()
        piece.fetch = piece.data = None
        self._held.pop(piece, None)

    @cached_property
    def _spill_folder(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="weightsmith-", dir=self._scratch, ignore_cleanup_errors=True)
        return Path(self._cleanup.enter_context(folder))
