"""Hashes of written files, which tell later whether somebody has changed them. docs/formats.md specifies them."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

import xxhash

from weightsmith.storage.remote import CONNECTIONS
from weightsmith.storage.source import COPY_CHUNK, Source

FILE_HASHES = "file_hashes"  # the key in the record
LARGEST_WHOLE = 64 << 20  # bytes; reading larger files whole would double the time of a job
SAMPLES, SAMPLE_SIZE = 64, 4096

OpenFile = Callable[[str], Source | None]  # by name; None if there is no such file


def hash_file(file: Source) -> str:
    """Hash a file's size and its bytes, or evenly spaced samples of them if it is large."""
    digest = xxhash.xxh3_128(file.size.to_bytes(8, "little"))
    if file.size <= LARGEST_WHOLE:
        spans = [(offset, min(COPY_CHUNK, file.size - offset)) for offset in range(0, file.size, COPY_CHUNK)]
    else:
        spans = [((file.size - SAMPLE_SIZE) * index // (SAMPLES - 1), SAMPLE_SIZE) for index in range(SAMPLES)]
    for offset, size in spans:
        digest.update(file.read(offset, size).data)
    return digest.hexdigest()


def hash_files(names: Collection[str], open_file: OpenFile) -> dict[str, str | None]:
    """Hash files side by side. One that is missing gets None."""
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        hashes = pool.map(lambda name: hash_file(file) if (file := open_file(name)) else None, names)
        return dict(zip(names, hashes, strict=True))
