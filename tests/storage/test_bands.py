"""Compressed arrays give the right rows, and each stored chunk is decoded once."""

import gc
import itertools
import tempfile
from collections import Counter

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offlinekit
from offlinekit.formats.zarr.store import ZarrField
from offlinekit.storage import bands, cache
from offlinekit.storage.hdf5 import fields
from offlinekit.storage.hdf5.tree import Hdf5File

numbers = itertools.count()


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(bands, "SLAB_BYTES", 300)
    monkeypatch.setattr(fields, "_LEAST_KEPT_BAND_BYTES", 0)
    monkeypatch.setattr(fields, "_SMALLEST_CHUNK_BYTES", 0)


@given(st.data(), st.sampled_from(["gzip", "lzf"]), st.sampled_from(["u1", ">i2", "f8"]))
def test_any_chunks_and_any_reads(tmp_path, data, compression, dtype):
    inner = data.draw(st.lists(st.integers(1, 9), max_size=3))
    values = (np.arange(50 * np.prod(inner, dtype=int)) // 3).astype(dtype).reshape(50, *inner)
    chunks = tuple(data.draw(st.integers(1, size)) for size in values.shape)
    with h5py.File(path := tmp_path / str(next(numbers)), "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, compression=compression)
    field = fields.field_of(Hdf5File(path).root["x"])
    for ends in data.draw(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), max_size=6)):
        rows = field.read(*sorted(ends))
        assert rows.dtype.isnative
        np.testing.assert_array_equal(rows, values[min(ends) : max(ends)])


def write_cameras(path, compression):
    frames = np.arange(48 * 16 * 16 * 3).reshape(48, 16, 16, 3).astype("u1") // 16
    with h5py.File(path, "w") as file:
        for camera in "abc":
            options = {"chunks": (16, 4, 8, 1), "compression": compression}
            file.create_dataset(f"observations/{camera}", data=frames, **options)
        file["actions"], file["terminals"] = np.arange(48.0), np.arange(48) == 47
    return frames


@pytest.mark.parametrize("jobs", [1, 4])
@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_cameras_do_not_push_each_others_chunks_out(tmp_path, monkeypatch, compression, jobs):
    frames = write_cameras(tmp_path / "log.hdf5", compression)
    monkeypatch.setattr(cache, "recent", cache.LruCache(1))
    monkeypatch.setattr("offlinekit.storage.blocks.PIECE_BYTES", 4 * frames[0].nbytes)
    kind = fields.GzipField if compression == "gzip" else fields.CompressedField
    decoded, decode = [], kind._decode

    def counting(field, box):
        decoded.append(f"{field.path} {box}")
        return decode(field, box)

    monkeypatch.setattr(kind, "_decode", counting)
    with offlinekit.workers(jobs):
        offlinekit.convert(tmp_path / "log.hdf5", tmp_path / "out.hdf5", compression="none")
    assert list(Counter(decoded).values()) == [1] * (3 * 3 * 4)
    np.testing.assert_array_equal(offlinekit.load(tmp_path / "out.hdf5")["observations/c"], frames)


def test_a_band_is_let_go_only_once_its_rows_have_been_read(tmp_path, monkeypatch):
    frames = write_cameras(tmp_path / "log.hdf5", "lzf")
    decoded, decode = [], fields.CompressedField._decode

    def counting(field, box):
        decoded.append(str(box))
        return decode(field, box)

    monkeypatch.setattr(fields.CompressedField, "_decode", counting)
    cache.clear_all()
    root = Hdf5File(tmp_path / "log.hdf5").root
    sampled, streamed = (fields.field_of(root[f"observations/{camera}"]) for camera in "ab")
    for row in [3, 20, 40, 5, 21, 47]:
        np.testing.assert_array_equal(sampled[row], frames[row])
    assert list(Counter(decoded).values()) == [1] * (3 * 4)
    for start in range(0, 48, 4):
        streamed.read(start, start + 4)
    assert len(bands._on_disk.keys()) == 3 + 2


def test_bands_go_with_their_file_and_need_no_room_on_disk(tmp_path, monkeypatch):
    frames = write_cameras(tmp_path / "log.hdf5", "gzip")
    cache.clear_all()
    field = fields.field_of(Hdf5File(tmp_path / "log.hdf5").root["observations/a"])
    np.testing.assert_array_equal(field[3], frames[3])
    assert len(bands._on_disk.keys()) == 1
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    np.testing.assert_array_equal(field[20:22], frames[20:22])
    del field
    gc.collect()
    assert bands._on_disk.keys() == []


def test_nor_do_the_cameras_of_a_zarr_store(tmp_path, monkeypatch):
    frames = np.arange(48 * 16 * 16 * 3).reshape(48, 16, 16, 3).astype("u1") // 16
    root = pytest.importorskip("zarr").open_group(tmp_path / "log.zarr", mode="w")
    for camera in ("camera_0", "camera_1"):
        root.create_array(f"data/{camera}", shape=frames.shape, dtype="u1", chunks=(16, 8, 16, 3))
        root[f"data/{camera}"][:] = frames + 1
    root.create_array("data/action", shape=(48, 2), dtype="f4")[:] = 1 + np.arange(96).reshape(
        48, 2
    )
    root.create_array("meta/episode_ends", shape=(1,), dtype="i8")[:] = 48
    monkeypatch.setattr(cache, "recent", cache.LruCache(1))
    monkeypatch.setattr("offlinekit.formats.zarr.store._BAND_BYTES", 1)
    monkeypatch.setattr("offlinekit.storage.blocks.PIECE_BYTES", 4 * frames[0].nbytes)
    decoded, decode = [], ZarrField._decoded

    def counting(field, box):
        decoded.extend([f"{field.node} {box}"] * ("camera" in field.node))
        return decode(field, box)

    monkeypatch.setattr(ZarrField, "_decoded", counting)
    arrays = offlinekit.load(tmp_path / "log.zarr")
    assert list(Counter(decoded).values()) == [1] * (2 * 3 * 2)
    np.testing.assert_array_equal(arrays["observations/camera_1"], frames + 1)
