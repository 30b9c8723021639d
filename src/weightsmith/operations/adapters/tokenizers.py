"""The tokenizer, chat template and stop tokens that the adapters were trained with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from weightsmith.alignment.tokens import LEAST_OVERLAP
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import find_roles
from weightsmith.sidefiles import SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer.chat import read_chat_template, read_stop_ids, with_chat_of, with_stop_ids
from weightsmith.tokenizer.editing import with_ids_moved
from weightsmith.tokenizer.vocabulary import Vocabulary, is_reserved, read_vocabulary

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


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
    return _with_chat(merged, template_sources[0], template_sources[1:]) if template_sources else merged


def _with_vocabulary(merged: Checkpoint, base: Checkpoint, vocabularies: Mapping[Checkpoint, Vocabulary]) -> Checkpoint:
    source, new = max(vocabularies.items(), key=lambda item: item[1].size)
    for other, vocabulary in vocabularies.items():
        if clashes := _list_displaced(vocabulary, new):
            raise WeightsmithError(
                f"{source.label} and {other.label} were trained with different tokens at the same ids: "
                f"{abridge(clashes)}. Merge them into separate models."
            )
    old = read_vocabulary(base.files) or new
    if moved := _list_displaced(old, new):
        _check_related(merged, base, source, old.overlap(new))
    files = _with_tokenizer(with_ids_moved(merged.files, old, new), source.files, agrees=not moved)
    if not read_chat_template(files) and (inline := base.files.json(TOKENIZER_CONFIG).get("chat_template")):
        files = files.patch(TOKENIZER_CONFIG, {"chat_template": inline})
    stops = (new.find(id, old) for id in read_stop_ids(base.files, old))
    files = with_stop_ids(files, [id for id in stops if id is not None])
    slots = (id for id, text in old.tokens.items() if new.tokens.get(id, text) != text and is_reserved(text))
    text = f"{source.name} has other tokens at these tokens' ids; rows keep their places, as in training"
    return (
        replace(merged, files=files)
        .with_note(f"tokenizer from {source.name}")
        .with_note("reserved tokens renamed", (f"{old.tokens[id]} -> {new.tokens[id]}" for id in slots))
        .with_warning(text, moved)
    )


def _with_chat(merged: Checkpoint, source: Checkpoint, others: Sequence[Checkpoint]) -> Checkpoint:
    processors = {name: source.files[name] for name in _PROCESSOR_FILES if name in source.files}
    files, template = source.files, read_chat_template(source.files)
    if not read_vocabulary(files):
        files = merged.files.tokenizer.without([TOKENIZER_CONFIG, SPECIAL_TOKENS]).with_files(files)
    differing = (other.name for other in others if read_chat_template(other.files) != template)
    return (
        replace(merged, files=with_chat_of(merged.files.with_files(processors), files))
        .with_note(f"{'chat template and ' if template else ''}stop tokens from {source.name}")
        .with_note(f"from {source.name}", processors)
        .with_warning("these adapters were trained with another chat template", differing)
    )


def _list_displaced(old: Vocabulary, new: Vocabulary) -> list[str]:
    """List the old tokens whose ids now mean something else. A reserved slot may get a name."""
    return [text for id, text in old.tokens.items() if new.tokens.get(id, text) != text and not is_reserved(text)]


def _check_related(merged: Checkpoint, base: Checkpoint, adapter: Checkpoint, overlap: float) -> None:
    matrix = find_roles(base.tensors).matrix
    if overlap < LEAST_OVERLAP and matrix and merged.tensors.get(matrix) == base.tensors[matrix]:
        raise WeightsmithError(
            f"{adapter.label} and {base.label} have unrelated tokenizers: only {overlap:.0%} of the tokens are "
            "shared, and the adapter brings no embedding of its own. Was it trained on another model?"
        )


def _with_tokenizer(files: SideFiles, source: SideFiles, agrees: bool) -> SideFiles:
    """Take the source's tokenizer. Where the vocabularies agree, keep the base's files that do not overrule it."""
    stale = [TOKENIZER, SPECIAL_TOKENS] if TOKENIZER_CONFIG in source else [TOKENIZER]
    return files.without(stale if agrees else files.tokenizer).with_files(source.tokenizer)
