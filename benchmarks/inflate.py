"""The least that converting a gzip file takes: `python benchmarks/inflate.py INPUT -o OUTPUT`.

It inflates every chunk in two threads and writes it as it is, with no rows put in order or checked.
"""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import deflate
import h5py

source, target = os.open(sys.argv[1], os.O_RDONLY), os.open(sys.argv[3], os.O_WRONLY | os.O_CREAT)
chunks, end = [], 0


def list_chunks(name, node):
    global end
    if isinstance(node, h5py.Dataset) and node.chunks:
        size, stored = math.prod(node.chunks) * node.dtype.itemsize, []
        node.id.chunk_iter(stored.append)
        chunks.extend((chunk, size, end + number * size) for number, chunk in enumerate(stored))
        end += len(stored) * size


def inflate(batch):
    for chunk, size, place in batch:
        stream = os.pread(source, chunk.size, chunk.byte_offset)
        os.pwrite(target, deflate.zlib_decompress(stream, size), place)


with h5py.File(sys.argv[1]) as file:
    file.visititems(list_chunks)
with ThreadPoolExecutor(2) as pool:
    list(pool.map(inflate, [chunks[i : i + 64] for i in range(0, len(chunks), 64)]))
