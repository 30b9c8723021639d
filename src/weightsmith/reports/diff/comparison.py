"""Pairing two checkpoints' tensors as a loader would see them, and measuring each pair."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.formats.output import sort_naturally
from weightsmith.history import Note
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.matching import match_names
from weightsmith.naming.tying import Ties
from weightsmith.reports.diff.distance import measure, sum_distances
from weightsmith.reports.diff.result import Diff, TensorDiff
from weightsmith.reports.diff.settings import SETTINGS_FILES, compare_settings
from weightsmith.reports.diff.tokens import MovedToken, compare_tokens, find_most_moved, matched_rows
from weightsmith.tensors.boxes import extent
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import TILE, Tensor
from weightsmith.tensors.views import take
from weightsmith.tokenizer.vocabulary import read_vocabulary, select_tokenizer_files


def compare(
    a: Checkpoint, b: Checkpoint, tolerance: float, progress: Callable[[int, int], None] | None, evaluator: Evaluator
) -> Diff:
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
    names = sort_naturally({name: own for name, (own, _) in pairs.items()})
    meter = _Meter(ties, progress)
    tensors = meter.measure({name: pairs[name] for name in names}, evaluator)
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

    def __init__(self, sides: list[Ties], progress: Callable[[int, int], None] | None) -> None:
        # Parsed before Numba is loaded, so that their peaks in memory do not add up.
        self.vocabularies = read_vocabulary(sides[0].checkpoint.files), read_vocabulary(sides[1].checkpoint.files)
        self.axes = {**sides[1].roles.token_axes, **sides[0].roles.token_axes}
        self.matrices = {name for side in sides for name in (side.roles.embedding, side.roles.head)}
        self.moved: list[MovedToken] = []
        self.progress = progress

    def measure(self, pairs: dict[str, tuple[Tensor, Tensor]], evaluator: Evaluator) -> dict[str, TensorDiff]:
        matched, token_ids = {}, {}
        for name, (a, b) in pairs.items():
            if (axis := self.axes.get(name)) is not None and len(a.shape) == len(b.shape):
                a_ids, b_ids = matched_rows(*self.vocabularies, a.shape[axis], b.shape[axis])
                a, b = take(a, a_ids, axis), take(b, b_ids, axis)
                if name in self.matrices and axis == 0 and a.size > 0 and a.shape[1] <= TILE:
                    token_ids[name] = a_ids
            if a.shape == b.shape:
                matched[name] = a, b
        distances, done, size = {}, 0, sum(a.nbytes for a, _ in pairs.values())
        for name, tiles in groupby(measure(matched, token_ids, evaluator), lambda tile: tile[0]):
            parts = []
            for _, box, figures in tiles:
                parts.append(figures)
                done += math.prod(extent(box)) * matched[name][0].dtype.itemsize
                if self.progress:
                    self.progress(done, size)
            distances[name] = sum_distances(figures := np.concatenate(parts))
            if name in token_ids:
                vocabulary = self.vocabularies[0] or self.vocabularies[1]
                self.moved += find_most_moved(name, figures, token_ids[name], vocabulary)
        return {
            name: TensorDiff((a.shape, b.shape), (a.dtype.name, b.dtype.name), distances.get(name))
            for name, (a, b) in pairs.items()
        }
