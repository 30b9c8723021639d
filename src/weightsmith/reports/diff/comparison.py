"""Pairing two checkpoints' tensors as a loader would see them, and measuring each pair."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from weightsmith.alignment.line_up import LineUp
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.formats.extra_weights import SharedWeights
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.formats.output import sort_naturally
from weightsmith.history import Note
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.reports.diff.distance import measure, sum_distances
from weightsmith.reports.diff.result import Diff, TensorDiff
from weightsmith.reports.diff.settings import SETTINGS_FILES, compare_settings
from weightsmith.reports.diff.tokens import MovedToken, compare_tokens, find_most_moved, match_rows
from weightsmith.tensors.boxes import extent
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import TILE, Tensor
from weightsmith.tensors.views import take
from weightsmith.tokenizer.vocabulary import read_vocabulary


def compare(
    a: Checkpoint, b: Checkpoint, tolerance: float, progress: Callable[[int, int], None] | None, evaluator: Evaluator
) -> Diff:
    kinds = (Kind.ADAPTER,) if a.kind is b.kind is Kind.ADAPTER else (Kind.WEIGHTS, Kind.DELTA)
    a, b = map(SharedWeights([a, b]).unpack, (a, b))
    line_up = LineUp([a.expect(*kinds), replace(b.expect(*kinds), notes=())], keep_aliases=True, only_compared=True)
    b, columns = line_up.models[1].checkpoint, {name: column.tensors for name, column in line_up.columns.items()}
    stale = [name for name, column in line_up.columns.items() if is_stale_buffer(name, column.present[0])]
    for name in stale:
        del columns[name]
    pairs = {name: (in_a, in_b) for name, (in_a, in_b) in columns.items() if in_a and in_b}
    names, meter = sort_naturally({name: in_a for name, (in_a, _) in pairs.items()}), _Meter(line_up, progress)
    tensors = meter.measure({name: pairs[name] for name in names}, evaluator)
    tied = (name for name in pairs if name not in a.tensors or name not in b.tensors)
    notes = b.with_note("stored on one side only, so compared with the tensor that it is tied to", tied)
    notes = notes.with_note(f"{STALE_BUFFERS}, not compared", stale)
    return Diff(
        *((a.name, b.name) if a.name != b.name else (a.label, b.label)),
        tolerance,
        tensors,
        tuple(name for name, (_, in_b) in columns.items() if not in_b),
        tuple(name for name, (in_a, _) in columns.items() if not in_a),
        compare_tokens(*meter.vocabularies),
        tuple(meter.moved),
        tuple(compare_settings(a.files, b.files)),
        (*notes.notes, *_note_gaps(a, b)),
    )


def _note_gaps(a: Checkpoint, b: Checkpoint) -> Iterator[Note]:
    extra = (
        name for name in {**a.files, **b.files} if is_extra_weights(name) and a.files.get(name) != b.files.get(name)
    )
    if uncompared := [name for name in extra if not any(key.startswith(f"{name}/") for key in a.tensors)]:
        yield Note("weights files that are not on both sides alike, so not compared", tuple(uncompared), warning=True)
    if a.kind is not b.kind:
        yield Note(f"A is recorded as {a.kind.value} and B as {b.kind.value}")
    for side, files, other in (("A", a.files, b.files), ("B", b.files, a.files)):
        lacking = [name for name in SETTINGS_FILES if name in other and name not in files]
        lacking += ["a tokenizer"] if other.tokenizer and not files.tokenizer else []
        if lacking:
            yield Note(f"not compared, since {side} lacks them", tuple(lacking))


class _Meter:
    """Measures pairs of tensors, matching rows by token and keeping those that moved most."""

    def __init__(self, line_up: LineUp, progress: Callable[[int, int], None] | None) -> None:
        # Parsed before Numba is loaded, so that their peaks in memory do not add up.
        self.vocabularies = read_vocabulary(line_up.models[0].files), read_vocabulary(line_up.models[1].files)
        self.axes = line_up.token_axes
        self.matrices = {name for side in line_up.models for name in (side.roles.embedding, side.roles.head)}
        self.moved: list[MovedToken] = []
        self.progress = progress

    def measure(self, pairs: dict[str, tuple[Tensor, Tensor]], evaluator: Evaluator) -> dict[str, TensorDiff]:
        matched, token_ids = {}, {}
        for name, (a, b) in pairs.items():
            if (axis := self.axes.get(name)) is not None and len(a.shape) == len(b.shape):
                a_ids, b = match_rows(*self.vocabularies, a.shape[axis], b.shape[axis]).pick(b, axis)
                a = take(a, a_ids, axis)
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
