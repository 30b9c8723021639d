"""Bounds on untrusted input, far above real use. docs/inputs.md lists them."""

from typing import NamedTuple

from weightsmith.errors import WeightsmithError


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, value: int, where: str) -> None:
        if value > self.most:
            raise self.refusal(where)

    def refusal(self, where: str) -> WeightsmithError:
        return WeightsmithError(f"{where} is past weightsmith's limit of {self.most:,} {self.unit}.")


HEADER = Limit(100_000_000, "bytes in a safetensors header")  # the safetensors library's own limit
GGUF_HEADER = Limit(100_000_000, "bytes in a GGUF header")
GGUF_ENTRIES = Limit(100_000, "keys and tensors in a GGUF file")
GGUF_STRINGS = Limit(2_000_000, "strings in a GGUF header")
GGUF_STRING = Limit(64_000_000, "bytes in a string of a GGUF header")
IMPORTANCE_MATRIX = Limit(2_000_000_000, "bytes in an importance matrix")
JSON_FILE = Limit(256_000_000, "bytes in a JSON file")
PICKLE = Limit(100_000_000, "bytes of short strings in a pickle")
PICKLE_STEPS = Limit(20_000_000, "instructions in a pickle")
PICKLE_NESTING = Limit(100, "levels of nesting in a pickle")
TENSORS = Limit(2_000_000, "tensors")
MODELS = Limit(1_000, "dicts beside each other that may each hold a model")
RANKS = Limit(100_000, "ranks")
CHUNKS = Limit(2_000_000, "chunks in a distributed checkpoint")
AXES = Limit(16, "axes in a tensor")
ELEMENTS = Limit(2**40, "elements in a tensor")
TOKEN_ID = Limit(16_000_000, "token ids")
EXPRESSION_DEPTH = Limit(100, "levels of nesting in an expression")
