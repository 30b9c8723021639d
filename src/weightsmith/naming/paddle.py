"""What PaddleNLP's names mean: which layers are fused, and which way round the head lies."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.roles import find_roles
from weightsmith.naming.tying import TIE_SETTING, USUAL_HEAD
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, regroup, transpose

FORMAT = "paddle"
VERA_CONFIG, LORA_CONFIG = ADAPTER_CONFIGS = ("vera_config.json", "lora_config.json")
# These keep a tied head as [vocab, hidden] and any other as [hidden, vocab]. The value is what a missing setting means.
TYING_TYPES = {"llama": False, "qwen2": False, "gemma": True}


@dataclass(frozen=True)
class Fusion:
    """One layer whose columns are those of several, dealt out in groups: a share of each part, in turn."""

    whole: str
    parts: tuple[str, ...]
    setting: str

    def name_fused(self, name: str) -> str | None:
        """Name the fused tensor that would hold this one."""
        part = next((part for part in self.parts if f".{part}." in name), None)
        return name.replace(f".{part}.", f".{self.whole}.") if part else None

    def name_parts(self, name: str) -> list[str]:
        return [name.replace(f".{self.whole}.", f".{part}.") for part in self.parts if f".{self.whole}." in name]

    def count_shares(self, model: Checkpoint) -> tuple[int, list[int]]:
        """Return the number of groups, and the parts' relative widths."""
        if self is not ATTENTION:
            return 1, [1] * len(self.parts)
        heads, groups = count_heads(model)
        return groups, [heads // groups, 1, 1]


ATTENTION = Fusion("qkv_proj", ("q_proj", "k_proj", "v_proj"), "fuse_attention_qkv")
FUSIONS = (ATTENTION, Fusion("gate_up_fused_proj", ("gate_proj", "up_proj"), "fuse_attention_ffn"))


def count_heads(model: Checkpoint) -> tuple[int, int]:
    """Count the query heads and the key-value heads."""
    heads = model.files.setting("num_attention_heads")
    groups = model.files.setting("num_key_value_heads") or heads
    if type(heads) is not int or type(groups) is not int or not 0 < groups <= heads or heads % groups:
        raise WeightsmithError(
            f"{model.label} needs a {CONFIG} with num_attention_heads, and a num_key_value_heads that divides it."
        )
    return heads, groups


def regroup_name(name: str) -> list[str]:
    """Name the parts of a fused tensor, or the fused tensor that would hold this one."""
    return [new for fusion in FUSIONS for new in (*fusion.name_parts(name), fusion.name_fused(name)) if new]


def select_fused(names: Iterable[str]) -> set[str]:
    return {name for name in names if any(fusion.name_parts(name) for fusion in FUSIONS)}


def with_fused(model: Checkpoint, wanted: Collection[str]) -> Checkpoint:
    """Fuse exactly these tensors, as far as the model has their parts, and split all others."""
    tensors = dict(model.tensors)
    for fusion in FUSIONS:
        for name in [name for name in tensors if name not in wanted and fusion.name_parts(name)]:
            parts = _split(tensors.pop(name), *fusion.count_shares(model), f"{name} in {model.label}")
            tensors |= zip(fusion.name_parts(name), parts, strict=True)
        for name in sorted(wanted):
            if (names := fusion.name_parts(name)) and all(part in tensors for part in names):
                parts = [tensors.pop(part) for part in names]
                tensors[name] = _fuse(parts, *fusion.count_shares(model), f"{name} in {model.label}")
    return replace(model, tensors=tensors)


def fuse_like(model: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Fuse or split each kind of layer as it is in these names, and leave the kinds that they lack."""
    wanted: set[str] = set()
    for fusion in FUSIONS:
        fused = {name for name in model.tensors if fusion.name_parts(name)}
        if any(map(fusion.name_parts, names)):
            wanted |= fused | {whole for name in model.tensors if (whole := fusion.name_fused(name))}
        elif not any(map(fusion.name_fused, names)):
            wanted |= fused
    return with_fused(model, wanted)


def _split(tensor: Tensor, groups: int, shares: list[int], where: str) -> list[Tensor]:
    if not tensor.size or not tensor.shape or tensor.shape[-1] % (groups * sum(shares)):
        raise _make_misfit_error(where)
    axis = len(tensor.shape) - 1
    return regroup(regroup([tensor], axis, [1] * groups), axis, shares)


def _fuse(parts: list[Tensor], groups: int, shares: list[int], where: str) -> Tensor:
    *rows, width = parts[-1].shape or (0,)
    if not width or width % groups or [part.shape for part in parts] != [(*rows, width * share) for share in shares]:
        raise _make_misfit_error(where)
    return concatenate(regroup(parts, len(rows), [1] * groups), len(rows))


def _make_misfit_error(where: str) -> WeightsmithError:
    return WeightsmithError(f"The columns of {where} do not fit the sizes in {CONFIG}. Is it another model's config?")


def describe_fusions(tensors: Mapping[str, Tensor]) -> dict[str, bool]:
    return {fusion.setting: any(map(fusion.name_parts, tensors)) for fusion in FUSIONS}


def is_tied(model: Checkpoint) -> bool | None:
    """Tell whether PaddleNLP ties the head, or return None for a type that may not obey the setting."""
    default = TYING_TYPES.get(str(model.files.setting("model_type")))
    stated = model.files.setting(TIE_SETTING)
    return default if None in (default, stated) else stated is True


def with_stored_head(model: Checkpoint) -> Checkpoint:
    """Undo what the rules for transformers do to a head: PaddleNLP stores a tied one, and turns an untied one."""
    embedding, head = find_roles(model.tensors).embedding, model.tensors.get(USUAL_HEAD)
    if not embedding:
        return model
    rows = model.tensors[embedding]
    if head is None and model.files.setting(TIE_SETTING) and "ForCausalLM" in str(model.files.setting("architectures")):
        head = rows
    elif head is not None and is_tied(model) is False and head.shape == rows.shape != rows.shape[::-1]:
        head = transpose(head)
    return model if head is None else replace(model, tensors={**model.tensors, USUAL_HEAD: head})
