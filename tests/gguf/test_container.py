"""The container, against bytes packed by hand and against llama.cpp's own programs."""

import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from support import llama_cpp
from support.gguf_files import make_llama, to_bytes, write_gguf
from weightsmith import WeightsmithError
from weightsmith.codecs.ggml import GGML_TYPES
from weightsmith.formats.gguf.container import GgufTensor, lay_out_gguf, read_gguf, read_gguf_files
from weightsmith.storage.local import LocalFolder
from weightsmith.storage.source import memory_file
from weightsmith.tensors.stored import constant

NO_TOKENIZER = {"tokenizer.ggml.model": "none", "llama.vocab_size": 40}


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, tag, value):
    return text(name) + struct.pack("<I", tag) + value


def array(tag, count):
    return struct.pack("<IQ", tag, count)


def entry(name, dimensions, type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, type, offset)


def pack(keys=(), entries=(), data=b"", version=3, alignment=32):
    header = b"".join((b"GGUF", struct.pack("<IQQ", version, len(entries), len(keys)), *keys, *entries))
    return header + bytes(-len(header) % alignment) + data


def read(data):
    return read_gguf(memory_file("x.gguf", data))


def read_model(path):
    return read_gguf_files(LocalFolder(Path()), str(path))


def list_contents(tensors):
    return {name: (t.type.name, t.shape, t.data.read().tobytes()) for name, t in tensors.items()}


def test_a_file_is_byte_for_byte_what_the_specification_says():
    vector, blocks = np.arange(3, dtype=np.float32), np.arange(2 * 34, dtype=np.uint8).reshape(2, 34)
    tensors = {
        "vector": GgufTensor(GGML_TYPES["F32"], constant(vector)),
        "blocks": GgufTensor(GGML_TYPES["Q8_0"], constant(blocks)),
    }
    metadata = {"s": "é", "n": 7, "x": 0.5, "b": True, "l": ["a", ""], "v": np.int32([-1]), "w": np.uint64(2**40)}
    keys = [
        key(b"s", 8, text(b"\xc3\xa9")),
        key(b"n", 4, b"\7\0\0\0"),
        key(b"x", 6, b"\0\0\0\x3f"),
        key(b"b", 7, b"\1"),
        key(b"l", 9, array(8, 2) + text(b"a") + text(b"")),
        key(b"v", 9, array(5, 1) + b"\xff" * 4),
        key(b"w", 10, b"\0\0\0\0\0\1\0\0"),
    ]
    entries = [entry(b"vector", [3]), entry(b"blocks", [32, 2], 8, 32)]
    expected = pack(keys, entries, vector.tobytes() + bytes(20) + blocks.tobytes() + bytes(28))
    (file,) = pickle.loads(pickle.dumps(lay_out_gguf("x.gguf", metadata, tensors)))
    assert to_bytes(file) == expected
    assert read(expected)[0] == metadata and list_contents(read(expected)[1]) == list_contents(tensors)
    assert to_bytes(*lay_out_gguf("x.gguf", *read(expected))) == expected


def test_version_2_another_alignment_and_a_last_tensor_without_padding_are_read():
    keys, entries = [key(b"general.alignment", 4, b"\0\1\0\0")], [entry(b"a", [1]), entry(b"b", [1], offset=256)]
    data = pack(keys, entries, np.arange(65, dtype=np.float32).tobytes(), version=2, alignment=256)
    for _, tensors in (read(data), read(to_bytes(*lay_out_gguf("x.gguf", *read(data))))):
        assert [tensor.data.read().item() for tensor in tensors.values()] == [0, 64]


