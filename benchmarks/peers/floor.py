"""The I/O alone: read every input's weights and write as many bytes as the first has, on all cores.

With --direct, which needs Linux, it goes around the page cache with eight requests in flight, and syncs.
"""

import argparse
import mmap
import os
import threading
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("inputs", nargs="+", type=Path)
parser.add_argument("--output", type=Path)
parser.add_argument("--direct", action="store_true")
options = parser.parse_args()
CHUNK, FLAGS, THREADS = (2 << 20, os.O_DIRECT, 8) if options.direct else (1 << 20, 0, min(os.cpu_count(), 8))


def chunks(folder):
    paths = [path for path in (folder, *sorted(folder.rglob("*"))) if path.is_file() and path.stat().st_size > CHUNK]
    opened = [(os.open(path, os.O_RDONLY | FLAGS), path.stat().st_size) for path in paths]
    return [(file, offset) for file, size in opened for offset in range(0, size, CHUNK)]


def work():
    # Page-aligned: a bytearray makes some CPUs copy 4 times slower.
    memory = mmap.mmap(-1, CHUNK, mmap.MAP_PRIVATE)
    if options.direct:
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = memoryview(memory)
    for index in turns:
        for position, pieces in enumerate(inputs):
            if index < len(pieces):
                size = os.preadv(pieces[index][0], [buffer], pieces[index][1])
                if output and position == 0:
                    os.pwrite(output, buffer if options.direct else buffer[:size], index * CHUNK)


inputs = [chunks(folder) for folder in options.inputs]
turns = iter(range(max(map(len, inputs))))
output = None
if options.output:
    options.output.mkdir()
    output = os.open(options.output / "floor", os.O_WRONLY | os.O_CREAT | FLAGS)
    if options.direct:
        os.posix_fallocate(output, 0, len(inputs[0]) * CHUNK)
threads = [threading.Thread(target=work) for _ in range(THREADS)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
if options.direct and output:
    os.fsync(output)
