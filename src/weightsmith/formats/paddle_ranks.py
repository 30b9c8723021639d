"""PaddleNLP's tensor-parallel saves, with one `.tpNN.pdparams` file for each rank."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weightsmith import limits
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.contents import Contents
from weightsmith.formats.shards import WeightFiles
from weightsmith.formats.trainers import check_ranks_alike, make_missing_error
from weightsmith.history import Note
from weightsmith.naming.paddle import LORA_CONFIG, TYING_TYPES
from weightsmith.naming.tying import TIE_SETTING
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.source import Folder, Source
from weightsmith.tensors.replicas import require_replicas
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, regroup

DEGREE = "tensor_parallel_degree"
RANK_FILE = re.compile(r"(?P<stem>[^/]*)\.(tp|pp)(?P<rank>\d\d)(?P<more>\w*)\.pdparams")

_STEMS = {"model_state": CONFIG, "lora_model_state": LORA_CONFIG}  # and the file that states the degree
_GATE_AND_UP = "gate_up_fused_proj"
_BY_COLUMNS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", _GATE_AND_UP, "lm_head")
_BY_ROWS = ("o_proj", "down_proj", "embed_tokens")
# Every rank holds these whole if the degree does not divide that setting.
_DIVIDED = dict.fromkeys(("k_proj", "v_proj"), "num_key_value_heads") | dict.fromkeys(
    ("embed_tokens", "lm_head"), "vocab_size"
)


def name_joined_file(name: str) -> str:
    return f"{match['stem']}.pdparams" if (match := RANK_FILE.fullmatch(name)) else name


def read_ranks(folder: Folder, entry: str, read_file: Callable[[Source], Contents]) -> WeightFiles:
    names = _list_ranks(folder, entry)
    weights = WeightFiles(sources={name: folder.file(name) for name in names})
    ranks = [read_file(source) for source in weights.sources.values()]
    check_ranks_alike(folder.label, names, ranks)
    config = folder.file(CONFIG).json() if CONFIG in folder.names else {}
    for key in ranks[0].tensors:
        shards = [contents.tensors[key] for contents in ranks]
        if (axis := _find_axis(key, shards, config)) is None:
            weights.tensors[key] = require_replicas(list(zip(names, shards, strict=True)), key, folder.label)
        else:  # each rank's share of a fused MLP is its share of the gate, and then of the other
            is_fused = f".{_GATE_AND_UP}." in key and shards[0].shape[axis] % 2 == 0
            weights.tensors[key] = concatenate(regroup(shards, axis, [1, 1]) if is_fused else shards, axis)
    weights.leave_out_the_rest(ranks[0], folder.name)
    weights.notes.append(Note(f"{folder.name} was joined from {len(names)} tensor-parallel ranks"))
    return weights


def _list_ranks(folder: Folder, entry: str) -> list[str]:
    stem = entry.partition(".")[0]
    found = [match for match in map(RANK_FILE.fullmatch, folder.names) if match and match["stem"] == stem]
    if stem not in _STEMS or any(match["more"] or ".pp" in match[0] for match in found):
        raise WeightsmithError(
            f"{folder.label} holds one file for each parallel rank: {abridge(match[0] for match in found)}. Those of a "
            "pipeline or of VeRA cannot be joined. Save it again in PaddleNLP with `merge_tensor_parallel=True`, or as "
            "a unified checkpoint."
        )
    degree = folder.file(_STEMS[stem]).json().get(DEGREE) if _STEMS[stem] in folder.names else None
    if type(degree) is not int or degree <= max(int(match["rank"]) for match in found):
        raise WeightsmithError(
            f"{folder.label} needs the {_STEMS[stem]} that was saved with {abridge(match[0] for match in found)}, "
            f"whose {DEGREE} tells that no rank is missing."
        )
    limits.RANKS.check(degree, folder.label)
    names = [f"{stem}.tp{rank:02}.pdparams" for rank in range(degree)]
    if missing := sorted(set(names).difference(folder.names)):
        raise make_missing_error(folder.label, missing)
    return names


def _find_axis(key: str, shards: Sequence[Tensor], config: Mapping[str, Any]) -> int | None:
    """Find the axis along which the ranks share a tensor, or None if each has all of it. Weights are `[in, out]`."""
    layer, _, part = key.rpartition(".")
    layer = layer.rpartition(".")[2]
    if not shards[0].shape:
        return None
    if layer in _DIVIDED:
        count = config.get(_DIVIDED[layer])
        # An adapter may come without the model's config.
        if count % len(shards) if type(count) is int else part != "bias" and are_equal(shards[0], shards[-1]):
            return None
    is_tied = config.get(TIE_SETTING, TYING_TYPES.get(str(config.get("model_type"))))
    if layer in _BY_ROWS or (layer == "lm_head" and is_tied):
        return 0 if part in ("weight", "lora_A") else None
    return len(shards[0].shape) - 1 if layer in _BY_COLUMNS and part in ("weight", "bias", "lora_B") else None
