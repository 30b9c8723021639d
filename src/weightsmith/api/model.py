"""`Model` and `open`."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from weightsmith.api.arguments import is_number, to_coefficient, to_location
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.engine import in_memory
from weightsmith.engine.options import DEFAULT_SHARD_SIZE, SaveOptions, check_threads, parse_dtype, parse_size
from weightsmith.engine.report import Report
from weightsmith.engine.save import save
from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf import is_gguf
from weightsmith.formats.registry import Location, normalise_checkpoint, open_side_files, open_stored
from weightsmith.naming.buffers import cast_weights
from weightsmith.operations.arithmetic.calc import calc
from weightsmith.operations.arithmetic.linear import Term
from weightsmith.storage.adapter_suffix import split_adapter
from weightsmith.storage.locate import BUCKET_SCHEME
from weightsmith.tensors.combinations import Combination, correct_total
from weightsmith.tensors.evaluator import open_evaluator
from weightsmith.tensors.tensor import Tensor


class Model(Mapping[str, Tensor]):
    """A model, a delta or an adapter, as a read-only mapping from names to lazy tensors.

    `+`, `-`, and `*` or `/` by a number build a linear expression. Nothing is computed until `save`.
    """

    __array_ufunc__ = None  # or else a NumPy number on the left of `*` would take the model for an array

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
        model_card: bool = True,
        command: str | None = None,
    ) -> Report:
        """Write a folder, or one file if `output` ends in .safetensors or .gguf. It appears whole or not at all.

        `quantize` is a GGUF mix such as "Q4_K_M", with `imatrix` as its importance matrix; or for a folder "fp8",
        "fp8-block" or "keep". A GGUF file is split only if `max_shard_size` is given.
        `memory` is a size such as "2GB" to stay within. `resume` keeps the files that an unfinished save of the same
        thing left. `ray` is "local", or the address of a Ray cluster to do the work.
        `progress` is called with the bytes written so far and in all. A folder gets a README.md unless `model_card`
        is false, which shows `command` as what made it.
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
            model_card=model_card,
            command=command,
        )
        checkpoint = self._saved
        if is_gguf(os.path.normpath(output)):
            checkpoint = self._checkpoint
            if checkpoint.kind is Kind.ADAPTER:
                from weightsmith.operations.conversion.gguf_lora import to_plain_lora

                checkpoint = to_plain_lora(checkpoint)
        return save(checkpoint, os.fspath(output), options, progress)

    def state_dict(self, *, dtype: object = None, device: Any = "cpu", threads: int | None = None) -> dict[str, Any]:
        """Compute every tensor into a torch tensor on `device`, by default in the dtype that it would be saved in.

        A model's names are those that transformers uses in memory, with experts fused and tied names sharing a tensor.
        """
        tensors = in_memory.list_parameters(self._for_torch)
        check_threads(threads)
        with open_evaluator(threads) as evaluator:
            wanted = tensors if dtype is None else cast_weights(tensors, parse_dtype(dtype))
            return in_memory.compute_state_dict(wanted, device, evaluator)

    def load_into(self, module: Any, *, names: Collection[str] | None = None, threads: int | None = None) -> None:
        """Compute the weights straight into a torch module's parameters, which keep their dtypes and devices.

        The model and the module must have the same parameters. With `names`, only those of the module's are loaded.
        """
        matched = in_memory.match_parameters(self._for_torch.expect(Kind.WEIGHTS), module, names)
        check_threads(threads)
        with open_evaluator(threads) as evaluator:
            in_memory.copy_tensors(matched, module.state_dict(), evaluator)

    @cached_property
    def _for_torch(self) -> Checkpoint:
        from weightsmith.api.conversion import convert

        checkpoint = self._checkpoint.expect(Kind.WEIGHTS, Kind.DELTA, Kind.ADAPTER)
        return convert(self)._checkpoint if checkpoint.format == "paddle" else checkpoint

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

    def _repr_html_(self) -> str:
        from weightsmith.reports.notebook import describe_in_html

        return describe_in_html(self._stored or self._checkpoint)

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
        if not is_number(factor):
            return NotImplemented
        return Model(Combination(((to_coefficient(factor), self._expression),)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Fraction) -> "Model":
        return self * (1 / to_coefficient(divisor)) if is_number(divisor) else NotImplemented


ModelLike = Model | Location


def open(
    location: Location, *, config: Location | None = None, layout: str | None = None, stream: bool = False
) -> Model:
    """Open a folder, one weights file, or a Hub id with an optional `@revision`. Only headers are read.

    "MODEL+ADAPTER" is the model with that adapter merged in. A Hub model is downloaded to the Hub's cache, unless
    `stream` is set: then its weights are read by range.
    """
    location, config = to_location(location), None if config is None else to_location(config)
    pair = split_adapter(location) if isinstance(location, str) else None
    if not pair:
        return Model(open_stored(location, config=config, layout=layout, stream=stream))
    if str(location).startswith(BUCKET_SCHEME):
        with suppress(WeightsmithError):  # the plus may belong to a key
            return Model(open_stored(location, config=config, layout=layout, stream=stream))
    from weightsmith.api.adapters import merge_adapter

    try:
        base = open(pair[0], config=config, layout=layout, stream=stream)
        adapter = to_model(to_checkpoint(pair[1], adapter=True))
    except WeightsmithError as error:
        raise WeightsmithError(f"{error}\n{location} is no path, so it was read as MODEL+ADAPTER.") from None
    return to_model(replace(to_checkpoint(merge_adapter(base, adapter)), label=str(location)))


def to_checkpoint(model: ModelLike, *, adapter: bool = False) -> Checkpoint:
    if isinstance(model, Model):
        return model._checkpoint
    if not adapter:
        return open(model)._checkpoint
    try:
        return normalise_checkpoint(open_stored(to_location(model), adapter=True))
    except WeightsmithError:
        if not isinstance(model, str) or "://" in model or not split_adapter(model):
            raise
        raise WeightsmithError(
            f"{model} is no path, and MODEL+ADAPTER stands for a whole model, but an adapter is needed. Give each "
            "adapter as an argument of its own, without its base."
        ) from None


def to_stored_checkpoint(model: ModelLike) -> Checkpoint:
    """Return the checkpoint without normalising or dequantising it, unless the model was computed."""
    opened = model if isinstance(model, Model) else open(model)
    return opened._stored or opened._checkpoint


def to_side_files(model: ModelLike) -> Checkpoint:
    if isinstance(model, Model) or (isinstance(model, str) and split_adapter(model)):
        return to_checkpoint(model)
    return open_side_files(to_location(model))


def to_model(checkpoint: Checkpoint) -> Model:
    return Model(checkpoint if checkpoint.verbatim else Combination(((Fraction(1), checkpoint),)))
