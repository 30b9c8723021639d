"""From YAML to typed values, with the place of each for messages."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import yaml

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.limits import Limit
from weightsmith.storage.source import Source

RECIPE_SIZE = Limit(1_000_000, "bytes in a recipe")
RECIPE_VALUES = Limit(200_000, "values in a recipe")  # aliases can multiply a small file

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MERGE_KEY = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, since YAML 1.1 takes 1e-3 for a word, 010 for 8, and the revision 1.10 for 1.1."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, data: bytes, warnings: list[str]) -> None:
        super().__init__(data)
        self.warnings = warnings

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_KEY):
            if key.value in seen:
                self.warnings.append(f"line {key.start_mark.line + 1} repeats the key {key.value}; the last one counts")
            seen.add(key.value)
        return node

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        RECIPE_VALUES.check(len(node.value), "A mapping")


def read_documents(file: Source, warnings: list[str]) -> list[object]:
    RECIPE_SIZE.check(file.size, file.label)
    documents = []
    try:
        loader = _Loader(file.contents(), warnings)
        while loader.check_data():  # type: ignore[no-untyped-call]
            documents.append(loader.get_data())
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = "\N{NO-BREAK SPACE}".encode() in file.contents()
        advice = " The file has no-break spaces, as text from a web page can; replace them." if pasted else ""
        if "'\\t'" in str(error.problem):
            advice = " Indent with spaces: YAML allows no tabs there."
        raise WeightsmithError(f"{file.label}{line} is not valid YAML: {error.problem}.{advice}") from None
    except yaml.YAMLError:
        raise WeightsmithError(f"{file.label} is not text in UTF-8 or UTF-16. Save the recipe as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise WeightsmithError(f"{file.label} is not valid YAML: {error}.") from None
    return [document for document in documents if document is not None]


def describe_unknown(word: str, kind: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"Use one of {abridge(known, 40)}."
    return f"unknown {kind} {word[:80]!r}. {advice}"


@dataclass(frozen=True)
class YamlValue:
    """A value from YAML, where scalars are text, or from Python."""

    value: Any
    file: str
    path: str = ""
    counter: Iterator[int] = field(default_factory=itertools.count)

    def error(self, problem: str) -> WeightsmithError:
        where = f"{self.file}, {self.path}" if self.path else self.file
        return WeightsmithError(f"{where}: {problem}{'' if problem.endswith(('.', '?')) else '.'}")

    def _expected(self, what: str) -> WeightsmithError:
        found = "a mapping" if self.is_mapping else "a list" if self.is_list else repr(self.value)[:80]
        return self.error(f"expected {what}, but found {'nothing' if self.value is None else found}")

    def _child(self, value: Any, step: str) -> "YamlValue":
        RECIPE_VALUES.check(next(self.counter), self.file)
        return YamlValue(value, self.file, (self.path + step).removeprefix("."), self.counter)

    def __bool__(self) -> bool:
        return self.value is not None

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, Mapping)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, list | tuple) or (isinstance(self.value, np.ndarray) and self.value.ndim > 0)

    def items(self) -> list["YamlValue"]:
        if self and not self.is_list:
            raise self._expected("a list, with a dash before each item")
        return [self._child(item, f"[{index}]") for index, item in enumerate(self.value if self else ())]

    def mapping(self) -> dict[str, "YamlValue"]:
        if self and not self.is_mapping:
            raise self._expected("keys with values, as in `key: value`")
        return {str(key): self._child(value, f".{key}") for key, value in (self.value or {}).items()}

    def fields(self, *known: str) -> dict[str, "YamlValue"]:
        """Return an entry for every known key, empty where the key is absent."""
        given = self.mapping()
        if strays := [key for key in given if key not in known]:
            raise self.error(describe_unknown(strays[0], "key", known))
        return {key: given[key] if key in given else self._child(None, f".{key}") for key in known}

    def text(self) -> str:
        if not isinstance(self.value, str | os.PathLike) or not self.value:
            raise self._expected("text")
        return str(os.fspath(self.value))

    def choice(self, kind: str, known: Collection[str]) -> str:
        if (word := self.text().strip().lower()) not in known:
            raise self.error(describe_unknown(self.text(), kind, known))
        return word

    def number(self, least: float = -math.inf, most: float = math.inf) -> float:
        is_number = isinstance(self.value, Real) and not isinstance(self.value, bool)
        if not is_number and not (isinstance(self.value, str) and _NUMBER.fullmatch(self.value.strip())):
            raise self._expected("a number such as 0.5 or 1e-3")
        if not abs(number := float(str(self.value) if isinstance(self.value, np.floating) else self.value)) < 1e30:
            raise self._expected("a finite number")
        if not least <= number <= most:
            raise self._expected(f"at least {least:g}" if number < least else f"at most {most:g}")
        return number

    def integer(self, least: int, most: int) -> int:
        if not (number := self.number(least, most)).is_integer():
            raise self._expected("a whole number")
        return int(number)

    def switch(self) -> bool:
        """Read true or false, also from a number, since mergekit saves true as 1.0."""
        if (word := str(self.value).strip().lower()) in _SWITCHES:
            return _SWITCHES[word]
        if not _NUMBER.fullmatch(word):
            raise self._expected("true or false")
        return bool(float(word))
