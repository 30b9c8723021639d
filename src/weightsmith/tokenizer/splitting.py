"""Whether two tokenizers of one vocabulary turn text into the same ids."""

from typing import Any

from weightsmith.sidefiles import TOKENIZER, TOKENIZER_CONFIG, SideFiles

_OPTIONS = ("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "split_special_tokens")
_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")


def splits_alike(files: SideFiles, saved: SideFiles) -> bool:
    """Tell whether a tokenizer that was loaded and saved again still has the options and the stages that it had."""
    settings = files.json(TOKENIZER_CONFIG), saved.json(TOKENIZER_CONFIG)
    if any({side.get(key) for side in settings if type(side.get(key)) is bool} == {True, False} for key in _OPTIONS):
        return False
    if TOKENIZER not in files or TOKENIZER not in saved:
        return True
    old, new = files.json(TOKENIZER), saved.json(TOKENIZER)
    if list_template(old) != list_template(new) or _adds_prefix_space(old) != _adds_prefix_space(new):
        return False
    # In transformers 5 a model's own class builds these two stages anew, whatever the file says.
    is_rebuilt = settings[1].get("tokenizer_class") not in _GENERIC_CLASSES
    return is_rebuilt or all(_agree(old.get(stage), new.get(stage)) for stage in ("normalizer", "pre_tokenizer"))


def _agree(old: Any, new: Any) -> bool:
    """Compare two stages by the fields that both have, since newer releases spell out more defaults."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agree(old[key], new[key]) for key in old.keys() & new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    return bool(old == new)


def list_steps(stage: Any) -> list[dict[str, Any]]:
    if not isinstance(stage, dict):
        return []
    inner = next((stage[key] for key in ("pretokenizers", "processors", "normalizers") if key in stage), None)
    return [step for part in inner for step in list_steps(part)] if isinstance(inner, list) else [stage]


def _adds_prefix_space(contents: dict[str, Any]) -> bool:
    steps = list_steps(contents.get("pre_tokenizer"))
    return any(step.get("type") == "ByteLevel" and step.get("add_prefix_space") for step in steps)


def list_template(contents: dict[str, Any]) -> list[Any]:
    """List the special tokens that are put around a text, with None in the place of the text."""
    for step in list_steps(contents.get("post_processor")):
        match step:
            case {"cls": [first, _], "sep": [last, _]}:
                return [first, None, last]
            case {"single": [*pieces]}:
                return list(map(_read_special_piece, pieces))
    return [None]


def _read_special_piece(piece: Any) -> Any:
    match piece:
        case {"SpecialToken": {"id": text}}:
            return text
    return None
