"""One vocabulary for several models, and each model's rows for it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.alignment.row_map import ABSENT, RowMap, assemble_rows, check_rows_can_move, combine_rows
from weightsmith.alignment.side_files import find_vocabulary
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array
from weightsmith.naming.structure import Structure
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.tensor import Tensor
from weightsmith.tokenizer.chat import list_chat_tokens
from weightsmith.tokenizer.editing import Token, with_tokens
from weightsmith.tokenizer.vocabulary import Vocabulary, is_reserved, read_token_flags, read_vocabulary

LEAST_OVERLAP = 0.9  # of tokenizers that descend from one another; separately trained ones can share 85%


@dataclass(frozen=True)
class TokenAlignment:
    maps: Sequence[RowMap]  # one for each model
    shared: Array  # for each row of the result, whether arithmetic applies
    owners: Array  # for each row of the result, the model that it is copied from where it does not, or ABSENT

    def combine(self, tensors: Sequence[Tensor | None], axis: int, function: Callable[..., Tensor] | None) -> Tensor:
        """Call the function on the shared rows, and copy the others. With no function, all are copied."""
        present = [tensor for tensor in tensors if tensor]
        shared = self.shared & (function is not None)
        pieces = [
            rows.limit(~shared & (self.owners == index)).pick(tensor, axis)
            for index, (rows, tensor) in enumerate(zip(self.maps, tensors, strict=True))
            if tensor
        ]
        if function and shared.any():
            maps = [rows.limit(shared) for rows, tensor in zip(self.maps, tensors, strict=True) if tensor]
            pieces.insert(0, combine_rows(function, maps, present, axis))
        return assemble_rows(pieces, axis, repeat_mean(present[0], axis, shared.size))


def align_tokens(
    models: Sequence[Structure],
    contributors: Collection[int],
    template_source: int,
    *,
    rows_are_combined: bool,
    chat_token_rows: bool = False,
) -> tuple[Checkpoint, TokenAlignment | None]:
    """Return the first model with the result's tokenizer, and the alignment unless the rows match by position.

    The tokens that the models numbered in `contributors` added join the result, which will have the chat template of
    the model number `template_source`.
    """
    primary, counts = models[0].checkpoint, [model.roles.rows for model in models]
    vocabularies = _read_vocabularies(models, rows_are_combined)
    whole_rows = [(model.checkpoint.delta and model.checkpoint.delta.whole_rows) or () for model in models]
    if (old := vocabularies[0]) is None or not counts[0]:
        return primary, None
    same_tokens = all(v is old or (v and v.tokens == old.tokens) for v in vocabularies)
    if same_tokens and len(set(counts)) == 1 and not any(whole_rows) and not chat_token_rows:
        return primary, None
    for model, other in zip(models[1:], vocabularies[1:], strict=True):
        if rows_are_combined and other and (overlap := old.overlap(other)) < LEAST_OVERLAP:
            raise WeightsmithError(
                f"{primary.label} and {model.checkpoint.label} have unrelated tokenizers: only {overlap:.0%} of the "
                "tokens are shared. If the other weights do descend from one model, give the models one tokenizer "
                f"with `weightsmith transplant-tokenizer`, or {_advise_excluding(models)}"
            )
    for model in () if same_tokens else models:
        check_rows_can_move(model.checkpoint)

    needed = set(list_chat_tokens(models[template_source].files, vocabularies[template_source] or old))
    offered = [vocabulary for i, vocabulary in enumerate(vocabularies) if vocabulary and i in contributors]
    renamed, appended, left_out = _choose_new_tokens(old, offered, needed, all_added=rows_are_combined)
    new = Vocabulary({**old.tokens, **{id: token.text for id, token in (renamed | appended).items()}}, old.added)
    ids = np.arange(max(counts[0], max(appended, default=0) + 1))

    def map_rows(vocabulary: Vocabulary | None, count: int) -> RowMap:
        rows = RowMap.by_token(vocabulary, new, count if vocabulary else 0, ids.size)
        if vocabulary and renamed:  # other models may still know these by their old names
            return rows.fall_back_on(RowMap.by_token(vocabulary, old, count, ids.size).limit(np.isin(ids, [*renamed])))
        return rows

    maps = list(map(map_rows, vocabularies, counts))
    maps[0] = maps[0].limit(~np.isin(ids, [*appended]))  # the first model has only padding there
    shared = np.all([m.present & ~np.isin(m.sources, whole) for m, whole in zip(maps, whole_rows, strict=True)], 0)
    may_give = np.array([rows.present & (i == 0 or i in contributors) for i, rows in enumerate(maps)])
    owners = np.where(may_give.any(0), may_give.argmax(0), ABSENT)
    # A template's token that the base lacks was trained by the chat model, whatever row the first model has for it.
    for_chat = np.isin(ids, [new.ids.get(text, ABSENT) for text in needed]) & may_give[template_source]
    for_chat &= (owners != template_source) & (chat_token_rows | (rows_are_combined & ~shared))
    owners[for_chat] = template_source

    chat, moved, kept = models[template_source].checkpoint, np.any([m.moved for m in maps], 0), owners == 0
    files = with_tokens(primary.files, old, renamed | appended).with_vocab_size(counts[0], ids.size)
    result = (
        replace(primary, files=files)
        .with_note("tokens matched by text at other ids", new.select(moved & shared))
        .with_note(f"tokens that not every input has keep the rows of {primary.name}", new.select(kept & ~shared))
        .with_note("tokens appended with the rows of the model that added them", (t.text for t in appended.values()))
        .with_note(f"the chat template's tokens take the rows of {chat.name}", new.select(for_chat))
        .with_note("reserved tokens renamed", (f"{old.tokens[id]} -> {token.text}" for id, token in renamed.items()))
        .with_warning(f"tokens left out, since the tokenizer of {primary.name} cannot produce them", left_out)
    )
    return result, TokenAlignment(maps, shared, owners)


def _read_vocabularies(models: Sequence[Structure], rows_are_combined: bool) -> list[Vocabulary | None]:
    """Read each model's vocabulary. A delta that was saved as one file knows its own by a digest."""
    first_by_rows = {model.roles.rows: model for model in reversed(models)}
    fallbacks = {rows: find_vocabulary(model, models) for rows, model in first_by_rows.items()}
    vocabularies = [read_vocabulary(model.checkpoint.files) or fallbacks[model.roles.rows] for model in models]
    for index, model in enumerate(model.checkpoint for model in models):
        if model.delta and model.delta.vocabulary and any(vocabularies) and not read_vocabulary(model.files):
            found = next((v for v in vocabularies if v and v.digest == model.delta.vocabulary), None)
            if not found and rows_are_combined:
                raise WeightsmithError(
                    f"{model.label} was saved without its tokenizer, which differs from those of the other inputs. "
                    "Make the delta again as a folder."
                )
            vocabularies[index] = found or vocabularies[index]
    lacking = [models[i].checkpoint for i, found in enumerate(vocabularies) if models[i].roles.rows and not found]
    if lacking and rows_are_combined and len({model.roles.rows for model in models} - {0}) > 1:
        sizes = ", ".join(f"{model.checkpoint.label} has {model.roles.rows:,}" for model in models)
        raise WeightsmithError(
            f"The embeddings differ in rows ({sizes}), and {lacking[0].label} has no tokenizer to match them by. "
            f"Put its tokenizer beside it, or {_advise_excluding(models)}"
        )
    return vocabularies


def _advise_excluding(models: Sequence[Structure]) -> str:
    names = dict.fromkeys(name for model in models for name in model.roles.token_axes)
    return f"leave the embeddings out with `exclude={list(names)}`"


def _choose_new_tokens(
    old: Vocabulary, offered: Sequence[Vocabulary], needed: set[str], all_added: bool
) -> tuple[dict[int, Token], dict[int, Token], list[str]]:
    """Sort the tokens that the old vocabulary lacks into renamed slots, appended ones, and those left out."""
    renamed: dict[int, Token] = {}
    appended: dict[int, Token] = {}
    left_out: list[str] = []
    seen = set(old.ids)
    for other in offered:
        for id, text in sorted(item for item in other.tokens.items() if item[1] not in seen):
            seen.add(text)
            token = Token(text, other.added.get(text) or read_token_flags({"special": True}))
            wanted = text in needed or (all_added and not is_reserved(text))
            if old.find(id, other) == id and id not in renamed and is_reserved(old.tokens[id]):
                if wanted and old.tokens[id] not in needed:
                    renamed[id] = token
            elif text in needed or (wanted and text in other.added):
                appended[old.size + len(appended)] = token
            elif wanted:
                left_out.append(text)
    return renamed, appended, left_out
