"""What is read from a file's bytes must equal what the HDF5 library reads."""

import pickle

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_array_equal

from offlinekit import DataError
from offlinekit.storage.hdf5.tree import Hdf5File, Node

NATIVE = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
VALUES = np.arange(24.0).reshape(6, 4)


@pytest.fixture
def group_with(tmp_path_factory):
    """Make a file whose one group `fill` fills, and open that group."""

    def make(fill, **options):
        path = tmp_path_factory.mktemp("quick") / "in.hdf5"
        with h5py.File(path, "w", **options) as file:
            fill(file.create_group("g"))
        return Hdf5File(path).root["g"]

    return make


@pytest.fixture
def no_library(monkeypatch):
    """A test with this fails if a quick read falls back."""
    monkeypatch.delattr(Node, "id")


@given(data=st.data(), shape=array_shapes(max_dims=3, max_side=8), dtype=st.sampled_from(NATIVE))
def test_any_rows_of_any_chunking(group_with, no_library, data, shape, dtype):
    values = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 99, shape).astype(dtype)
    chunks = data.draw(st.none() | st.tuples(*(st.integers(1, side + 2) for side in shape)))
    options = {"chunks": chunks, "maxshape": (None,) * len(shape)} if chunks else {}
    leaf = group_with(lambda group: group.create_dataset("x", data=values, **options))["x"]
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, shape[0])] * 2)))
    assert_array_equal(leaf[start:stop], values[start:stop], strict=True)
    assert_array_equal(leaf[:], values, strict=True)


def test_a_chunk_index_of_several_levels(group_with, no_library):
    values = np.arange(500).reshape(100, 5)
    leaf = group_with(lambda group: group.create_dataset("x", data=values, chunks=(1, 2)))["x"]
    assert_array_equal(leaf[3:99], values[3:99], strict=True)


def test_many_members_and_attributes(group_with, no_library):
    attributes = {f"é/{dtype}": np.ones((2, 3), dtype) for dtype in NATIVE}
    attributes |= {"seed": np.uint64(2**64 - 1), "skipped": "text"}

    def fill(group):
        for number in range(700):
            group[f"number {number}"] = [number]
        group.attrs.update(attributes)

    group = group_with(fill)
    assert {name: group[name][:][0] for name in group.names()} == {
        f"number {n}": n for n in range(700)
    }
    found = group.attrs(lambda name: name != "skipped")
    assert found.keys() == attributes.keys() - {"skipped"}
    for name, value in found.items():
        assert_array_equal(value, attributes[name], strict=True)


@pytest.mark.parametrize(
    "options",
    [{"compression": "gzip"}, {"shuffle": True}, {"fletcher32": True}, {"dtype": ">f8"}],
)
def test_other_arrays_go_to_the_library(group_with, options):
    group = group_with(lambda group: group.create_dataset("x", data=VALUES, **options))
    assert group["x"].direct is None
    assert_array_equal(group["x"][:], VALUES, strict=True)


@pytest.mark.parametrize("options", [{"libver": "latest"}, {"userblock_size": 512}])
def test_other_files_go_to_the_library(group_with, options):
    group = group_with(lambda group: group.create_dataset("x", data=VALUES), **options)
    assert group["x"].direct is None
    assert_array_equal(group["x"][:], VALUES, strict=True)


@pytest.mark.parametrize("chunks", [None, (2, 4)])
@pytest.mark.parametrize("written", [0, 2])
def test_what_was_never_written_is_the_fill_value(group_with, chunks, written):
    def fill(group):
        array = group.create_dataset("x", (6, 4), "f8", chunks=chunks, fillvalue=7)
        if written:
            array[:written] = 1

    leaf = group_with(fill)["x"]
    assert leaf[:][:, 0].tolist() == [1] * written + [7] * (6 - written)


def test_text_attributes_and_soft_links(group_with):
    def fill(group):
        group["x"], group.attrs["name"] = VALUES, "é"
        group.create_group("inner")["link"] = h5py.SoftLink("/g/x")

    group = group_with(fill)
    assert group.attrs(lambda name: True) == {"name": "é"}
    assert_array_equal(group["inner"]["link"][:], VALUES)


def test_external_storage_still_needs_permission(group_with, tmp_path):
    external = [(tmp_path / "outside.bin", 0, VALUES.nbytes)]
    group = group_with(lambda group: group.create_dataset("x", data=VALUES, external=external))
    with pytest.raises(DataError, match="allow_links"):
        group["x"]


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3)}, {"compression": "gzip"}])
def test_a_leaf_is_a_field(group_with, options):
    leaf = group_with(lambda group: group.create_dataset("x", data=VALUES, **options))["x"]
    for field in (leaf, pickle.loads(pickle.dumps(leaf))):
        assert_array_equal(field[[5, 0], 1:], VALUES[[5, 0], 1:], strict=True)
        assert field[4:2].shape == (0, 4) and field[:].flags.writeable


def test_a_plain_group_under_one_that_the_library_lists(group_with):
    def fill(group):
        ordered = group.create_group("ordered", track_order=True)
        ordered.create_group("plain", track_order=False)["x"] = VALUES

    leaf = group_with(fill)["ordered/plain/x"]
    assert_array_equal(leaf[:], VALUES, strict=True)
    assert leaf.direct is not None and leaf.id.shape == VALUES.shape


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), max_size=9)
)
def test_text_attributes(group_with, no_library, texts):
    attributes = {str(number): text for number, text in enumerate([*texts, "long" * 50_000])}
    found = group_with(lambda group: group.attrs.update(attributes)).attrs()
    assert {name: value.item() for name, value in found.items()} == attributes
