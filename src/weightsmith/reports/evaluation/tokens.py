"""From a passage or a chat to the token sequences that are run, each with the positions that count."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from weightsmith.reports.evaluation.data import Chat

_MARK = "weightsmith-reply"


class Run(NamedTuple):
    """One forward pass."""

    ids: list[int]
    scored: list[int]  # the positions in `ids` whose tokens are predicted


def tokenize_passage(tokenizer: Any, passage: str) -> tuple[list[Run], int]:
    """Return the passage's run, and how many of its bytes are predicted. Nothing predicts the first token."""
    ids = tokenizer(passage)["input_ids"]
    is_added = ids[:1] != tokenizer(passage, add_special_tokens=False)["input_ids"][:1]
    given = "" if is_added else tokenizer.decode(ids[:1])
    return [Run(ids, list(range(1, len(ids))))], max(0, len(passage.encode()) - len(given.encode()))


def tokenize_chat(tokenizer: Any, chat: Chat) -> list[Run]:
    """Put each reply after the prompt that the model would get for it. Turns share a run where one extends another."""
    runs: list[Run] = []
    for turn in (turn for turn, message in enumerate(chat) if turn and message["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(chat[:turn], tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(chat[: turn + 1], tokenize=False)
        start = len(prompt) if whole.startswith(prompt) else _find_reply(tokenizer, chat[: turn + 1], whole)
        prompt_ids, ids = tokenizer([prompt, prompt + whole[start:]], add_special_tokens=False)["input_ids"]
        scored = list(range(max(1, _count_shared(prompt_ids, ids)), len(ids)))
        if runs and ids[: len(runs[-1].ids)] == runs[-1].ids:
            scored = sorted({*runs.pop().scored, *scored})
        runs.append(Run(ids, scored))
    return runs


def fit_context(run: Run, context: int) -> Iterator[Run]:
    """Split a long run into windows, in which each token has at least half the context before it."""
    left = run.scored
    while left:
        start = max(0, min(left[0] - context // 2, len(run.ids) - context))
        inside = [position - start for position in left if position < start + context]
        yield Run(run.ids[start : start + inside[-1] + 1], inside)
        left = left[len(inside) :]


def _find_reply(tokenizer: Any, chat: Chat, whole: str) -> int:
    """Find the last reply where a template writes a finished chat otherwise than a prompt, as Mistral's does."""
    marked = tokenizer.apply_chat_template([*chat[:-1], {"role": "assistant", "content": _MARK}], tokenize=False)
    before, _, ending = marked.rpartition(_MARK)
    start = whole.removesuffix(ending).rfind(chat[-1]["content"].strip())
    return start if start >= 0 and chat[-1]["content"] else _count_shared(before, whole)  # a rewritten reply


def _count_shared(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((position for position, (a, b) in pairs if a != b), min(len(first), len(second)))
