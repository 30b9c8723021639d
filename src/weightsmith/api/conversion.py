"""Moving a model between folder formats."""

from dataclasses import replace

from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import Location
from weightsmith.naming.tying import resolve_weight_tying

TARGETS = ("hf", "deepspeed", "paddle")


def convert(model: ModelLike, *, to: str = "hf", pp: int = 1, tp: int = 1, layout: Location | None = None) -> Model:
    """The same model, to be saved in the format `to`: "hf", "deepspeed" or "paddle".

    For DeepSpeed, `pp` is the number of pipeline stages, and `tp` that of the ranks each tensor is split over.
    `layout` is a built-in layout's name or a file; by default the model's type decides.
    """
    if to not in TARGETS:
        raise WeightsmithError(f"Cannot convert to {to}. The formats are {', '.join(TARGETS)}.")
    if to != "deepspeed" and (pp, tp, layout) != (1, 1, None):
        raise WeightsmithError("`pp`, `tp` and `layout` describe a DeepSpeed output, so they need `to='deepspeed'`.")
    source = to_checkpoint(model)
    parameters: dict[str, object] = {"to": to}
    if to == "deepspeed":
        from weightsmith.operations.conversion.deepspeed import to_deepspeed

        result = to_deepspeed(_as_huggingface(source.expect(Kind.WEIGHTS)), pp, tp, layout)
        parameters |= {"pp": pp, "tp": tp}
    else:
        result = _as_paddle(source) if to == "paddle" else _as_huggingface(source)
    return to_model(result.with_step("convert", parameters, {"model": source}))


def _as_huggingface(model: Checkpoint) -> Checkpoint:
    if model.format == "paddle":
        from weightsmith.operations.conversion.paddle import from_paddle

        model = from_paddle(model.expect(Kind.WEIGHTS))
    model = replace(model.expect(Kind.WEIGHTS, Kind.DELTA, Kind.ADAPTER), format="huggingface")
    return resolve_weight_tying(model) if model.kind is Kind.WEIGHTS else model


def _as_paddle(model: Checkpoint) -> Checkpoint:
    from weightsmith.operations.conversion.paddle import to_paddle

    model = model.expect(Kind.WEIGHTS)
    return model if model.format == "paddle" else to_paddle(_as_huggingface(model))
