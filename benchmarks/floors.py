"""The least that a job of the grid takes with the bare libraries: `python floors.py FLOOR IN OUT`.

Each reads every array of a file, or of all the files in a folder, and checks nothing.
"""

import io
import os
import sys
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np


def read(source, output=None):
    parts = {}

    def load(name, node):
        if isinstance(node, h5py.Dataset) and node.shape:
            parts.setdefault(name, []).append(node[()])

    source = Path(source)
    for path in sorted(source.glob("*.hdf5")) if source.is_dir() else [source]:
        with h5py.File(path) as file:
            file.visititems(load)
    return {
        name: each[0] if len(each) == 1 else np.concatenate(each) for name, each in parts.items()
    }


def decode(source, output=None):
    """As `read`, with pixels in place of encoded frames."""
    arrays = read(source)
    for camera in [name.removesuffix("/offsets") for name in arrays if name.endswith("/offsets")]:
        data, offsets = arrays.pop(f"{camera}/data"), arrays.pop(f"{camera}/offsets")
        files = [data[start:stop].tobytes() for start, stop in pairwise(offsets)]
        is_video = arrays.pop(f"{camera}/runs", None) is not None
        arrays[camera] = np.concatenate(list(map(_clip if is_video else _picture, files)))
    return arrays


def _picture(file):
    import simplejpeg

    return simplejpeg.decode_jpeg(file)[None]


def _clip(file):
    import av

    with av.open(io.BytesIO(file)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def _write(arrays, output):
    with h5py.File(output, "w") as file:
        file.update(arrays)
    descriptor = os.open(output, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def copy(source, output):
    _write(read(source), output)


def unpack(source, output):
    _write(decode(source), output)


def group(source, output):
    """Write a group for each episode."""
    arrays = decode(source)
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1
    per_step = {name: values for name, values in arrays.items() if len(values) == ends[-1]}
    grouped = {}
    for episode, (start, stop) in enumerate(pairwise([0, *ends])):
        for name, values in per_step.items():
            grouped[f"{episode}/{name}"] = values[start:stop]
    _write(grouped, output)


def gather(source, output=None):
    """Draw as many rows as there are, in batches, with their next observations."""
    arrays, rng = read(source), np.random.default_rng(0)
    steps = len(arrays["rewards"])
    per_step = {name: values for name, values in arrays.items() if len(values) == steps}
    observed = [values for name, values in per_step.items() if name.startswith("observations")]
    for _ in range(steps // 256):
        rows = rng.integers(steps - 1, size=256)
        for values in per_step.values():
            values.take(rows, axis=0)
        for values in observed:
            values.take(rows + 1, axis=0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
