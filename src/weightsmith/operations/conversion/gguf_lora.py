"""A PEFT adapter as the plain pairs of factors that a GGUF LoRA holds."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.formats.registry import normalise_checkpoint, open_side_files, open_stored
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError
from weightsmith.operations.adapters.peft.config import PeftConfig, find_base_name
from weightsmith.operations.adapters.peft.keys import Keys
from weightsmith.operations.adapters.peft.tuners import TUNERS, compute_lora_scale
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.sums import Change, WeightedSum
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import transpose

_MERGE = "Merge it instead, with `weightsmith merge-adapter` and an output in .gguf."


def to_plain_lora(adapter: Checkpoint) -> Checkpoint:
    """Give `MODULE.lora_a` and `MODULE.lora_b`, with PEFT's scaling folded into the second, and the base's config."""
    config, tuner = PeftConfig(adapter), TUNERS["LORA"]
    config.check(tuner.options.split())
    unfit = [key for key in ("use_dora", "lora_bias", "target_parameters") if config.is_set(key)]
    unfit += ["peft_type"] * (config.get("peft_type", str, "LORA").upper() != "LORA")
    unfit += ["init_lora_weights"] * (config.start in ("pissa", "olora")) + config.list_unknown(tuner.options.split())
    if unfit:
        stated = (f"{key} {config.values[key]!r:.40}" for key in unfit)
        raise WeightsmithError(f"{adapter.label} has {abridge(stated)}, which a GGUF LoRA cannot express. {_MERGE}")
    keys = Keys(adapter, tuner.parts.split(), config.names("modules_to_save"))
    unchanged = _find_unchanged(keys.overwritten, adapter)
    whole = [
        *keys.copies,
        *keys.token_rows,
        *keys.overwritten.keys() - unchanged,
        *filter(is_extra_weights, adapter.files),
    ]
    if whole:
        raise WeightsmithError(
            f"{adapter.label} trains {abridge(sorted(whole))}, and a GGUF LoRA holds only factors. {_MERGE}"
        )
    tensors = {}
    for module, wrappers in keys.layers.items():
        try:
            tensors[f"{module}.lora_a"], tensors[f"{module}.lora_b"] = _fold_scale(module, wrappers.get(0, {}), config)
        except MisfitError as error:
            raise WeightsmithError(f"{module} in {adapter.label} is no plain LoRA: {error}. {_MERGE}") from None
    files = adapter.files.without(tokenizer := [*adapter.files.tokenizer, *adapter.files.templates])
    if CONFIG not in files:
        files = files.with_files({CONFIG: _open_base_config(adapter).files[CONFIG]})
    return (
        replace(adapter, tensors=tensors, files=files.without([ADAPTER_CONFIG]))
        .with_note("its scaling is folded into the factors", [ADAPTER_CONFIG])
        .with_note("left out, since the base has the same", sorted(unchanged))
        .with_note("left out, since llama.cpp takes the tokenizer and the template from the base", tokenizer)
    )


def _fold_scale(module: str, parts: dict[str, Tensor], config: PeftConfig) -> tuple[Tensor, Tensor]:
    kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    if parts.keys() != {f"{kind}_A", f"{kind}_B"}:
        raise MisfitError(f"it has {abridge(parts)}")
    down, up = parts[f"{kind}_A"], parts[f"{kind}_B"]
    if len(down.shape) != 2 or up.shape[1:] != down.shape[:1]:
        raise MisfitError(f"its factors are {list(down.shape)} and {list(up.shape)}")
    scaled = WeightedSum(up.dtype, up.shape, None, (Change(compute_lora_scale(config, module, down.shape[0]), up),))
    return transpose(down) if kind == "lora_embedding" else down, scaled


def _open_base_config(adapter: Checkpoint) -> Checkpoint:
    need = f"A GGUF LoRA needs the {CONFIG} of the model that {adapter.label} was trained on. Give that with `config`."
    try:
        if (name := find_base_name(adapter)) and CONFIG in (base := open_side_files(name)).files:
            return base
    except WeightsmithError as error:
        raise WeightsmithError(f"{error}\n{need}") from None
    raise WeightsmithError(need)


def _find_unchanged(saved: dict[str, Tensor], adapter: Checkpoint) -> set[str]:
    """PEFT saves the embedding and the head beside their factors, usually just as the base has them."""
    try:
        name = find_base_name(adapter) if saved else None
        base = normalise_checkpoint(open_stored(name, stream=True)).tensors if name else {}
    except WeightsmithError:
        return set()
    return {name for name, tensor in saved.items() if name in base and are_equal(tensor, base[name])}
