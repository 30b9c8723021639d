"""Finding the tensors that have one slice per token."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.naming.layers import is_numbered
from weightsmith.tensors.tensor import Tensor

_EMBEDDING = re.compile(
    r"(?!.*position)"
    r"(.*\.)?(shared|embed_tokens|wte|word_embeddings?|embed_in|tok_embeddings|tokens_embed|embeddings?)\.weight"
    r"|transformer\.w\.weight"
)
_HEAD_MODULE = (
    r"(.*\.)?(lm_head(\.decoder|\.out_proj)?|generator_lm_head|predictions\.decoder|embed_out|proj_out"
    r"|output_projection|output_layer|vocab_projector|lm_loss|pred_layer\.proj)|(language_model\.)?output|head|decoder"
)
_HEAD = re.compile(rf"({_HEAD_MODULE})\.weight")
_OTHER_PER_TOKEN = re.compile(
    rf"({_HEAD_MODULE}|(.*\.)?predictions)\.bias|final_logits_bias|.*embed_tokens_per_layer\.weight"
)

MOST_SPARE_ROWS = 128  # a head whose length is further from the embedding's has another vocabulary


@dataclass(frozen=True)
class Roles:
    embedding: str | None
    head: str | None
    rows: int  # 0 for a model with neither
    token_axes: Mapping[str, int]  # the embedding, its copies, the head and its bias
    head_rows: int  # differs from `rows` in a few models: Mllama's embedding has 8 rows that its head lacks
    uneven_axes: Mapping[str, int]  # such a head and its bias, which `head` and `token_axes` leave out

    @property
    def matrix(self) -> str | None:
        return self.embedding or self.head

    @property
    def common_rows(self) -> int:
        """The number of rows that both the embedding and the head have."""
        return min(self.rows, self.head_rows)

    @property
    def resized_axes(self) -> dict[str, int]:
        """The tensors that grow with the vocabulary, each by the same number of rows."""
        return {**self.token_axes, **self.uneven_axes}


def find_head_prefix(head: str) -> str:
    """Find the prefix of the model that a head belongs to. `cls` is part of the head itself."""
    match = _HEAD.fullmatch(head)
    return ((match and match[2]) or "").removesuffix("cls.")


def find_roles(tensors: Mapping[str, Tensor]) -> Roles:
    outside = {name: tensor for name, tensor in tensors.items() if not is_numbered(name)}

    def largest(pattern: re.Pattern[str]) -> str | None:
        found = [name for name, tensor in outside.items() if len(tensor.shape) == 2 and pattern.fullmatch(name)]
        return min(found, key=lambda name: (-outside[name].size, len(name), name), default=None)

    embedding, head = largest(_EMBEDDING), largest(_HEAD)
    rows = outside[matrix].shape[0] if (matrix := embedding or head) else 0
    head_rows, uneven_axes = rows, {}
    if matrix and head and _is_uneven_head(head, outside[head], outside[matrix]):
        uneven_axes = {name: 0 for name in (head, head.removesuffix("weight") + "bias") if name in outside}
        head_rows = outside[head].shape[0]
        head = None
    if head and rows not in outside[head].shape:  # a projection that only has a head's name
        head = None
    copies = {name: tensors[name] for name in tensors if name.endswith(("embed_tokens.weight", "head.weight"))}
    copies = {name: copy for name, copy in copies.items() if matrix and copy.shape == outside[matrix].shape}
    token_axes = {
        name: tensor.shape.index(rows)
        for name, tensor in (outside | copies).items()
        if rows in tensor.shape and (name in (embedding, head) or name in copies or _OTHER_PER_TOKEN.fullmatch(name))
    }
    return Roles(embedding, head, rows, token_axes, head_rows, uneven_axes)


def _is_uneven_head(name: str, head: Tensor, embedding: Tensor) -> bool:
    """Tell a head with a few rows more or fewer than the embedding from a projection that only has a head's name."""
    is_close = 0 < abs(head.shape[0] - embedding.shape[0]) <= MOST_SPARE_ROWS and head.shape[1] == embedding.shape[1]
    return is_close and name.endswith(("lm_head.weight", "embed_out.weight"))
