"""Tokenizers to GGUF and back. The oracles are llama.cpp's tokens and those of the tokenizers library."""

import io
import json
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import weightsmith as ws
from support import llama_cpp
from support.cli import refused, succeeds
from support.gguf_models import read_file, write_family
from support.llama_cpp import needs_llama_cpp
from support.models import write_json

ROWS = 1056
TEXTS = [
    "Hello, world! It's 2024's BEST; they'RE CamelCase/paths\n",
    "  two  spaces,\ttab\r\n\n\n   and 1234567 digits 3.14159 ",
    "naïve café 日本語のテキスト 🙂🙃 привет",
    "<s>a<tool> b</s> def f(x): return x**2  # ...",
    " ",
]
CONTRACTIONS, LEAD, SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
A = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
B = rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?|"
B += rf"\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
CORPUS = [*Path(json.__file__).with_name("decoder.py").read_text("utf-8").splitlines(True), *TEXTS[:3] * 30]


def split_by(pattern, behavior="Isolated"):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": behavior == "Removed"}
    return [split, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}]


PLAIN = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
BYTE_LEVEL = {
    "gpt-2": ([PLAIN], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, PLAIN], False),
    "llama-bpe": (split_by(A), True),
    "dbrx": (split_by(A, "Removed"), False),
    "qwen2": (split_by(A.replace("{1,3}", "")), False),
    "gpt-4o": (split_by(B), False),
    "tekken": (split_by(B.replace("{1,3}", "").replace(f"{CONTRACTIONS}?", "")), True),
}
KINDS = [*BYTE_LEVEL, "llama 2", "gemma"]


@cache
def train(is_byte_level):
    """With no splitting, so that tokens cross the places where each pre-tokenizer cuts."""
    tokenizer = Tokenizer(models.BPE(unk_token=None if is_byte_level else "<unk>", byte_fallback=not is_byte_level))
    special = ["<unk>", "<s>", "</s>", *([] if is_byte_level else (f"<0x{byte:02X}>" for byte in range(256)))]
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=special, initial_alphabet=alphabet, max_token_length=8, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    contents = json.loads(tokenizer.to_str())
    return json.dumps(contents | {"added_tokens": contents["added_tokens"][:3]})


def write_model(kind, change=None, adds_bos=True, **settings):
    contents = json.loads(train(kind in BYTE_LEVEL))
    if kind in BYTE_LEVEL:
        contents["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": BYTE_LEVEL[kind][0]}
        contents["model"]["ignore_merges"] = BYTE_LEVEL[kind][1]
    tokenizer = Tokenizer.from_str(json.dumps(contents))
    if kind == "llama 2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    if change:
        change(tokenizer)
    write_family("model", "llama", vocab_size=ROWS, eos_token_id=2, num_hidden_layers=1)
    tokenizer.save("model/tokenizer.json")
    roles = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json("model/tokenizer_config.json", roles | settings)
    return tokenizer


def convert(output="model.gguf"):
    return succeeds("convert", "model", "-o", output).err


@needs_llama_cpp
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_tokenizers_ids(kind):
    tokenizer = write_model(kind, adds_bos=kind not in ("tekken", "qwen2"))
    assert not convert()
    assert kind not in BYTE_LEVEL or read_file("model.gguf")[0]["tokenizer.ggml.pre"] == kind
    assert llama_cpp.tokenize("model.gguf", TEXTS) == [tokenizer.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokenizer_comes_back(kind):
    tokenizer = write_model(kind, adds_bos=kind != "gpt-2", chat_template="{{ messages }}</s>")
    convert()
    succeeds("convert", "model.gguf", "-o", "back")
    back = transformers.AutoTokenizer.from_pretrained("back")
    assert back.get_vocab() == tokenizer.get_vocab()
    assert back(TEXTS).input_ids == [tokenizer.encode(text).ids for text in TEXTS]
    assert [back.decode(ids, skip_special_tokens=True) for ids in back(TEXTS[:3]).input_ids] == TEXTS[:3]
    assert (back.eos_token, back.chat_template) == ("</s>", "{{ messages }}</s>")


@needs_llama_cpp
def test_a_sentencepiece_model_alone():
    write_model("gemma")
    Path("model/tokenizer.json").unlink()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(data := io.BytesIO()),
        vocab_size=700,
        remove_extra_whitespaces=False,
        **options,
    )
    Path("model/tokenizer.model").write_bytes(data.getvalue())
    assert not convert()
    expected = sentencepiece.SentencePieceProcessor(model_proto=data.getvalue()).encode(TEXTS[:3], add_bos=True)
    assert llama_cpp.tokenize("model.gguf", TEXTS[:3]) == expected


