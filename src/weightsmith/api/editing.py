"""Changing one model's layers, parts, names and settings."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightsmith.api.arguments import as_dict, as_list, to_integer
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.checkpoint import Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.memory import to_json
from weightsmith.history import SaveChecks
from weightsmith.operations.editing import names
from weightsmith.operations.editing.layers import restack
from weightsmith.operations.editing.settings import CHAT_TEMPLATE, apply_settings
from weightsmith.operations.editing.text_model import extract_text_model


def edit(
    model: ModelLike,
    *,
    layers: str | Sequence[int] | None = None,
    part: str | None = None,
    drop: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Drop the tensors that match globs, rename others, take a part, restack the layers and set values, in that order.

    `layers` lists those of the result, as numbers or as a text such as "0,2-3". `part="text"` takes the language
    model. `settings` has keys of the config, "stop_tokens" or "chat_template".
    """
    if part not in (None, "text"):
        raise WeightsmithError(f"`part` takes only text, not {part}. To leave out other tensors, use `drop`.")
    source, globs, values = to_checkpoint(model).expect(Kind.WEIGHTS), as_list(drop), to_json(as_dict(settings))
    try:
        json.dumps(values, allow_nan=False)
    except ValueError:
        raise WeightsmithError("A config cannot hold NaN or infinity, so `settings` cannot either.") from None
    layers = layers if layers is None or isinstance(layers, str) else list(map(to_integer, as_list(layers)))
    result = replace(names.rename(names.drop(source, globs), as_dict(rename)), label=source.label)
    result = extract_text_model(result) if part else result
    result = result if layers is None else restack(result, layers)
    result = apply_settings(result, values) if values else result
    if result.tensors == source.tensors and result.files == source.files:
        raise WeightsmithError(
            f"Nothing would change in {source.label}. Ask for something else with `layers`, `part`, `drop`, `rename` "
            "or `settings`."
        )
    recorded = {key: value for key, value in values.items() if not key.endswith(CHAT_TEMPLATE)}  # it may be a path
    parameters = {"layers": layers, "part": part, "drop": globs, "rename": as_dict(rename), "settings": recorded}
    checks = SaveChecks(unused_tensors={} if layers is None else {"model": "not among the layers that were kept"})
    return to_model(replace(result, verbatim=False).with_step("edit", parameters, {"model": source}, checks))
