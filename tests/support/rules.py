"""The rules of the canonical format, stated with plain h5py and none of offlinekit."""

import json
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import av
import h5py
import numpy as np
import xxhash
from PIL import Image

from tests.support.data import read_hdf5

PER_STEP = ("observations", "actions", "rewards", "terminals", "timeouts", "absorbing", "infos")
PER_STEP += ("returns_to_go", "sample_weights", "timesteps", "next_actions")
ORIGINS = {"initial": "bool", "end": "uint8", "length": "int64", "source": "int64"}
ORIGINS |= {"source_episode": "int64", "first_step": "int64"}
BLOCK_BYTES = 128 << 10


def manifest_of(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    with h5py.File(path) as file:
        return json.loads(file.attrs["manifest"], parse_constant=refuse)


def digest_of(values):
    if values.dtype.kind == "O" and isinstance(values.flat[0], np.ndarray):
        body = b"".join(len(item).to_bytes(8, "little") + bytes(item) for item in values.flat)
        return xxhash.xxh3_128_hexdigest(b"bytes\n" + body)
    text = values.dtype.kind == "O"
    header = " ".join(["text" if text else values.dtype.name, *map(str, values.shape[1:])])
    body = b"".join(item + b"\0" for item in values.flat) if text else values.tobytes()
    return xxhash.xxh3_128_hexdigest(f"{header}\n".encode() + body)


def stored_files(group):
    data, offsets = group["data"][:], group["offsets"][:]
    assert (data.dtype, offsets.dtype, group["data"].chunks) == (np.uint8, np.int64, None)
    assert (offsets[0], offsets[-1]) == (0, len(data))
    return [data[start:stop].tobytes() for start, stop in pairwise(offsets)]


def rows_at(path, name):
    """Return an array of a file or a folder of shards, decoded, or fetched from its holders."""
    if Path(path).is_dir():
        return np.concatenate([rows_at(shard, name) for shard in sorted(Path(path).glob("*.hdf5"))])
    with h5py.File(path) as file:
        if isinstance(group := file[name], h5py.Dataset):
            return group[()]
        encoding, shape = group.attrs["encoding"], group.attrs["shape"]
        if encoding in ("jpeg", "png"):
            return np.stack([Image.open(BytesIO(f)) for f in stored_files(group)]).reshape(shape)
        if encoding == "thin":
            holders = group["holders"].asstr()
            parts = [rows_at(Path(path).parent / place, array) for place, _, array in holders]
            for number, steps in enumerate(group.get("transforms", ())):
                parts[number] = _transformed(parts[number], json.loads(steps), group.attrs["dtype"])
        else:
            parts = [_played(clip)[:, : shape[1], : shape[2]] for clip in stored_files(group)]
        assert set(group["runs"][:, 0]) == set(range(len(parts))), "a part is not used"
        return np.concatenate([parts[k][first : first + n] for k, first, n in group["runs"]])


def _transformed(rows, steps, dtype):
    for step in steps:
        if "times" in step:
            rows = rows * np.float64(step["times"]) + step["plus"]
        else:
            rows = (rows - np.float64(step["offset"])) / step["scale"]
        rows = rows.clip(*step["clip"] or (-np.inf, np.inf)).astype(dtype)
    return rows


def _played(clip):
    # Before PyAV 19, a damaged tag, which does no harm to the frames, would stop it.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    with av.open(BytesIO(clip), **lenient) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def _table_of(path, name):
    """Return the short digests of an array's blocks of rows, or of its stored chunks."""
    _, kind, array = name.split("/", 2)
    with h5py.File(path) as file:
        stored = file[array]
        if kind == "chunks":
            corners = [(row, *[0] * (stored.ndim - 1)) for row in range(len(stored))]
            return [xxhash.xxh3_64_intdigest(stored.id.read_direct_chunk(at)[1]) for at in corners]
        values = stored[:]
    if values.dtype.kind == "O":
        return [int(digest_of(values[i : i + 256])[:16], 16) for i in range(0, len(values), 256)]
    rows, seed = max(1, BLOCK_BYTES // values[:1].nbytes), int(digest_of(values[:0])[:16], 16)
    blocks = (values[i : i + rows].tobytes() for i in range(0, len(values), rows))
    return [xxhash.xxh3_64_intdigest(block, seed) for block in blocks]


def _arrays_and_digests(path, manifest):
    arrays = read_hdf5(path)
    for name in [name for name in arrays if name.startswith("digests/")]:
        assert arrays.pop(name).tolist() == _table_of(path, name)
    recorded = {entry["path"]: entry["digest"] for entry in manifest["fields"]} | manifest["arrays"]
    digests = {}
    with h5py.File(path) as file:
        for name in [name for name in recorded if isinstance(file[name], h5py.Group)]:
            assert file.attrs["format_version"] >= 2
            attrs = file[name].attrs
            lines = [" ".join([attrs["encoding"], attrs["dtype"], *map(str, attrs["shape"])])]
            for key, member in sorted(file[name].items()):
                assert recorded[f"{name}/{key}"] == digest_of(member[()])
                lines.append(f"{key} {digest_of(member[()])}")
                arrays.pop(f"{name}/{key}", None)
            digests[name] = xxhash.xxh3_128_hexdigest("".join(f"{s}\n" for s in lines).encode())
            assert digests[name] == recorded[name]
            arrays[name] = rows_at(path, name)
            assert arrays[name].shape == tuple(attrs["shape"])
    return arrays, digests


def assert_canonical(path):
    """Assert every rule of the format, and return the file's arrays."""
    manifest = manifest_of(path)
    arrays, group_digests = _arrays_and_digests(path, manifest)
    for name, dtype in ORIGINS.items():
        assert arrays[f"episodes/{name}"].dtype == dtype
    lengths = arrays["episodes/length"]
    assert lengths.min() >= 1
    last = lengths.cumsum() - 1
    fields = [name for name in arrays if name.split("/")[0] in PER_STEP]
    assert sorted(entry["path"] for entry in manifest["fields"]) == sorted(fields)
    for entry in manifest["fields"]:
        assert entry["path"] in group_digests or entry["digest"] == digest_of(arrays[entry["path"]])
    for name, values in arrays.items():
        if name in fields or name.startswith("masks/steps/"):
            assert len(values) == lengths.sum(), name
        elif not name.startswith("metadata/"):
            assert name.startswith(("episodes/", "masks/episodes/")), name
            assert len(values) == len(lengths), name
        if name.startswith("episodes/final/"):
            field = name.removeprefix("episodes/final/")
            assert (values.shape[1:], values.dtype) == (
                arrays[field].shape[1:],
                arrays[field].dtype,
            )
            assert arrays[f"episodes/has_final/{field}"].dtype == bool

    terminals, timeouts = arrays["terminals"], arrays["timeouts"]
    absorbing = arrays.get("absorbing", np.zeros_like(timeouts))
    assert terminals.dtype == timeouts.dtype == absorbing.dtype == bool
    assert not np.delete(timeouts | absorbing, last).any()
    assert (terminals | timeouts | absorbing)[last].all()
    assert arrays["episodes/source"].max() < len(manifest["sources"])
    assert set(manifest["spaces"]) <= set(fields)
    return arrays
