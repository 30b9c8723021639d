"""Where in a model a name lies. No other module parses the numbers of layers."""

import re
from typing import NamedTuple

TEXT = "text_decoder"
# The parts of a composite model, under mergekit's names. The first that matches counts, and the rest is TEXT.
_PARTS = {
    "vision_tower": re.compile(r"(.*\.)?(vision_(tower|model|encoder)|visual)\."),
    "audio_tower": re.compile(r"(.*\.)?audio_(tower|model|encoder)\."),
    "multi_modal_projector": re.compile(r"(.*\.)?(multi_modal_projector|mm_projector|connector|embed_vision|mlp1)\."),
}
_IN_A_STACK = re.compile(r"((?:[^.]+\.)*?(?:\w*(?:layers?|blocks?)|h))\.(\d{1,6})\.(.+)")
_INDEX = re.compile(r"(?<=\.)(0|[1-9][0-9]{0,8})(?![^.])")


class Position(NamedTuple):
    """A name such as `model.layers.7.mlp.up_proj.weight`, split at the number of its layer."""

    stack: str
    layer: int
    rest: str

    def __str__(self) -> str:
        return f"{self.stack}.{self.layer}.{self.rest}"


def find_position(name: str) -> Position | None:
    """Return None for a name that lies in no stack of transformer layers."""
    return Position(match[1], int(match[2]), match[3]) if (match := _IN_A_STACK.fullmatch(name)) else None


def find_part(name: str) -> str:
    return next((part for part, pattern in _PARTS.items() if pattern.match(name)), TEXT)


def is_numbered(name: str) -> bool:
    """Tell whether the name lies in any numbered module: a layer, an expert or a step of a projector."""
    return bool(_INDEX.search(name))


def split_indices(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Split a name into the text around its numbers, which it shares with other layers, and the numbers."""
    parts = _INDEX.split(name)
    return tuple(parts[::2]), tuple(map(int, parts[1::2]))
