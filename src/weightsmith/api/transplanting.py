"""Giving a model another model's tokenizer."""

from dataclasses import replace

from weightsmith.api.arguments import to_integer
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model, to_side_files
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.history import FOLDED, SaveChecks
from weightsmith.operations.recipes.reading import describe_unknown
from weightsmith.operations.transplanting.methods import METHODS
from weightsmith.operations.transplanting.transplant import transplant
from weightsmith.tokenizer.vocabulary import read_vocabulary

DEFAULT_K, LARGEST_K = 8, 512


def transplant_tokenizer(
    model: ModelLike, donor: ModelLike, *, method: str = "affine", k: int | None = None, seed: int = 0
) -> Model:
    """Give the model the donor's tokenizer. Shared tokens keep their rows, and `method` makes the others.

    `k` is the number of shared tokens that "omp" and "common_interpolation" make each row from, by default 8.
    `seed` is for "john_hewitt" and "randn".
    """
    if method not in METHODS:
        raise WeightsmithError(f"`method`: {describe_unknown(str(method), 'method', METHODS)}")
    option = METHODS[method].option
    if k is not None and option != "k":
        raise WeightsmithError(f"{method} takes no `k`. Leave it out, or choose `method='omp'`.")
    k, seed = DEFAULT_K if k is None else to_integer(k), to_integer(seed)
    if not 1 <= k <= LARGEST_K:
        raise WeightsmithError(f"`k` must be a whole number from 1 to {LARGEST_K}.")
    before = to_checkpoint(model).expect(Kind.WEIGHTS)
    source = _open_with_weights(donor, method) if METHODS[method].needs_donor else to_side_files(donor)
    # What was folded into the donor's weights says nothing about the result's.
    source = replace(source, notes=tuple(note for note in source.notes if note.text != FOLDED))
    parameters = {"method": method} | {name: value for name, value in (("k", k), ("seed", seed)) if name == option}
    checks = SaveChecks(
        unused_tensors={"donor": "a donor's embedding and head only guide the new rows, and the rest is not used"},
        unused_files={"donor": "a donor gives only its tokenizer", "model": "the donor's tokenizer replaces it"},
    )
    result = transplant(before, source, method, k, seed)
    return to_model(result.with_step("transplant-tokenizer", parameters, {"model": before, "donor": source}, checks))


def _open_with_weights(donor: ModelLike, method: str) -> Checkpoint:
    try:
        return to_checkpoint(donor).expect(Kind.WEIGHTS)
    except WeightsmithError as error:
        try:
            has_tokenizer = read_vocabulary(to_side_files(donor).files)
        except WeightsmithError:
            has_tokenizer = None
        advice = f"\n{method} needs the donor's embedding. With `method='subword'` its tokenizer is enough."
        raise WeightsmithError(f"{error}{advice if has_tokenizer else ''}") from None