@needs_llama_cpp
def test_a_vocabulary_with_its_merges_alone():
    tokenizer = write_model("gpt-2", adds_bos=False, tokenizer_class="GPT2Tokenizer")
    Path("model/tokenizer.json").unlink()
    tokenizer.model.save("model")
    convert()
    assert llama_cpp.tokenize("model.gguf", TEXTS[:3]) == [tokenizer.encode(text).ids for text in TEXTS[:3]]


@needs_llama_cpp
def test_templates_and_stop_tokens_arrive():
    stops = ["<|im_end|>", "<one>", "<two>", "<three>"]
    tokenizer = write_model("gpt-2", lambda tokenizer: tokenizer.add_special_tokens(stops))
    ids = [2, *map(tokenizer.token_to_id, stops)]
    write_json("model/generation_config.json", {"eos_token_id": ids})
    Path("model/additional_chat_templates").mkdir()
    Path("model/chat_template.jinja").write_text("plain é", "utf-8")
    Path("model/additional_chat_templates/tool_use.jinja").write_text("tools")
    assert convert().endswith("stop strings: <three>\n")
    found = llama_cpp.inspect_tokenizer("model.gguf")
    assert (found.stops, found.templates, found.size) == (ids[:4], {"default": "plain é", "tool_use": "tools"}, ROWS)
    assert ws.inspect("model.gguf").chat_template


@needs_llama_cpp
@pytest.mark.parametrize(("is_phi3", "name"), [(True, "merged.gguf"), (False, "my-Phi-3.gguf")])
def test_the_name_makes_llama_cpp_strip_spaces_only_where_the_tokenizer_does(is_phi3, name):
    added = [AddedToken(text, rstrip=is_phi3, normalized=False, special=True) for text in ("</s>", "<tool>")]
    tokenizer = write_model("llama 2", lambda tokenizer: tokenizer.add_special_tokens([*added, "<|endoftext|>"]))
    assert not convert(name)
    succeeds("convert", name, "-o", "again.gguf")
    for file in (name, "again.gguf"):
        assert llama_cpp.tokenize(file, ["a<tool>\n b"]) == [tokenizer.encode("a<tool>\n b").ids]


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("qwen2", lambda t: setattr(t, "normalizer", normalizers.NFC()), "no normaliser, so it skips: NFC"),
        (
            "gemma",
            lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="first")),
            "adds a space",
        ),
        ("gpt-2", lambda t: t.add_tokens([AddedToken("<mask>", lstrip=True)]), "<mask>"),
        ("gpt-2", lambda t: t.add_tokens([f"<spare {n}>" for n in range(60)]), "has no rows for them"),
    ],
)
def test_what_llama_cpp_cannot_reproduce_is_named(kind, change, named):
    write_model(kind, change)
    assert named in convert()


def test_tokenizers_that_llama_cpp_would_get_wrong_are_refused():
    write_model("gpt-2", lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Whitespace()))
    assert "rule of its own" in refused("convert", "model", "-o", "model.gguf")
    Tokenizer(models.WordPiece({"a": 0}, unk_token="a")).save("model/tokenizer.json")
    assert "WordPiece" in refused("convert", "model", "-o", "model.gguf")
    Path("model/tokenizer.json").unlink()
    assert "needs a tokenizer" in refused("convert", "model", "-o", "model.gguf")
