"""The ways of splitting text that llama.cpp knows by name, and how tokenizer.json spells each."""

from typing import Any, NamedTuple

from weightsmith.tokenizer.splitting import list_steps

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES, _UP_TO_THREE = r"\s*[\r\n]+|\s+(?!\S)|\s+", "{1,3}"
_GPT4 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{_UP_TO_THREE}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{_UP_TO_THREE}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


class PreTokenizer(NamedTuple):
    pattern: str | None = None  # None is ByteLevel's own
    splits_digits: bool = False
    ignores_merges: bool = False  # takes a word whole if it is in the vocabulary


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    "smollm": PreTokenizer(splits_digits=True),
    "llama-bpe": PreTokenizer(_GPT4, ignores_merges=True),
    "dbrx": PreTokenizer(_GPT4),
    "qwen2": PreTokenizer(_GPT4.replace(_UP_TO_THREE, "")),
    "gpt-4o": PreTokenizer(_GPT4O),
    "tekken": PreTokenizer(_GPT4O.replace(_UP_TO_THREE, "").replace(f"{_CONTRACTION}?", ""), ignores_merges=True),
}
OTHER_NAMES = {
    "refact": "smollm",
    "starcoder": "smollm",
    "olmo": "gpt-2",
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
}
OTHER_NAMES |= {"deepseek-r1-qwen": "qwen2", "smaug-bpe": "dbrx"}


def recognise(stage: Any, ignores_merges: bool) -> str | None:
    """Name a pre-tokenizer by its structure. Where none agrees on `ignores_merges`, the rest decides."""
    found = _read(list_steps(stage))
    names = [name for name, known in PRE_TOKENIZERS.items() if found and known[:2] == found[:2]]
    return min(names, key=lambda name: PRE_TOKENIZERS[name].ignores_merges != ignores_merges, default=None)


def _read(steps: list[dict[str, Any]]) -> PreTokenizer | None:
    if not steps or steps[-1].get("type") != "ByteLevel" or steps[-1].get("add_prefix_space"):
        return None
    match steps[:-1], steps[-1].get("use_regex", True):
        case [], True:
            return PreTokenizer()
        case [{"type": "Digits", "individual_digits": True}], True:
            return PreTokenizer(splits_digits=True)
        case [{"type": "Split", "pattern": {"Regex": str(pattern)}} as split], False:
            keeps_matches = split.get("behavior") == "Isolated" or (
                split.get("behavior") == "Removed" and split.get("invert")
            )
            return PreTokenizer(pattern.replace("\r", r"\r").replace("\n", r"\n")) if keeps_matches else None
    return None


def build_stage(known: PreTokenizer) -> dict[str, Any]:
    steps: list[dict[str, Any]] = [{"type": "Digits", "individual_digits": True}] * known.splits_digits
    if known.pattern:
        steps.append({"type": "Split", "pattern": {"Regex": known.pattern}, "behavior": "Isolated", "invert": False})
    steps.append(
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": not known.pattern}
    )
    return {"type": "Sequence", "pretokenizers": steps}
