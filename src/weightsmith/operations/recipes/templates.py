"""The chat template and the stop tokens of a merge."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.sidefiles import TEMPLATE_FILE, SideFiles
from weightsmith.storage.source import memory_file
from weightsmith.tokenizer import chat
from weightsmith.tokenizer.vocabulary import read_vocabulary


class Template(NamedTuple):
    """Three Jinja expressions: what starts a chat, the message `m`, and what prompts the answer."""

    start: str
    turn: str
    prompt: str
    end_of_turn: str | None = None  # where it is not the tokenizer's own end token

    def __str__(self) -> str:
        loop = f"{{% for m in messages %}}{{{{ {self.turn} }}}}{{% endfor %}}"
        return f"{{{{ {self.start} }}}}{loop}{{% if add_generation_prompt %}}{{{{ {self.prompt} }}}}{{% endif %}}"


_LACKING = "the chat template needs tokens that the tokenizer lacks; `tokenizer_source: union` would add them"
_LLAMA3_HEADER = r"'<|start_header_id|>' + {} + '<|end_header_id|>\n\n'"
NAMED_TEMPLATES = {
    "alpaca": Template(
        "''",
        r"'### Instruction:\n' + m.content + '\n\n' if m.role == 'user' else "
        r"'### Response:\n' + m.content + '\n\n' if m.role == 'assistant' else m.content + '\n\n'",
        r"'### Response:\n'",
    ),
    "chatml": Template(
        "''",
        r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'",
        r"'<|im_start|>assistant\n'",
        "<|im_end|>",
    ),
    "exaone": Template(
        r"'' if messages[0].role == 'system' else '[|system|][|endofturn|]\n'",
        r"'[|' + m.role + '|]' + m.content + ('\n' if m.role == 'user' else '[|endofturn|]\n')",
        "'[|assistant|]'",
        "[|endofturn|]",
    ),
    "llama3": Template(
        "bos_token",
        _LLAMA3_HEADER.format("m.role") + " + m.content | trim + '<|eot_id|>'",
        _LLAMA3_HEADER.format("'assistant'"),
        "<|eot_id|>",
    ),
    "mistral": Template(
        "bos_token",
        r"' ' + m.content + eos_token if m.role == 'assistant' else "
        r"' [INST] ' + m.content + '\n\n' if m.role == 'system' else "
        "('' if loop.previtem and loop.previtem.role == 'system' else ' [INST] ') + m.content + ' [/INST]'",
        "''",
    ),
}


def find_commonest_template(models: Sequence[Checkpoint]) -> Checkpoint | None:
    """Find the first model that has the template which most have."""
    templates = {model: text for model in models if (text := chat.read_chat_template(model.files))}
    counts = Counter(templates.values())
    return max(templates, key=lambda model: counts[templates[model]], default=None)


def with_template(result: Checkpoint, wanted: str | None, models: Sequence[Checkpoint]) -> Checkpoint:
    """Set the template that the recipe asks for. By default a tokenizer keeps its own, or takes the commonest."""
    stops: list[str] = []
    if wanted is not None and wanted != "auto":
        result, stops = set_template(result.with_note("chat template from the recipe"), wanted, _LACKING)
    elif wanted or not chat.read_chat_template(result.files):
        result = _with_commonest(result, models, insist=bool(wanted))
    for model in models:  # a base often has the template, but not the stop token that its fine-tunes learnt
        if other := read_vocabulary(model.files):
            stops += [token for token in chat.list_stop_tokens(model.files) if token in other.added]
    return with_stop_tokens(result, stops)


def set_template(result: Checkpoint, wanted: str, if_lacking: str) -> tuple[Checkpoint, list[str]]:
    """Set a template by its name or text, and return the tokens that end its turns. Warn of any that are absent."""
    named, vocabulary = NAMED_TEMPLATES.get(wanted), read_vocabulary(result.files)
    source = SideFiles({TEMPLATE_FILE: memory_file(TEMPLATE_FILE, str(named or wanted).encode(errors="replace"))})
    result = replace(result, files=chat.with_template_of(result.files, source))
    stops = [named.end_of_turn] if named and named.end_of_turn else []
    return result.with_warning(if_lacking, (t for t in stops if not vocabulary or t not in vocabulary.ids)), stops


def with_stop_tokens(result: Checkpoint, stops: Sequence[str]) -> Checkpoint:
    files, added = chat.add_stop_tokens(result.files, stops)
    return replace(result, files=files).with_note("stop tokens added, since the chat template uses them", added)


def _with_commonest(result: Checkpoint, models: Sequence[Checkpoint], insist: bool) -> Checkpoint:
    if not (source := find_commonest_template(models)):
        return result.with_warning("chat_template is auto, but no model has one") if insist else result
    kept, other = read_vocabulary(result.files), read_vocabulary(source.files)
    if not (
        kept and other and (lacking := [t for t in chat.list_chat_tokens(source.files, other) if t not in kept.ids])
    ):
        files = chat.with_chat_of(result.files, source.files)
        return replace(result, files=files).with_note(f"chat template and stop tokens from {source.name}")
    if not insist:
        return result.with_warning(f"the result has no chat template, since {_LACKING}", lacking)
    result = replace(result, files=chat.with_template_of(result.files, source.files))
    return result.with_note(f"chat template from {source.name}").with_warning(_LACKING, lacking)