DAMAGED = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "not a GGUF file": b"GGML" + bytes(20),
    "version 1": pack(version=1),
    "big-endian": pack(version=3 << 24),
    "100,000 keys and tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "2,000,000 strings": pack([key(b"a", 9, array(8, 2**60))]),
    "64,000,000 bytes in a string": pack([key(b"a", 8, struct.pack("<Q", 2**30))]),
    "cut short": pack([key(b"a", 9, array(4, 2**60))]),
    "at least 1,064 bytes": pack([], [entry(b"a", [250])], bytes(999)),
    "the key a twice": pack([key(b"a", 0, b"\0")] * 2),
    "array of arrays": pack([key(b"a", 9, array(9, 1) + array(0, 0))]),
    "unknown type 13": pack([key(b"a", 13, b"")]),
    "is not text": pack([key(b"\x1b[2J", 0, b"\0")]),
    "power of 2": pack([key(b"general.alignment", 4, bytes(4))]),
    "5 axes": pack([], [entry(b"a", [1] * 5)], bytes(32)),
    "elements in a tensor": pack([], [entry(b"a", [2**32, 2**32])]),
    "stores a as the type 99": pack([], [entry(b"a", [256], 99)], bytes(96)),
    "not whole Q8_0 blocks": pack([], [entry(b"a", [16, 2], 8)], bytes(64)),
    "the tensor a twice": pack([], [entry(b"a", [8]), entry(b"a", [8], offset=32)], bytes(64)),
    "b overlaps": pack([], [entry(b"a", [8]), entry(b"b", [8])], bytes(32)),
    "a does not follow": pack([], [entry(b"a", [8], offset=32)], bytes(64)),
    "should have 96 bytes and has 128": pack([], [entry(b"a", [8])], bytes(64)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(message):
    with pytest.raises(WeightsmithError, match=f"x.gguf .*{message}"):
        read(DAMAGED[message])


def test_a_file_cut_anywhere_is_refused():
    data = pack([key(b"l", 9, array(8, 1) + text(b"ab"))], [entry(b"a", [8])], bytes(32))
    for size in range(len(data)):
        with pytest.raises(WeightsmithError):
            read(data[:size])


@pytest.mark.parametrize("value", [array(0, 10**8), array(8, 10**7), array(8, 1) + struct.pack("<Q", 9 * 10**7)])
def test_a_wrong_length_in_a_large_file_is_refused_before_it_is_read(value):
    with open("x.gguf", "wb") as file:
        file.write(pack([key(b"a", 9, value)]))
        file.truncate(101_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(WeightsmithError, match=r"past weightsmith's limit .* probably damaged"):
            read_model("x.gguf")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("metadata, name", [({"n": -1}, "a"), ({"n": 1e39}, "a"), ({"n": None}, "a"), ({}, "a" * 64)])
def test_what_the_format_cannot_hold_is_refused(metadata, name):
    with pytest.raises(WeightsmithError, match="GGUF cannot hold"):
        lay_out_gguf("x.gguf", metadata, {name: GgufTensor(GGML_TYPES["F32"], constant(np.float32([1])))})


def test_any_split_file_opens_the_whole_model():
    metadata, tensors = make_llama(40)
    paths = write_gguf("x.gguf", metadata, tensors, 16_000)
    assert [path.name for path in paths] == [f"x-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for path in paths:
        keys, found, files = read_model(path)
        assert keys.keys() == metadata.keys() and list_contents(found) == list_contents(tensors) and len(files) == 3


def test_split_files_that_are_renamed_mixed_up_or_missing_are_refused():
    first, second, third = write_gguf("x.gguf", *make_llama(40), 16_000)
    Path("model.gguf").write_bytes(first.read_bytes())
    with pytest.raises(WeightsmithError, match="one of 3 files, but its name does not say so"):
        read_model("model.gguf")
    second.write_bytes(third.read_bytes())
    with pytest.raises(WeightsmithError, match=f"{second} does not fit"):
        read_model(first)
    third.unlink()
    with pytest.raises(WeightsmithError, match=f"lacks {third}"):
        read_model(first)


@llama_cpp.needs_llama_cpp
def test_llama_cpp_runs_our_split_files_and_we_read_its_own():
    metadata, tensors = make_llama(40)
    (whole,) = write_gguf("x.gguf", metadata | NO_TOKENIZER, tensors)
    first, *_ = write_gguf("ours.gguf", metadata | NO_TOKENIZER, tensors, 16_000)
    logits = llama_cpp.compute_logits(whole, [1, 2])
    assert logits.std() > 0.1 and np.array_equal(logits, llama_cpp.compute_logits(first, [1, 2]))
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 7, whole, "theirs")
    llama_cpp.run("llama-gguf-split", "--merge", first, "merged.gguf")
    for name in ("theirs-00002-of-00002.gguf", "merged.gguf"):
        keys, found, _ = read_model(name)
        assert keys == read_model(whole)[0] and list_contents(found) == list_contents(tensors)
