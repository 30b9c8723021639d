"""The names and numbers that GGUF has for a tokenizer."""

import re

PREFIX, TEMPLATE, TEMPLATE_NAMES = "tokenizer.ggml.", "tokenizer.chat_template", "tokenizer.chat_templates"
BYTE_LEVEL, SENTENCEPIECE = "gpt2", "llama"  # the values of `model`
NORMAL, UNKNOWN, SPECIAL, ADDED, UNUSED, BYTE = range(1, 7)  # of `token_type`
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
ROLE_KEYS = {"bos_token": "bos_token_id", "unk_token": "unknown_token_id", "pad_token": "padding_token_id"}
SPACE = "▁"
# With this in the model's name, llama.cpp strips the spaces after every added token but these three.
PHI3, PHI3_KEEPS_SPACES = re.compile(r"(phi)-?(3)", re.IGNORECASE), ("<unk>", "<s>", "<|endoftext|>")


def name_gap(id: int) -> str:
    return f"[PAD{id}]"
