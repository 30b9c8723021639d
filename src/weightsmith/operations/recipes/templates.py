"""The chat template and the stop tokens of a merge."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import memory_file
from weightsmith.tokenizer.chat import (
    TEMPLATE_FILE,
    list_chat_tokens,
    read_chat_template,
    read_stop_ids,
    select_template_files,
    with_chat_of,
    with_stop_ids,
)
from weightsmith.tokenizer.vocabulary import TOKENIZER_CONFIG, read_vocabulary


class Template(NamedTuple):
    text: str
    end_of_turn: str | None = None  # where it is not the tokenizer's own end token


def _build_template(start: str, turn: str, prompt: str) -> str:
    """Join three Jinja expressions into a template. `turn` sees the message as `m`."""
    loop = f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
    return f"{{{{ {start} }}}}{loop}{{% if add_generation_prompt %}}{{{{ {prompt} }}}}{{% endif %}}"


_LLAMA3_HEADER = r"'<|start_header_id|>' + {} + '<|end_header_id|>\n\n'"
NAMED_TEMPLATES = {
    "alpaca": Template(
        _build_template(
            "''",
            r"'### Instruction:\n' + m.content + '\n\n' if m.role == 'user' else "
            r"'### Response:\n' + m.content + '\n\n' if m.role == 'assistant' else m.content + '\n\n'",
            r"'### Response:\n'",
        )
    ),
    "chatml": Template(
        _build_template(
            "''", r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'", r"'<|im_start|>assistant\n'"
        ),
        "<|im_end|>",
    ),
    "exaone": Template(
        _build_template(
            r"'' if messages[0].role == 'system' else '[|system|][|endofturn|]\n'",
            r"'[|' + m.role + '|]' + m.content + ('\n' if m.role == 'user' else '[|endofturn|]\n')",
            "'[|assistant|]'",
        ),
        "[|endofturn|]",
    ),
    "llama3": Template(
        _build_template(
            "bos_token",
            _LLAMA3_HEADER.format("m.role") + " + m.content | trim + '<|eot_id|>'",
            _LLAMA3_HEADER.format("'assistant'"),
        ),
        "<|eot_id|>",
    ),
    "mistral": Template(
        _build_template(
            "bos_token",
            r"' ' + m.content + eos_token if m.role == 'assistant' else "
            r"' [INST] ' + m.content + '\n\n' if m.role == 'system' else "
            "('' if loop.previtem and loop.previtem.role == 'system' else ' [INST] ') + m.content + ' [/INST]'",
            "''",
        )
    ),
}


def find_commonest_template(models: Sequence[Checkpoint]) -> Checkpoint | None:
    """Find the first model that has the template which most have."""
    templates = {model: text for model in models if (text := read_chat_template(model.files))}
    counts = Counter(templates.values())
    return max(templates, key=lambda model: counts[templates[model]], default=None)


def with_template(result: Checkpoint, wanted: str | None, models: Sequence[Checkpoint]) -> Checkpoint:
    """Set the template that the recipe asks for. By default a tokenizer keeps its own, or takes the commonest."""
    vocabulary = read_vocabulary(result.files)
    ids, stops = vocabulary.ids if vocabulary else {}, []
    if wanted not in (None, "auto"):
        text, end = NAMED_TEMPLATES.get(wanted, Template(wanted))
        result = _with_text(result, text).with_note("chat template from the recipe")
        stops = [end] if end else []
        result = result.with_note(_LACKING, (token for token in stops if token not in ids), warning=True)
    elif wanted or not read_chat_template(result.files):
        result = _with_commonest(result, models, insist=bool(wanted))
    for model in models:  # a base often has the template, but not the stop token that its fine-tunes learnt
        if vocabulary and (own := read_vocabulary(model.files)):
            stops += [own.tokens[id] for id in read_stop_ids(model.files, own) if own.tokens.get(id) in own.added]
    known, template = read_stop_ids(result.files, vocabulary), read_chat_template(result.files) or ""
    new = [token for token in dict.fromkeys(stops) if token in template and token in ids and ids[token] not in known]
    if not new:
        return result
    files = with_stop_ids(result.files, [*known, *(ids[token] for token in new)])
    return replace(result, files=files).with_note("stop tokens added, since the chat template uses them", new)


_LACKING = (
    "the chat template needs tokens that the tokenizer lacks; `tokenizer_source: union` takes them from the models"
)


def _with_commonest(result: Checkpoint, models: Sequence[Checkpoint], insist: bool) -> Checkpoint:
    if not (donor := find_commonest_template(models)):
        return result.with_note("chat_template is auto, but no model has one", warning=True) if insist else result
    own, theirs = read_vocabulary(result.files), read_vocabulary(donor.files)
    lacking = (
        [token for token in list_chat_tokens(donor.files, theirs) if token not in own.ids] if own and theirs else []
    )
    if not lacking:
        files = with_chat_of(result.files, donor.files)
        return replace(result, files=files).with_note(f"chat template and stop tokens from {donor.name}")
    if not insist:
        return result.with_note(f"the result has no chat template, since {_LACKING}", lacking, warning=True)
    inline = {key: value for key, value in donor.files.json(TOKENIZER_CONFIG).items() if key == "chat_template"}
    files = (
        without_template(result.files).with_files(select_template_files(donor.files)).patch(TOKENIZER_CONFIG, inline)
    )
    return (
        replace(result, files=files)
        .with_note(f"chat template from {donor.name}")
        .with_note(_LACKING, lacking, warning=True)
    )


def _with_text(result: Checkpoint, text: str) -> Checkpoint:
    file = memory_file(TEMPLATE_FILE, text.encode(errors="replace"))
    return replace(result, files=without_template(result.files).with_files({TEMPLATE_FILE: file}))


def without_template(files: SideFiles) -> SideFiles:
    return files.without(select_template_files(files)).patch(TOKENIZER_CONFIG, {}, remove=["chat_template"])
