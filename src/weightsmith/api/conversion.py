"""Moving a model between folder formats."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from weightsmith.api.arguments import to_integer
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats import mlx_adapter
from weightsmith.formats.registry import Location
from weightsmith.naming.tying import resolve_weight_tying
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.tensors.tensor import Tensor

TARGETS = ("hf", "deepspeed", "paddle")


def convert(model: ModelLike, *, to: str = "hf", pp: int = 1, tp: int = 1, layout: Location | None = None) -> Model:
    """Return the same model, to be saved in the format `to`: "hf", "deepspeed" or "paddle".

    For DeepSpeed, `pp` is the number of pipeline stages, and `tp` that of the ranks each tensor is split over.
    `layout` is a built-in layout's name or a file; by default the model's type decides.
    """
    if to not in TARGETS:
        raise WeightsmithError(f"Cannot convert to {to}. The formats are {', '.join(TARGETS)}.")
    if to != "deepspeed" and (pp, tp, layout) != (1, 1, None):
        raise WeightsmithError("`pp`, `tp` and `layout` describe a DeepSpeed output, so they need `to='deepspeed'`.")
    source, pp, tp = to_checkpoint(model), to_integer(pp), to_integer(tp)
    result, checks = _as_paddle(source) if to == "paddle" else _as_huggingface(source), source.history.checks
    if (source.format == "paddle") != (to == "paddle"):
        checks = checks._replace(baseline=_convert_baseline(source, _as_paddle if to == "paddle" else _as_huggingface))
    parameters: dict[str, object] = {"to": to}
    if to == "deepspeed":
        from weightsmith.operations.conversion.deepspeed import to_deepspeed

        result, parameters = to_deepspeed(result.expect(Kind.WEIGHTS), pp, tp, layout), {"to": to, "pp": pp, "tp": tp}
    return to_model(result.with_step("convert", parameters, {"model": source}, checks))


def convert_if_needed(model: Checkpoint) -> Checkpoint:
    """Give a model the names and the config that transformers knows, whatever format it was opened from."""
    return model if model.format == "huggingface" else to_checkpoint(convert(to_model(model)))


def _convert_baseline(model: Checkpoint, convert: Callable[[Checkpoint], Checkpoint]) -> Mapping[str, Tensor] | None:
    """Rename and transpose the baseline like the model, so that a merge that changes nothing is still refused."""
    before = model.history.checks.baseline or {}
    if any(name not in before or before[name].shape != tensor.shape for name, tensor in model.tensors.items()):
        return None
    files = SideFiles({CONFIG: model.files[CONFIG]})
    return convert(replace(model, tensors={name: before[name] for name in model.tensors}, files=files)).tensors


def _as_huggingface(model: Checkpoint) -> Checkpoint:
    if model.format == "paddle":
        from weightsmith.operations.conversion.paddle import from_paddle

        model = from_paddle(model.expect(Kind.WEIGHTS))
    if model.format == mlx_adapter.FORMAT:
        raise mlx_adapter.make_unwritable_error(model)
    if experts := [name for name in model.tensors if ".switch_mlp." in name]:
        raise WeightsmithError(
            f"{model.label} has its experts as mlx-lm stores them, where transformers does not look: "
            f"{abridge(experts)}. Use the release that it was converted from, or keep loading it with mlx-lm."
        )
    model = replace(model.expect(Kind.WEIGHTS, Kind.DELTA, Kind.ADAPTER), format="huggingface")
    return resolve_weight_tying(model) if model.kind is Kind.WEIGHTS else model


def _as_paddle(model: Checkpoint) -> Checkpoint:
    from weightsmith.operations.conversion.paddle import to_paddle

    model = model.expect(Kind.WEIGHTS)
    return model if model.format == "paddle" else to_paddle(_as_huggingface(model))
