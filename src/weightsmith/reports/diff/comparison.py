"""Pairing two checkpoints' tensors as a loader would see them, and measuring each pair."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.output import sort_naturally
from weightsmith.history import Note
from weightsmith.kernels.dtypes import Array
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.matching import match_names
from weightsmith.naming.tying import Ties
from weightsmith.reports.diff.distance import Distance, measure, sum_distances
from weightsmith.reports.diff.result import Diff, TensorDiff
from weightsmith.reports.diff.settings import SETTINGS_FILES, compare_settings
from weightsmith.reports.diff.tokens import MovedToken, compare_tokens, find_most_moved, matched_rows
from weightsmith.tensors.boxes import extent
from weightsmith.tensors.prefetching import prefetch
from weightsmith.tensors.tensor import TILE, NotFiniteError, Tensor
from weightsmith.tensors.views import take
from weightsmith.tokenizer.vocabulary import read_vocabulary, select_tokenizer_files


def compare(a: Checkpoint, b: Checkpoint, tolerance: float, progress: Callable[[int, int], None] | None) -> Diff:
    kinds = (Kind.ADAPTER,) if a.kind is b.kind is Kind.ADAPTER else (Kind.WEIGHTS, Kind.DELTA)
    a, b = a.expect(*kinds), match_names(replace(b.expect(*kinds), notes=()), a)
    ties = [Ties(a), Ties(b)]
    columns = {
        name: [side.checkpoint.tensors.get(name) or side.stand_in(name, holder) for side in ties]
        for holder in ties
        for name in holder.checkpoint.tensors
    }
    stale = [name for name, column in columns.items() if is_stale_buffer(name, next(filter(None, column)))]
    for name in stale:
        del columns[name]
    pairs = {name: (own, theirs) for name, (own, theirs) in columns.items() if own and theirs}
    meter = _Meter(ties, sum(own.nbytes for own, _ in pairs.values()), progress)
    names = sort_naturally({name: own for name, (own, _) in pairs.items()})
    tensors = {}
    with prefetch(pairs[name] for name in names) as prefetcher:
        for step, name in enumerate(names):
            tensors[name] = meter.tensor(name, *pairs[name])
            prefetcher.finished(step)
    tied = (name for name in pairs if name not in a.tensors or name not in b.tensors)
    notes = b.with_note("stored on one side only, so compared with the tensor that it is tied to", tied)
    notes = notes.with_note(f"{STALE_BUFFERS}, not compared", stale)
    return Diff(
        *((a.name, b.name) if a.name != b.name else (a.label, b.label)),
        tolerance,
        tensors,
        tuple(name for name, (_, theirs) in columns.items() if not theirs),
        tuple(name for name, (own, _) in columns.items() if not own),
        compare_tokens(*meter.vocabularies),
        tuple(meter.moved),
        tuple(compare_settings(a.files, b.files)),
        (*notes.notes, *_gaps(a, b)),
    )


def _gaps(a: Checkpoint, b: Checkpoint) -> Iterator[Note]:
    if a.kind is not b.kind:
        yield Note(f"A is recorded as {a.kind.value} and B as {b.kind.value}")
    for side, own, other in (("A", a.files, b.files), ("B", b.files, a.files)):
        lacking = [name for name in SETTINGS_FILES if name in other and name not in own]
        lacking += ["a tokenizer"] if select_tokenizer_files(other) and not select_tokenizer_files(own) else []
        if lacking:
            yield Note(f"not compared, since {side} lacks them", tuple(lacking))


class _Meter:
    """Measures pairs of tensors, matching rows by token and keeping those that moved most."""

    def __init__(self, sides: list[Ties], size: int, progress: Callable[[int, int], None] | None) -> None:
        # Parsed before Numba is loaded, so that their peaks in memory do not add up.
        self.vocabularies = read_vocabulary(sides[0].checkpoint.files), read_vocabulary(sides[1].checkpoint.files)
        self.axes = {**sides[1].roles.token_axes, **sides[0].roles.token_axes}
        self.matrices = {name for side in sides for name in (side.roles.embedding, side.roles.head)}
        self.moved: list[MovedToken] = []
        self.size, self.done, self.progress = size, 0, progress

    def tensor(self, name: str, a: Tensor, b: Tensor) -> TensorDiff:
        try:
            distance = self._distance(name, a, b)
        except NotFiniteError as error:
            raise WeightsmithError(f"{name}: {error}.") from None
        return TensorDiff((a.shape, b.shape), (a.dtype.name, b.dtype.name), distance)

    def _distance(self, name: str, a: Tensor, b: Tensor) -> Distance | None:
        axis = self.axes.get(name)
        if axis is not None and len(a.shape) == len(b.shape):
            ids, theirs = matched_rows(*self.vocabularies, a.shape[axis], b.shape[axis])
            a, b = take(a, ids, axis), take(b, theirs, axis)
        if a.shape != b.shape:
            return None
        by_token = name in self.matrices and axis == 0 and a.size > 0 and a.shape[1] <= TILE
        figures = self._figures(a, b, by_token)
        if by_token:
            self.moved += find_most_moved(name, figures, ids, self.vocabularies[0] or self.vocabularies[1])
        return sum_distances(figures)

    def _figures(self, a: Tensor, b: Tensor, by_row: bool) -> Array:
        parts = [np.empty((0, len(Distance._fields)))]
        for box, figures in measure(a, b, by_row):
            parts.append(figures)
            self.done += math.prod(extent(box)) * a.dtype.itemsize
            if self.progress:
                self.progress(self.done, self.size)
        return np.concatenate(parts)
