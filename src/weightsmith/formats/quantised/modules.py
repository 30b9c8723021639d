"""Which modules loaders quantise together, and how each scheme's config leaves some in 16 bits."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from weightsmith.formats.quantised.declarations import KEYS, MODELOPT_FILE
from weightsmith.naming.structure import Structure
from weightsmith.sidefiles import SideFiles

SKIP_LISTS = {
    **dict.fromkeys(("compressed-tensors", "modelopt"), "ignore"),
    **dict.fromkeys(("fp8", "fbgemm_fp8", "awq"), "modules_to_not_convert"),
    "bitsandbytes": "llm_int8_skip_modules",
}
HEAD = "lm_head"
_FUSED = re.compile(r"(?<=\.experts)\..*|\.([qkv]_proj|(gate|up)_proj|q_a_proj|kv_a_proj_with_mqa)\.weight$")


def group_fused(names: Iterable[str]) -> list[list[str]]:
    """Group the weights that vLLM fuses, each set of which must be quantised wholly or not at all."""
    groups = defaultdict(list)
    for name in names:
        groups[_FUSED.sub(lambda match: f".{bool(match[1])}.{bool(match[2])}", name)].append(name)
    return list(groups.values())


def name_modules(weights: Collection[str], model: Structure) -> list[str]:
    """Name the weights' modules as they are stored, and as transformers has them in memory."""
    wanted = set(weights)
    loaded = (name for name, view in model.parameters.items() if not wanted.isdisjoint(view.names))
    return list(dict.fromkeys(name.rpartition(".")[0] for name in (*weights, *loaded)))


def with_skipped(files: SideFiles, method: str, modules: list[str]) -> SideFiles:
    """Add modules to every list of those that are not quantised."""

    def extend(settings: dict[str, Any], key: str) -> dict[str, Any]:
        listed = settings.get(key)  # with no list, transformers skips the head
        return settings | {key: [*(listed if isinstance(listed, list) else [HEAD]), *modules]}

    for key in KEYS[:2]:
        if isinstance(settings := files.setting(key), dict):
            files = files.with_setting(key, extend(settings, SKIP_LISTS[method]))
    if isinstance(settings := files.json(MODELOPT_FILE).get("quantization"), dict):
        files = files.patch(MODELOPT_FILE, {"quantization": extend(settings, "exclude_modules")})
    return files
