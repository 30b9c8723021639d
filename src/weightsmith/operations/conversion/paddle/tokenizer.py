"""The tokenizer's files. The vocabularies are the same; the file names, class names and templates are not."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.sidefiles import TEMPLATE_FILE, TOKENIZER, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer.chat import read_chat_template
from weightsmith.tokenizer.llama3 import build_llama3_tokenizer

PADDLE_PIECES, PIECES = "sentencepiece.bpe.model", "tokenizer.model"
PADDLE_TEMPLATE = "chat_template.json"  # in parts (system, conversation, query), not one Jinja text
PADDLE_GENERIC, GENERIC = "PretrainedTokenizerFast", "PreTrainedTokenizerFast"


def from_paddle(model: Checkpoint) -> Checkpoint:
    files = model.files
    settings = files.json(TOKENIZER_CONFIG)
    settings.pop("sp_model_kwargs", None)
    if PADDLE_PIECES in files:
        files = files.without([PADDLE_PIECES]).with_files({PIECES: files[PADDLE_PIECES]})
        # `legacy` puts a space after each special token, as PaddleNLP does.
        settings = {"add_bos_token": True, "legacy": True} | settings | {"tokenizer_class": "LlamaTokenizer"}
    elif settings.get("tokenizer_class") == "Llama3Tokenizer":
        if TOKENIZER not in files and PIECES in files:
            files = files.with_files({TOKENIZER: build_llama3_tokenizer(files[PIECES], settings)})
        files = files.without([PIECES])
        ends = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
        settings = ends | settings | {"tokenizer_class": GENERIC}
    elif settings.get("tokenizer_class") == PADDLE_GENERIC:
        settings["tokenizer_class"] = GENERIC
    lost = [PADDLE_TEMPLATE] if PADDLE_TEMPLATE in files else []
    if isinstance(settings.get("chat_template"), dict):
        del settings["chat_template"]
        lost.append(f"chat_template in {TOKENIZER_CONFIG}")
    model = replace(model, files=files.without(lost).with_json(TOKENIZER_CONFIG, settings))
    text = f"left out, since transformers cannot read this kind of template; write a {TEMPLATE_FILE}"
    return model.with_warning(text, lost)


def to_paddle(model: Checkpoint) -> Checkpoint:
    files = model.files
    settings = files.json(TOKENIZER_CONFIG)
    if templates := files.templates:  # PaddleNLP looks only in the settings
        if not isinstance(settings.get("chat_template"), list) and (template := read_chat_template(files)):
            settings["chat_template"] = template
        files = files.without(templates)
    if isinstance(named := settings.get("chat_template"), list):
        settings["chat_template"] = _find_default_template(named)
    if not isinstance(settings.get("extra_special_tokens", {}), dict):  # transformers 5 renamed the list
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if PIECES in files and files[PIECES].head(1) == b"\n":  # tiktoken's files share the name
        files = files.without([PIECES]).with_files({PADDLE_PIECES: files[PIECES]})
    if kind := _choose_paddle_class(files):
        settings["tokenizer_class"] = kind
    others = [name for name in templates if name.startswith("additional_")]
    model = replace(model, files=files.with_json(TOKENIZER_CONFIG, settings))
    return model.with_warning("left out, since PaddleNLP keeps one chat template", others)


def _find_default_template(named: list[object]) -> object:
    return next((one.get("template") for one in named if isinstance(one, dict) and one.get("name") == "default"), None)


def _choose_paddle_class(files: SideFiles) -> str | None:
    if PADDLE_PIECES in files:
        return "LlamaTokenizer"
    if files.config["model_type"] == "qwen2" and "vocab.json" in files and "merges.txt" in files:
        return "Qwen2Tokenizer"
    return PADDLE_GENERIC if TOKENIZER in files else None
