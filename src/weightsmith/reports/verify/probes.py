"""What a loaded model is asked to do: predict from text, sound or images, and finish a chat turn."""

from collections.abc import Iterator
from typing import Any

import torch

from weightsmith.reports.verify.result import ChatTurn

TEXTS = (
    "The ferry leaves the harbour at seven, and on a clear morning you can see the lighthouse for most of the "
    "crossing. Nobody on the island owns a car, so the post goes up the hill by bicycle.",
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n    return sum(values) / len(values)\n",
    "Question: A shelf holds 14 books and 9 are taken down. How many are left?\nAnswer: 14 - 9 = 5, so five books.",
    "Morgen regnet es im Norden. Demain il fera beau dans le sud. 明天南方天气晴朗。",
)
QUESTION, ANSWER = "What is the capital of France? Answer in one word.", "Paris."
LONGEST_PROBE, LONGEST_REPLY = 48, 256  # tokens
SAMPLES, SAMPLES_WITH_TEXT = 8, 2  # of noise that stands in for sound or images


def build_probes(tokenizer: Any, rows: int, positions: int | None = None) -> list[list[int]]:
    """Encode text, a chat, the newest added tokens (which an adapter may have trained alone), and ids at random."""
    sequences = [torch.randint(rows, (LONGEST_PROBE,), generator=torch.Generator().manual_seed(0)).tolist()]
    if tokenizer is not None:
        sequences += [tokenizer.encode(text) for text in TEXTS]
        sequences.append(sorted(tokenizer.added_tokens_decoder))
        if tokenizer.chat_template:
            sequences.append(tokenizer.encode(_chat(tokenizer, QUESTION, ANSWER), add_special_tokens=False))
    length = positions if positions and 0 < positions < LONGEST_PROBE else LONGEST_PROBE
    known = ([id for id in sequence if id < rows][-length:] for sequence in sequences)
    return [sequence for sequence in known if sequence]


def predict(model: Any, sequences: list[list[int]]) -> Any:
    """Return the logits at every position, as rows. A model with no head gives its last hidden state instead."""
    rows = torch.cat([model(**batch)[0].float().flatten(0, -2) for batch in _build_batches(model, sequences)])
    # A softmax over one score is always 1. Beside a zero, it is the score's sigmoid.
    return torch.nn.functional.pad(rows, (0, 1)) if rows.shape[1] == 1 else rows


def _build_batches(model: Any, sequences: list[list[int]]) -> Iterator[dict[str, Any]]:
    name, has_decoder = model.main_input_name, model.config.is_encoder_decoder
    texts = [torch.tensor([sequence]) for sequence in sequences]
    if name == "input_ids":
        yield from ({name: ids} | ({"decoder_input_ids": ids} if has_decoder else {}) for ids in texts)
        return
    shape, generator = _find_input_shape(model), torch.Generator().manual_seed(0)
    for ids in texts[:SAMPLES_WITH_TEXT] if has_decoder else [None] * SAMPLES:
        noise = torch.randn((1, *shape), generator=generator).to(model.dtype)
        yield {name: noise} | ({"decoder_input_ids": ids} if has_decoder else {})


def _find_input_shape(model: Any) -> tuple[int, ...]:
    config = getattr(model.config, "encoder", model.config)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        return (config.num_mel_bins, 2 * config.max_source_positions)  # Whisper's convolutions halve the length
    if model.main_input_name == "input_values":
        return (16_000,)  # a second of sound
    raise NotImplementedError("verify does not know what shape they have")


def run_chat_turn(model: Any, tokenizer: Any) -> ChatTurn:
    """Generate an answer greedily, stopping as the model's own generation config says."""
    prompt = torch.tensor([tokenizer.encode(_chat(tokenizer, QUESTION), add_special_tokens=False)])
    stated = model.generation_config.eos_token_id
    stops = [id for id in (stated if isinstance(stated, list) else [stated]) if id is not None]
    end = _find_end_of_turn(tokenizer)
    # A fresh config, since the model's own can name a decoding method whose code is on the Hub.
    model.generation_config = type(model.generation_config)(
        eos_token_id=[*stops, *([] if end is None else [end])] or None, max_new_tokens=LONGEST_REPLY
    )
    reply = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt))[0, prompt.shape[1] :].tolist()
    ignored = tokenizer.convert_ids_to_tokens(end) if reply[-1] == end and end not in stops else None
    return ChatTurn(QUESTION, tokenizer.decode(reply), len(reply), reply[-1] in stops, ignored)


def _chat(tokenizer: Any, *turns: str) -> str:
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]
    # A model that reasons first can take far longer than LONGEST_REPLY; many templates can turn that off.
    options = {"add_generation_prompt": len(turns) == 1, "enable_thinking": False}
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))


def _find_end_of_turn(tokenizer: Any) -> int | None:
    """Find the first special token that the template puts after an answer."""
    _, found, after = _chat(tokenizer, QUESTION, ANSWER).rpartition(ANSWER)
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return next((id for id in tokenizer.encode(after, add_special_tokens=False) if found and id in special), None)
