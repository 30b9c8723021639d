"""ggml's tensor types, which GGUF files hold. A block type is stored as uint8, with the bytes of each row."""

from weightsmith.codecs.ggml.tensors import decode, encode
from weightsmith.codecs.ggml.types import GGML_TYPES, GgmlType

__all__ = ["GGML_TYPES", "GgmlType", "decode", "encode"]
