"""Whatever the layout, a field reads what h5py reads."""

import os
import pickle

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offlinekit import DataError
from offlinekit.fields.field import BLOCK_BYTES
from offlinekit.storage import inputs as files
from offlinekit.storage.cache import CachedField
from offlinekit.storage.hdf5.fields import ContiguousField, GzipField, Hdf5Field, field_of
from offlinekit.storage.hdf5.tree import Hdf5File
from tests.support.data import write_hdf5

VALUES = np.random.default_rng(0).normal(size=(1000, 6))


def opened(path):
    return field_of(Hdf5File(path).root.leaf("x"))


@given(
    st.integers(0, 2**32), st.sampled_from(["<f4", ">f8", "f2", ">i2", "u1", "?"]), st.booleans()
)
def test_gzip_chunks_of_any_shape(tmp_path, seed, dtype, shuffle):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(600, 900), *rng.integers(1, 7, rng.integers(3)))
    chunks = (rng.integers(256, 600), *(rng.integers(1, side + 1) for side in shape[1:]))
    values = rng.integers(0, 100, shape).astype(dtype)
    path = tmp_path / f"{seed}{dtype[-2:]}{shuffle}.h5"
    write_hdf5(path, {"x": values}, chunks=chunks, compression="gzip", shuffle=shuffle)
    field = pickle.loads(pickle.dumps(opened(path)))
    start, stop = sorted(rng.integers(len(values) + 1, size=2).tolist())
    assert isinstance(field, GzipField) and field.dtype.isnative
    np.testing.assert_array_equal(field[:], values)
    np.testing.assert_array_equal(CachedField(field, 100)[start:stop], values[start:stop])


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, ContiguousField),
        ({"chunks": (7, 2)}, Hdf5Field),
        ({"compression": "lzf"}, Hdf5Field),
        ({"compression": "gzip", "fletcher32": True}, Hdf5Field),
        ({"compression": "szip"}, Hdf5Field),
        ({"compression": hdf5plugin.Zstd()}, Hdf5Field),
        ({"compression": hdf5plugin.Blosc()}, Hdf5Field),
        ({"compression": hdf5plugin.LZ4()}, Hdf5Field),
    ],
)
def test_other_layouts(tmp_path, options, kind):
    field = opened(write_hdf5(tmp_path / "x.h5", {"x": VALUES}, **options))
    assert type(field) is kind
    np.testing.assert_array_equal(field[3:900], VALUES[3:900])


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_a_user_block_does_not_shift_the_data(tmp_path, options):
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=1024) as file:
        file.create_dataset("x", data=VALUES, **options)
    np.testing.assert_array_equal(opened(tmp_path / "x.h5")[:], VALUES)


def test_chunks_that_are_absent_or_stored_raw(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", (300,), "f8", chunks=(100,), compression="gzip", fillvalue=7)
        x[:100] = 1
        x.id.write_direct_chunk((100,), np.full(100, 2.0).tobytes(), filter_mask=1)
    assert opened(tmp_path / "x.h5")[:].tolist() == [1] * 100 + [2] * 100 + [7] * 100


def test_a_damaged_chunk_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", data=VALUES, chunks=(500, 6), compression="gzip")
        place = x.id.get_chunk_info(1).byte_offset
    with open(tmp_path / "x.h5", "r+b") as raw:
        raw.seek(place + 100)
        raw.write(b"damage")
    with pytest.raises(DataError, match=r"x.h5: x: the compressed data from row 500 is damaged"):
        opened(tmp_path / "x.h5")[:]


def test_a_file_that_changes_under_a_dataset_is_noticed(tmp_path):
    field = opened(write_hdf5(tmp_path / "x.h5", {"x": VALUES}))
    field.file.close()
    write_hdf5(tmp_path / "x.h5", {"x": VALUES[:10]})
    with pytest.raises(DataError, match="changed while it was being read"):
        field[:]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(400, None), (None, 16), (None, None), (900, 40)])
def test_gzip_arrays_that_may_grow(tmp_path, libver, maxshape):
    values = np.arange(6400.0).reshape(400, 16)
    with h5py.File(tmp_path / "x.h5", "w", libver=libver) as file:
        file.create_dataset("x", data=values, chunks=(100, 4), maxshape=maxshape, compression=1)
    np.testing.assert_array_equal(opened(tmp_path / "x.h5")[:], values)


def test_no_read_is_larger_than_a_system_allows(tmp_path, monkeypatch):
    field, sizes, preadv = opened(write_hdf5(tmp_path / "x.h5", {"x": VALUES})), [], os.preadv
    monkeypatch.setattr(files, "_MOST_BYTES_AT_ONCE", 1000)
    monkeypatch.setattr(os, "preadv", lambda *a: sizes.append(len(a[1][0])) or preadv(*a))
    np.testing.assert_array_equal(field[:], VALUES)
    assert max(sizes) == 1000


def test_long_text_is_read_in_short_blocks(tmp_path):
    texts = np.array(["x" * 100_000] * 100, h5py.string_dtype())
    field = opened(write_hdf5(tmp_path / "x.h5", {"x": texts}))
    assert max(sum(map(len, block)) for block in field.blocks()) <= BLOCK_BYTES
