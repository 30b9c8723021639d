"""The files beside the weights. They stay the bytes they were unless a key has to change."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.storage.source import Source, json_file

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
RECIPE = "mergekit_config.yml"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FILES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
TOKENIZER_FILE = re.compile(
    r"tokeni[sz](er|ation)[^/]*|vocab\.\w+|merges\.txt|[^/]*\.(model|tiktoken|spm|codes)"
    rf"|{SPECIAL_TOKENS}|{ADDED_TOKENS}"
)
LICENCE_FILE = re.compile(r"(licen[sc]e|notice|copying|use_policy)[^/]*", re.IGNORECASE)
# What makes a sentence-transformers model of a transformers model.
MODULE_FILE = re.compile(
    r"modules\.json|(config_sentence_transformers|sentence_\w+_config)\.json|\d\d?_(?-i:[A-Z])\w*/.+"
)
# Where composite models keep the settings of their language model.
TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")


class SideFiles(Mapping[str, Source]):
    """Immutable: every change returns a new set."""

    def __init__(self, files: Mapping[str, Source] | None = None) -> None:
        self._files = dict(files or {})
        self._config: dict[str, Any] | None = None

    def __getitem__(self, name: str) -> Source:
        return self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def json(self, name: str) -> dict[str, Any]:
        """Return a fresh copy of a JSON file's contents, or an empty dict if there is no such file."""
        return self[name].json() if name in self else {}

    def with_files(self, files: Mapping[str, Source]) -> "SideFiles":
        return SideFiles({**self._files, **files})

    def without(self, names: Iterable[str]) -> "SideFiles":
        dropped = set(names)
        return SideFiles({name: file for name, file in self.items() if name not in dropped})

    def with_json(self, name: str, contents: Mapping[str, Any]) -> "SideFiles":
        if contents == self.json(name):
            return self
        return self.with_files({name: json_file(self[name].label if name in self else name, contents)})

    def patch(self, name: str, changes: Mapping[str, Any], remove: Iterable[str] = ()) -> "SideFiles":
        """Set and remove top-level keys of a JSON file, if there is such a file."""
        if name not in self:
            return self
        contents = self.json(name) | dict(changes)
        for key in remove:
            contents.pop(key, None)
        return self.with_json(name, contents)

    @property
    def config(self) -> Mapping[str, Any]:
        if self._config is None:
            self._config = self.json(CONFIG)
        return self._config

    @property
    def tokenizer(self) -> "SideFiles":
        return self.without(name for name in self if not TOKENIZER_FILE.fullmatch(name))

    @property
    def templates(self) -> "SideFiles":
        return self.without(name for name in self if not TEMPLATE_FILES.fullmatch(name))

    @property
    def modules(self) -> "SideFiles":
        return self.without(name for name in self if not MODULE_FILE.fullmatch(name))

    @property
    def text_config(self) -> Mapping[str, Any]:
        """The innermost section of the config that describes the language model."""
        section: Mapping[str, Any] = _list_text_sections(self.config)[-1]
        return section

    def setting(self, key: str) -> Any:
        """Return the language model's value for a config key, or None."""
        values = (section.get(key) for section in reversed(_list_text_sections(self.config)))
        return next((value for value in values if value is not None), None)

    def with_setting(self, key: str, value: Any, *, everywhere: bool = False) -> "SideFiles":
        """Set a key of the language model in each section that has it, or else in the innermost."""
        if CONFIG not in self:
            return self
        config = self.json(CONFIG)
        sections = _list_text_sections(config)
        holders = [section for section in sections if everywhere or key in section]
        for section in holders or sections[-1:]:
            section[key] = value
        return self.with_json(CONFIG, config)

    def with_values(self, name: str, change: Callable[[str, Any], Any]) -> "SideFiles":
        """Put `change(key, value)` in place of each value of a JSON file, in nested sections too."""

        def changed(section: Mapping[str, Any]) -> dict[str, Any]:
            return {key: changed(v) if isinstance(v, dict) else change(key, v) for key, v in section.items()}

        return self.with_json(name, changed(self.json(name)))

    def with_vocab_size(self, old: int, new: int) -> "SideFiles":
        """Set the vocabulary's size, which composite models state under several keys and in several sections."""
        if old == new:
            return self
        files = self.with_values(CONFIG, lambda key, value: new if "vocab_size" in key and value == old else value)
        if (stated := files.setting("vocab_size")) not in (None, new):
            raise WeightsmithError(
                f"{self[CONFIG].label} states a vocab_size of {stated} for {old:,} rows of embeddings, "
                f"so weightsmith cannot tell what it should state for {new:,}."
            )
        return files if files is not self else self.with_setting("vocab_size", new)


def _list_text_sections(config: Any) -> list[Any]:
    nested = (config[key] for key in TEXT_SECTIONS if isinstance(config.get(key), dict))
    return [config, *(section for inner in nested for section in _list_text_sections(inner))]
