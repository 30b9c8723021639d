"""Which token ends a text, pads it and so on, also where the files leave that to the tokenizer's class."""

from weightsmith.sidefiles import TOKENIZER, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer.editing import read_special_token, with_special_token
from weightsmith.tokenizer.vocabulary import VOCABULARY_FILES, Vocabulary, read_vocabulary

# What the classes of transformers take for each role, unless the files name another token.
_DEFAULTS = {
    "eos_token": ("</s>", "<|endoftext|>"),
    "bos_token": ("<s>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]", "<|endoftext|>"),
    "pad_token": ("<pad>", "[PAD]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("<mask>", "[MASK]"),
}
_CLASSES = {TOKENIZER: "PreTrainedTokenizerFast", "vocab.json": "GPT2Tokenizer", "vocab.txt": "BertTokenizer"}
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_CLASS_KEY = "tokenizer_class"


def read_roles(files: SideFiles, vocabulary: Vocabulary) -> dict[str, str]:
    """Map `eos_token` and the other usual roles to their tokens."""
    settings, roles = files.json(TOKENIZER_CONFIG), {}
    for role, defaults in _DEFAULTS.items():
        has_default = role not in settings and settings.get(_CLASS_KEY) not in _GENERIC_CLASSES
        usual = (t for t in defaults if has_default and (t in vocabulary.added or TOKENIZER not in files))
        if text := next((t for t in (read_special_token(files, role), *usual) if t and t in vocabulary.ids), None):
            roles[role] = text
    return roles


def with_tokenizer_class_named(files: SideFiles) -> SideFiles:
    """Prepare a tokenizer for a model of another type. Where no class is named, transformers would go by that type.

    For some types, such as mistral, it ignores the class, so the roles that were left to the class are spelled out.
    """
    named = files.json(TOKENIZER_CONFIG).get(_CLASS_KEY)
    if (named and read_special_token(files, "eos_token")) or not (vocabulary := read_vocabulary(files)):
        return files
    for role, text in read_roles(files, vocabulary).items():
        files = with_special_token(files, role, text)
    if named:
        return files
    usual = _CLASSES.get(next(name for name in VOCABULARY_FILES if name in files), "LlamaTokenizer")
    settings = files.json(TOKENIZER_CONFIG) | {_CLASS_KEY: files.config.get(_CLASS_KEY) or usual}
    return files.with_json(TOKENIZER_CONFIG, settings)
