"""The tokenizer, chat template and stop tokens that the adapters were trained with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from weightsmith.alignment.tokens import LEAST_OVERLAP
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import find_roles
from weightsmith.sidefiles import SPECIAL_TOKENS, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer.adopting import adopt_tokenizer, find_renamed, list_displaced
from weightsmith.tokenizer.chat import (
    list_stop_tokens,
    read_chat_template,
    read_named_templates,
    read_stop_ids,
    with_chat_of,
    with_stop_ids,
)
from weightsmith.tokenizer.editing import read_special_token, with_ids_moved
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def with_tokenizer_of(merged: Checkpoint, base: Checkpoint, adapters: Sequence[tuple[Checkpoint, float]]) -> Checkpoint:
    """Take the adapters' largest vocabulary, and the template of the first added adapter that has one."""
    vocabularies = {adapter: vocabulary for adapter, _ in adapters if (vocabulary := read_vocabulary(adapter.files))}
    added = [adapter for adapter, weight in adapters if weight > 0]
    template_sources = [adapter for adapter in added if read_chat_template(adapter.files)]
    template_sources = template_sources or [adapter for adapter in added if adapter.files.tokenizer]
    if vocabularies:
        merged = _with_vocabulary(merged, base, vocabularies)
    elif find_roles(merged.tensors).rows > find_roles(base.tensors).rows:
        text = "the adapter added rows but saved no tokenizer; copy in the one that it was trained with"
        merged = merged.with_warning(text)
    return _with_chat(merged, base, template_sources[0], template_sources[1:]) if template_sources else merged


def choose_vocabulary(vocabularies: Mapping[Checkpoint, Vocabulary]) -> tuple[Checkpoint, Vocabulary]:
    """Choose the adapter with the largest vocabulary, which must contain the others."""
    source, new = max(vocabularies.items(), key=lambda item: item[1].size)
    for other, vocabulary in vocabularies.items():
        if clashes := list_displaced(vocabulary, new):
            raise WeightsmithError(
                f"{source.label} and {other.label} were trained with different tokens at the same ids: "
                f"{abridge(clashes)}. Merge them into separate models."
            )
    return source, new


def _with_vocabulary(merged: Checkpoint, base: Checkpoint, vocabularies: Mapping[Checkpoint, Vocabulary]) -> Checkpoint:
    source, new = choose_vocabulary(vocabularies)
    old = read_vocabulary(base.files) or new
    if moved := list_displaced(old, new):
        _check_related(merged, base, source, old.overlap(new))
    files = adopt_tokenizer(with_ids_moved(merged.files, old, new), old, source.files, new)
    if not read_chat_template(files) and (inline := base.files.json(TOKENIZER_CONFIG).get("chat_template")):
        files = files.patch(TOKENIZER_CONFIG, {"chat_template": inline})
    stops = [found for id in read_stop_ids(base.files, old) if (found := new.find(id, old)) is not None]
    if not set(stops) <= set(read_stop_ids(files, new)):
        files = with_stop_ids(files, stops)
    is_unchanged = files.tokenizer == merged.files.tokenizer
    note = (
        f"{source.name} has the base's tokenizer, whose files are kept"
        if is_unchanged
        else f"tokenizer from {source.name}"
    )
    text = f"{source.name} has other tokens at these tokens' ids; rows keep their places, as in training"
    return (
        replace(merged, files=files)
        .with_note(note)
        .with_note("reserved tokens renamed", (f"{slot} -> {name}" for slot, name in find_renamed(old, new).items()))
        .with_warning(text, moved)
    )


def _with_chat(merged: Checkpoint, base: Checkpoint, source: Checkpoint, others: Sequence[Checkpoint]) -> Checkpoint:
    processors = {name: source.files[name] for name in PROCESSOR_FILES if name in source.files}
    files, templates, replaced = source.files, read_named_templates(source.files), read_named_templates(base.files)
    if not read_vocabulary(files):
        files = merged.files.tokenizer.without([TOKENIZER_CONFIG, SPECIAL_TOKENS]).with_files(files)
    differing = (other.name for other in others if read_named_templates(other.files) != templates)
    result = (
        replace(merged, files=merged.files.with_files(processors))
        .with_note(f"from {source.name}", processors)
        .with_warning("these adapters were trained with another chat template", differing)
    )
    has_new_template = bool(templates) and templates != replaced
    if not has_new_template and _stops_alike(base.files, files):
        return result
    result = replace(result, files=with_chat_of(result.files, files))
    if has_new_template and replaced:
        result = result.with_warning(
            f"the chat template of {source.name} differs from the base's and replaces it; "
            "check that it still has what you need, such as tools"
        )
    return result.with_note(f"{'chat template and ' if templates else ''}stop tokens from {source.name}")


def _stops_alike(base: SideFiles, source: SideFiles) -> bool:
    """Tell whether the source ends a text with the base's token, and stops at none that the base does not."""
    ends = {read_special_token(files, "eos_token") for files in (base, source)} - {None}
    return len(ends) < 2 and set(list_stop_tokens(source)) <= set(list_stop_tokens(base))


def _check_related(merged: Checkpoint, base: Checkpoint, adapter: Checkpoint, overlap: float) -> None:
    matrix = find_roles(base.tensors).matrix
    if overlap < LEAST_OVERLAP and matrix and merged.tensors.get(matrix) == base.tensors[matrix]:
        raise WeightsmithError(
            f"{adapter.label} and {base.label} have unrelated tokenizers: only {overlap:.0%} of the tokens are "
            "shared, and the adapter brings no embedding of its own. Was it trained on another model?"
        )
