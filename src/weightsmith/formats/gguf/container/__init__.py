"""The GGUF container: typed keys, a list of tensors, then their bytes. It knows nothing of models."""

from weightsmith.formats.gguf.container.fields import MAGIC, GgufTensor, Metadata
from weightsmith.formats.gguf.container.reading import read_gguf
from weightsmith.formats.gguf.container.splits import lay_out_gguf, list_split_files, read_gguf_files

__all__ = ["MAGIC", "GgufTensor", "Metadata", "lay_out_gguf", "list_split_files", "read_gguf", "read_gguf_files"]
