"""The least that a job of the grid takes with the bare libraries.

    python floors.py FLOOR INPUT OUTPUT EPISODE_LENGTH

Each reads every array of its input, writes as much as its kind of output holds, and syncs that.
None checks, hashes or computes anything.
"""

import io
import os
import re
import sys
from itertools import pairwise
from pathlib import Path

import deflate
import h5py
import numpy as np


def read(source, output=None, length=None):
    source = Path(source)
    if (source / ".zgroup").exists():
        import zarr

        return {name: array[:] for name, array in zarr.open(source)["data"].arrays()}
    parts = {}
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        reader = _READERS.get(path.suffix if source.is_dir() else ".hdf5")
        for name, values in reader(path) if reader else ():
            parts.setdefault(name, []).append(values)
    return {
        name: each[0] if len(each) == 1 else np.concatenate(each) for name, each in parts.items()
    }


def _hdf5(path):
    found = []

    def load(name, node):
        if isinstance(node, h5py.Dataset) and node.shape:
            found.append((re.sub(r"^episode_\d+/", "", name), node[()]))

    with h5py.File(path) as file:
        file.visititems(load)
    return found


def _parquet(path):
    import pyarrow as pa
    from pyarrow import parquet

    table = parquet.read_table(path)
    for name in table.column_names if "data" in path.parts[-3:] else ():
        column = table[name].combine_chunks()
        is_list = pa.types.is_fixed_size_list(column.type)
        values = (column.flatten() if is_list else column).to_numpy(zero_copy_only=False)
        yield name, values.reshape(len(table), -1)


_READERS = {".hdf5": _hdf5, ".npz": lambda path: np.load(path).items(), ".parquet": _parquet}


def decode(source, output=None, length=None):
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


def _per_step(arrays):
    steps = len(next(values for name, values in arrays.items() if name.startswith("action")))
    return steps, {name: values for name, values in arrays.items() if len(values) >= steps}


def _deflated(values):
    """Frames are compressed one by one, as every HDF5 output has them."""
    if values.ndim < 4:
        return values
    return np.frombuffer(b"".join(deflate.zlib_compress(frame, 2) for frame in values), np.uint8)


def _sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _sync_folder(folder):
    for path in Path(folder).rglob("*"):
        _sync(path)


def _write(arrays, output):
    with h5py.File(output, "w") as file:
        file.update(arrays)
    _sync(output)


def copy(source, output, length=None):
    _write(read(source), output)


def pack(source, output, length=None):
    """As `copy`, for frames that are not yet stored as an output has them."""
    _write({name: _deflated(values) for name, values in read(source).items()}, output)


def chunks(source, output, length=None):
    """Write a Zarr store, with the library's own chunks and compressor."""
    import zarr

    root = zarr.open_group(output, mode="w", zarr_format=2)
    for name, values in _per_step(decode(source))[1].items():
        root.create_array(name, data=values)
    _sync_folder(output)


def group(source, output, length):
    """Write a group for each episode."""
    steps, arrays = _per_step(decode(source))
    grouped = {}
    for start in range(0, steps, int(length)):
        for name, values in arrays.items():
            grouped[f"{start}/{name}"] = _deflated(values[start : start + int(length)])
    _write(grouped, output)


def tensors(source, output, length=None):
    """Write a file for each array, and one more for the next observations."""
    _, arrays = _per_step(decode(source))
    following = [values[1:] for name, values in arrays.items() if name.startswith("observation")]
    os.mkdir(output)
    for number, values in enumerate([*arrays.values(), *following]):
        values.tofile(Path(output, str(number)))
    _sync_folder(output)


def table(source, output, length=None):
    """Write the rows as a Parquet table, and any videos beside it as they are."""
    import pyarrow as pa
    from pyarrow import parquet

    arrays = read(source)
    videos = {name: arrays.pop(name) for name in [*arrays] if name.endswith("/data")}
    steps, arrays = _per_step(arrays)
    columns = {
        name: pa.FixedSizeListArray.from_arrays(values[:steps].ravel(), values[0].size)
        for name, values in arrays.items()
    }
    os.mkdir(output)
    parquet.write_table(pa.table(columns), Path(output, "rows"), use_dictionary=False)
    _sync(Path(output, "rows"))
    _write(videos, Path(output, "videos"))


def batch_size(steps):
    """A batch that is much of a tiny input would repeat rows, which are then decoded only once."""
    return 256 if steps > 2000 else 10


def gather(source, output=None, length=None):
    """Draw as many rows as there are, in batches, with their next observations."""
    (steps, arrays), rng = _per_step(decode(source)), np.random.default_rng(0)
    observed = [values for name, values in arrays.items() if name.startswith("observation")]
    size = batch_size(steps)
    for _ in range(steps // size):
        rows = rng.integers(steps - 1, size=size)
        for values in arrays.values():
            values.take(rows, axis=0)
        for values in observed:
            values.take(rows + 1, axis=0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
