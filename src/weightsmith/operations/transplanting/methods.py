"""The ways to make rows for the tokens that a model has never seen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.operations.transplanting.matching import split_tokens
from weightsmith.tensors import affine_maps
from weightsmith.tensors.noise import draw_matrix
from weightsmith.tensors.sparse_codes import (
    Codes,
    DecodedRows,
    EqualWeights,
    SparseCodes,
    pursue_orthogonally,
    weigh_neighbours,
)
from weightsmith.tensors.statistics import AxisMean, repeat_mean
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import take
from weightsmith.tokenizer.token_bytes import TokenBytes


@dataclass(frozen=True, eq=False)
class NewTokens:
    """The tokens that need rows, and what the methods make them from."""

    ids: Array  # in the donor's vocabulary
    known: Array  # the model's rows that have a token
    shared: Array  # pairs of the donor's id and the model's, for the ordinary tokens that both have
    pieces: tuple[tuple[int, ...], ...]  # the model's tokens that spell each, for the method that needs them
    k: int
    seed: int
    codes: dict[Tensor, Codes] = field(default_factory=dict)  # by the donor's matrix, for a head and its bias


class Space(NamedTuple):
    """One matrix of the model with a row for each token, and the donor's matrix that has the same job."""

    name: str
    matrix: Tensor
    donor: Tensor  # only for the methods that need it


def _map_rows(function: Callable[..., Tensor], new: NewTokens, space: Space) -> Tensor:
    theirs, ours = new.shared.T
    return function(take(space.donor, new.ids), take(space.donor, theirs), take(space.matrix, ours))


def _code_rows(encode: Callable[..., tuple[Array, Array]], new: NewTokens, space: Space) -> Tensor:
    theirs, ours = new.shared.T
    codes = SparseCodes(encode, take(space.donor, new.ids), take(space.donor, theirs), new.k)
    return _decode(new.codes.setdefault(space.donor, codes), take(space.matrix, ours), new, space)


def _average_pieces(new: NewTokens, space: Space) -> Tensor:
    return _decode(EqualWeights(new.pieces, space.matrix.shape[0]), space.matrix, new, space)


def _decode(codes: Codes, dictionary: Tensor, new: NewTokens, space: Space) -> Tensor:
    mean = AxisMean(take(space.matrix, new.known), 0)
    return DecodedRows(dictionary.dtype, (new.ids.size, dictionary.shape[1]), codes, dictionary, mean)


def _draw_normal(new: NewTokens, space: Space) -> Tensor:
    return draw_matrix(new.ids.size, space.matrix.shape[1], (new.seed, space.name))


def _draw_like_rows(new: NewTokens, space: Space) -> Tensor:
    return affine_maps.map_to_distribution(_draw_normal(new, space), take(space.matrix, new.known))


class Method(NamedTuple):
    make_rows: Callable[[NewTokens, Space], Tensor]
    needs_donor: bool = False  # its weights, and not only its tokenizer
    option: str | None = None


METHODS = {
    "affine": Method(partial(_map_rows, affine_maps.map_by_least_squares), needs_donor=True),
    "omp": Method(partial(_code_rows, pursue_orthogonally), needs_donor=True, option="k"),
    "common_interpolation": Method(partial(_code_rows, weigh_neighbours), needs_donor=True, option="k"),
    "landmark_pca": Method(partial(_map_rows, affine_maps.map_by_rotation), needs_donor=True),
    "subword": Method(_average_pieces),
    "mean": Method(lambda new, space: repeat_mean(take(space.matrix, new.known), 0, new.ids.size)),
    "john_hewitt": Method(_draw_like_rows, option="seed"),
    "randn": Method(_draw_normal, option="seed"),
    "zero": Method(lambda new, space: zeros(space.matrix.dtype, (new.ids.size, space.matrix.shape[1]))),
}


def choose_new_tokens(
    method: str,
    unknown: Mapping[int, TokenBytes],
    shared: Mapping[int, int],
    known: Mapping[int, TokenBytes],
    donor_rows: int,
    k: int,
    seed: int,
) -> NewTokens:
    """Keep the unknown tokens that the method can make a row for: it may need the donor's row, or the pieces."""
    if METHODS[method].needs_donor:
        unknown = {id: token for id, token in unknown.items() if id < donor_rows}
        shared = {id: source for id, source in shared.items() if id < donor_rows}
    pieces = split_tokens(unknown, known) if method == "subword" else dict.fromkeys(unknown, ())
    ids, rows, pairs = (np.array(values, int) for values in (list(pieces), sorted(known), sorted(shared.items())))
    return NewTokens(ids, rows, pairs, tuple(pieces.values()), k, seed)
