"""`Model` and `open`."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.engine.options import DEFAULT_SHARD_SIZE, SaveOptions, parse_dtype, parse_size
from weightsmith.engine.report import Report
from weightsmith.engine.save import save
from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf import is_gguf
from weightsmith.formats.registry import Location, normalise_checkpoint, open_side_files, open_stored
from weightsmith.operations.arithmetic.calc import calc
from weightsmith.operations.arithmetic.linear import Term
from weightsmith.tensors.combinations import Combination, correct_total
from weightsmith.tensors.sums import to_fraction
from weightsmith.tensors.tensor import Tensor


class Model(Mapping[str, Tensor]):
    """A model, a delta or an adapter, as a read-only mapping from names to lazy tensors.

    `+`, `-`, and `*` or `/` by a number build a linear expression. Nothing is computed until `save`.
    """

    def __init__(self, source: Combination[Checkpoint] | Checkpoint) -> None:
        """Wrap an expression, or a checkpoint as it is stored."""
        self._source = source
        self._stored = source if isinstance(source, Checkpoint) else None

    @cached_property
    def _expression(self) -> Combination[Checkpoint]:
        if isinstance(self._source, Checkpoint):
            return Combination(((Fraction(1), normalise_checkpoint(replace(self._source, verbatim=False))),))
        return self._source

    @cached_property
    def _terms(self) -> Mapping[Checkpoint, Fraction]:
        return correct_total(self._expression.multiply_out(), lambda model: model.kind is Kind.WEIGHTS)

    @property
    def _saved(self) -> Checkpoint:
        """A verbatim checkpoint is written as it is, and cleaned only to feed an operation."""
        return self._stored if self._stored and self._stored.verbatim else self._checkpoint

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        if list(self._terms.values()) == [1]:
            return next(iter(self._terms))
        return calc({f"model{i}": Term(weight, model) for i, (model, weight) in enumerate(self._terms.items(), 1)})

    @property
    def kind(self) -> str:
        """One of "weights", "delta", "exact delta" and "adapter"."""
        return (self._stored or self._checkpoint).kind.value

    @property
    def config(self) -> dict[str, Any]:
        """A copy of config.json; empty if there is none."""
        return self._saved.files.json("config.json")

    def save(
        self,
        output: Location,
        *,
        dtype: object = None,
        quantize: str | None = None,
        imatrix: Location | None = None,
        max_shard_size: int | str = DEFAULT_SHARD_SIZE,
        dry_run: bool = False,
        overwrite: bool = False,
        threads: int | None = None,
        memory: int | str | None = None,
        sync: bool = True,
        device: str = "cpu",
        resume: bool = False,
        ray: str | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Report:
        """Write a folder, or one file if `output` ends in .safetensors or .gguf. It appears whole or not at all.

        `quantize` is a GGUF mix such as "Q4_K_M", with `imatrix` as its importance matrix; or for a folder "fp8",
        "fp8-block" or "keep". A GGUF file is split only if `max_shard_size` is given.
        `memory` is a size such as "2GB" to stay within. `resume` keeps the files that an unfinished save of the same
        thing left. `ray` is "local", or the address of a Ray cluster to do the work.
        `progress` is called with the bytes written so far and in all.
        """
        options = SaveOptions(
            dtype=None if dtype is None else parse_dtype(dtype),
            quantize=quantize,
            imatrix=None if imatrix is None else os.fspath(imatrix),
            max_shard_size=None if max_shard_size is DEFAULT_SHARD_SIZE else parse_size(max_shard_size),
            dry_run=dry_run,
            overwrite=overwrite,
            threads=threads,
            memory=None if memory is None else parse_size(memory),
            sync=sync,
            device=device,
            resume=resume,
            ray=ray,
        )
        checkpoint = self._saved
        if is_gguf(os.path.normpath(output)):
            checkpoint = self._checkpoint
            if checkpoint.kind is Kind.ADAPTER:
                from weightsmith.operations.conversion.gguf_lora import to_plain_lora

                checkpoint = to_plain_lora(checkpoint)
        return save(checkpoint, os.fspath(output), options, progress)

    def __getitem__(self, name: str) -> Tensor:
        return self._saved.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved.tensors)

    def __len__(self) -> int:
        return len(self._saved.tensors)

    def __repr__(self) -> str:
        if self._stored:
            return f"<Model {self._stored.label}>"
        terms = (f"{float(weight):+g}*{model.label}" for model, weight in self._terms.items())
        return f"<Model {' '.join(terms).removeprefix('+1*')}>"

    def __add__(self, other: "Model") -> "Model":
        if not isinstance(other, Model):
            return NotImplemented
        return Model(Combination(((Fraction(1), self._expression), (Fraction(1), other._expression))))

    def __radd__(self, zero: int) -> "Model":  # for sum()
        return self if zero == 0 else NotImplemented

    def __sub__(self, other: "Model") -> "Model":
        return self + -other if isinstance(other, Model) else NotImplemented

    def __neg__(self) -> "Model":
        return self * -1

    def __mul__(self, factor: float | Fraction) -> "Model":
        if not isinstance(factor, Real):
            return NotImplemented
        if not math.isfinite(factor):
            raise WeightsmithError(f"A model cannot be multiplied by {factor}.")
        return Model(Combination(((to_fraction(factor), self._expression),)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Fraction) -> "Model":
        if not isinstance(divisor, Real):
            return NotImplemented
        return self * (1 / to_fraction(divisor))


ModelLike = Model | Location


def open(
    location: Location, *, config: Location | None = None, layout: str | None = None, stream: bool = False
) -> Model:
    """Open a folder, one weights file, or a Hub id with an optional `@revision`. Only headers are read.

    A Hub model is downloaded to the Hub's cache, unless `stream` is set: then its weights are read by range.
    """
    return Model(open_stored(location, config=config, layout=layout, stream=stream))


def to_checkpoint(model: ModelLike, *, adapter: bool = False) -> Checkpoint:
    return model._checkpoint if isinstance(model, Model) else normalise_checkpoint(open_stored(model, adapter=adapter))


def to_stored_checkpoint(model: ModelLike) -> Checkpoint:
    """Return the checkpoint without normalising or dequantising it, unless the model was computed."""
    return model._stored or model._checkpoint if isinstance(model, Model) else open_stored(model)


def to_side_files(model: ModelLike) -> Checkpoint:
    return to_checkpoint(model) if isinstance(model, Model) else open_side_files(model)


def to_model(checkpoint: Checkpoint) -> Model:
    return Model(checkpoint if checkpoint.verbatim else Combination(((Fraction(1), checkpoint),)))
