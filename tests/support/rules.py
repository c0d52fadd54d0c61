"""The rules of the canonical format, stated with plain h5py and none of offlinekit."""

import json

import h5py
import numpy as np
import xxhash

from tests.support.data import read_hdf5

PER_STEP = ("observations", "actions", "rewards", "terminals", "timeouts", "absorbing", "infos")
PER_STEP += ("returns_to_go", "sample_weights", "timesteps", "next_actions")
ORIGINS = {"initial": "bool", "end": "uint8", "length": "int64", "source": "int64"}
ORIGINS |= {"source_episode": "int64", "first_step": "int64"}


def manifest_of(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    with h5py.File(path) as file:
        return json.loads(file.attrs["manifest"], parse_constant=refuse)


def digest_of(values):
    text = values.dtype.kind == "O"
    header = " ".join(["text" if text else values.dtype.name, *map(str, values.shape[1:])])
    body = b"".join(item + b"\0" for item in values.flat) if text else values.tobytes()
    return xxhash.xxh3_128_hexdigest(f"{header}\n".encode() + body)


def assert_canonical(path):
    """Assert every rule of the format, and return the file's arrays."""
    arrays, manifest = read_hdf5(path), manifest_of(path)
    for name, dtype in ORIGINS.items():
        assert arrays[f"episodes/{name}"].dtype == dtype
    lengths = arrays["episodes/length"]
    assert lengths.min() >= 1
    last = lengths.cumsum() - 1
    fields = [name for name in arrays if name.split("/")[0] in PER_STEP]
    assert sorted(entry["path"] for entry in manifest["fields"]) == sorted(fields)
    for entry in manifest["fields"]:
        assert entry["digest"] == digest_of(arrays[entry["path"]])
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
