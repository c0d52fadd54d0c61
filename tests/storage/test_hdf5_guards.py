"""Links stay inside the input's folder, and declared sizes are not taken on trust."""

from itertools import pairwise

import h5py
import numpy as np
import pytest

import offlinekit
from tests.support.data import counting, write_hdf5
from tests.support.processes import command

SECRET = np.arange(4.0) + 100


def add_link(file, other):
    file["infos/x"] = h5py.ExternalLink(str(other), "x")


def add_link_through_soft_link(file, other):
    file["virtual/hidden"] = h5py.ExternalLink(str(other), "/")
    file["infos/x"] = h5py.SoftLink("/virtual/hidden/x")


def add_link_through_neighbour(file, other):
    with h5py.File(file.filename + ".neighbour", "w") as neighbour:
        neighbour["x"] = h5py.ExternalLink(str(other), "x")
    file["infos/x"] = h5py.ExternalLink(file.filename + ".neighbour", "x")


def add_virtual(file, other):
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource(str(other), "x", (4,))
    file.create_virtual_dataset("infos/x", layout)


def add_external_storage(file, other):
    SECRET.tofile(other.with_suffix(".raw"))
    file.create_dataset("infos/x", (4,), "f8", external=[(str(other.with_suffix(".raw")), 0, 32)])


WAYS = [
    add_link,
    add_link_through_soft_link,
    add_link_through_neighbour,
    add_virtual,
    add_external_storage,
]


def linked_input(tmp_path, add, other):
    (tmp_path / "data").mkdir()
    write_hdf5(other, {"x": SECRET})
    with h5py.File(write_hdf5(tmp_path / "data/in.hdf5", counting(4, [3])), "r+") as file:
        add(file, other)
    return tmp_path / "data/in.hdf5"


@pytest.mark.parametrize("add", WAYS)
def test_a_file_in_the_same_folder_is_followed(tmp_path, add):
    path = linked_input(tmp_path, add, tmp_path / "data/other.h5")
    np.testing.assert_array_equal(offlinekit.load(path)["infos/x"], SECRET)


@pytest.mark.parametrize("add", WAYS)
def test_a_file_outside_is_refused_unless_allowed(tmp_path, add):
    path = linked_input(tmp_path, add, tmp_path / "other.h5")
    with pytest.raises(offlinekit.DataError, match=r"outside the input's own folder.*allow_links"):
        offlinekit.open(path)
    np.testing.assert_array_equal(offlinekit.load(path, allow_links=tmp_path)["infos/x"], SECRET)


@pytest.mark.parametrize("add", WAYS)
def test_a_file_that_is_linked_to_is_an_input(tmp_path, add):
    other = tmp_path / "data/other.h5"
    path = linked_input(tmp_path, add, other)
    read = other.with_suffix(".raw") if add is add_external_storage else other
    with pytest.raises(offlinekit.DataError, match="is an input"):
        offlinekit.convert(path, read)


@pytest.mark.parametrize("rows", [..., slice(0, 4), slice(0, h5py.h5s.UNLIMITED)])
def test_a_virtual_dataset_whose_source_has_shrunk(tmp_path, rows):
    source = write_hdf5(tmp_path / "other.h5", {"x": SECRET})
    layout = h5py.VirtualLayout((4,), "f8", maxshape=(None,))
    layout[rows] = h5py.VirtualSource(str(source), "x", (4,), maxshape=(None,))[rows]
    with h5py.File(path := write_hdf5(tmp_path / "in.hdf5", counting(4, [3])), "r+") as file:
        file.create_virtual_dataset("infos/x", layout)
    np.testing.assert_array_equal(offlinekit.load(path)["infos/x"], SECRET)
    write_hdf5(source, {"x": SECRET[:2], "y": SECRET})
    with pytest.raises(offlinekit.DataError, match="infos/x"):
        offlinekit.load(path)


def test_a_virtual_dataset_with_no_source_is_not_read_as_zeros(tmp_path):
    path = linked_input(tmp_path, add_virtual, tmp_path / "data/other.h5")
    (tmp_path / "data/other.h5").unlink()
    with pytest.raises(offlinekit.DataError, match="which is missing"):
        offlinekit.open(path)


def huge_rows(file):
    for name in list(file):
        del file[name]
        file.create_dataset(name, (10**12,), "f4", chunks=(1024,))


def huge_metadata(file):
    file.create_dataset("metadata/weights", (10**6, 10**6), "f4", chunks=(64, 64))


def much_metadata(file):
    for number in range(40):
        file.create_dataset(f"metadata/{number}", (200 << 20,), "u1", chunks=True)


def much_metadata_in_a_large_file(file):
    much_metadata(file)
    file["metadata/ballast"] = np.ones(1 << 20, "u1")


def huge_virtual(file):
    layout = h5py.VirtualLayout((10**9, 3), "f4")
    layout[:4, :1] = h5py.VirtualSource(file["observations"])
    file.create_virtual_dataset("infos/x", layout)


def huge_row(file):
    file.create_dataset("infos/x", (4, 10**10), "f4", chunks=(1, 1024))


def deep(file):
    file["infos/" + "a/" * 100 + "x"] = SECRET


def circle(file):
    infos = file.create_group("infos")
    infos["again"] = infos


def soft_circle(file):
    file["infos/a"] = h5py.SoftLink("/infos/a")


def many_paths(file):
    """Each group links twice to the next: 2^30 paths, in a small file."""
    groups = [file.create_group(f"virtual/{level}") for level in range(30)]
    for group, following in pairwise(groups):
        group["a"] = group["b"] = following
    file["infos"] = groups[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (huge_rows, "declares 4,000,000,000,000 bytes"),
        (huge_metadata, "declares"),
        (much_metadata, "and all so far"),
        (much_metadata_in_a_large_file, "over 1 GiB"),
        (huge_virtual, "declares 12,000,000,000 bytes"),
        (huge_row, "declares"),
        (deep, "nested over 32 deep"),
        (circle, "nested over 32 deep"),
        (soft_circle, "leads in a circle"),
        (many_paths, "over 10,000 arrays and groups"),
    ],
)
def test_past_a_limit_the_refusal_needs_little_memory(tmp_path, spoil, message):
    with h5py.File(write_hdf5(tmp_path / "in.hdf5", counting(4, [3])), "r+") as file:
        spoil(file)
    result = command("convert", "in.hdf5", "-o", "out.hdf5", cwd=tmp_path, limits={"AS": 1 << 30})
    assert result.returncode == 1 and message in result.stderr


def test_damage_on_which_hdf5_would_loop_for_ever(tmp_path):
    offlinekit.convert(
        write_hdf5(tmp_path / "in.hdf5", counting(4, [3])), path := tmp_path / "a.hdf5"
    )
    data = bytearray(path.read_bytes())
    first_object = data.index(b"GCOL") + 16
    data[first_object : first_object + 16] = bytes(16)
    path.write_bytes(data)
    result = command("info", path)
    assert result.returncode == 1 and "is damaged" in result.stderr
