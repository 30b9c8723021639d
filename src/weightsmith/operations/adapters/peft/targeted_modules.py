"""The layers that a config targets, for an adapter whose file has no tensors of theirs to name them."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.layers import find_position
from weightsmith.naming.structure import Structure
from weightsmith.operations.adapters.peft.config import MERGE_WITH_PEFT, PeftConfig


def list_targeted_modules(config: PeftConfig, base: Checkpoint) -> list[str]:
    """List them where that cannot depend on the class or the release of transformers that loaded the base."""
    structure = Structure(base)
    matrices = (name for name in structure.parameters if name.endswith(".weight"))
    modules = [module for name in matrices if _is_targeted(config, module := name.removesuffix(".weight"))]
    stored = [name for name in base.tensors if _is_targeted(config, name.removesuffix(".weight"))]
    is_plain = structure.architecture.is_known and len(structure.parts) == 1 and len(stored) == len(modules)
    if not (modules and is_plain and all(map(find_position, modules))):
        raise WeightsmithError(
            f"{config.label} names its layers only by patterns, and in {base.label} weightsmith cannot be sure which "
            f"ones those matched in training. {MERGE_WITH_PEFT}"
        )
    return modules


def _is_targeted(config: PeftConfig, module: str) -> bool:
    is_saved = any(f".{name}." in f".{module}." for name in config.names("modules_to_save"))
    if is_saved or _is_named(config, "exclude_modules", module) or not _is_named(config, "target_modules", module):
        return False
    targets, layers = config.values["target_modules"], config.get("layers_to_transform", (int, list), [])
    if isinstance(targets, str) or module in targets or layers == []:
        return True
    stacks = config.get("layers_pattern", (str, list), [])
    stacks = [stacks] if stacks and isinstance(stacks, str) else stacks
    position = find_position(module)
    if not position or (stacks and not any(config.matches(rf"(.*\.)?{s}", position.stack) for s in stacks)):
        return False
    return position.layer in (layers if isinstance(layers, list) else [layers])


def _is_named(config: PeftConfig, option: str, module: str) -> bool:
    """Match one regular expression against the whole name, or a list of words against its end."""
    if isinstance(named := config.get(option, (str, list), []), str):
        return config.matches(named, module)
    return any(f".{module}".endswith(f".{name}") for name in config.names(option))
