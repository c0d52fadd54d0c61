import gc
import shutil
import tarfile

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.storage.hdf5 import guards as opening
from tests.support.data import GOLDEN


@pytest.mark.parametrize("to", [None, "d4rl", "robomimic"])
def test_a_file_overwritten_in_place_while_it_is_open(tmp_path, to):
    first, second = tmp_path / "expert.hdf5", tmp_path / "offline.hdf5"
    for path in (first, second):
        source = GOLDEN / path.name
        offlinekit.export(source, path, to=to) if to else offlinekit.convert(source, path)
    earlier = offlinekit.open(first)
    assert len(earlier["observations"][:]) == earlier.steps
    shutil.copyfile(second, first)
    np.testing.assert_equal(offlinekit.load(first), offlinekit.load(second))


@pytest.mark.parametrize("compression", ["none", "gzip", "lzf"])
def test_an_open_dataset_refuses_its_overwritten_file(tmp_path, compression):
    path = tmp_path / "data.hdf5"
    offlinekit.save(GOLDEN / "expert.hdf5", path, compression=compression)
    dataset = offlinekit.open(path)
    assert len(dataset["actions"][:]) == dataset.steps
    shutil.copyfile(GOLDEN / "offline.hdf5", path)
    with pytest.raises(offlinekit.DataError, match="the file changed"):
        dataset["observations"][:]


def test_a_handle_that_is_not_ours_keeps_the_earlier_file(tmp_path):
    path = shutil.copyfile(GOLDEN / "expert.hdf5", tmp_path / "data.hdf5")
    with h5py.File(path):
        offlinekit.load(path)
        shutil.copyfile(GOLDEN / "offline.hdf5", path)
        with pytest.raises(offlinekit.DataError, match="still has the earlier file open"):
            offlinekit.load(path)
    assert len(offlinekit.load(path)["rewards"]) == 547


def test_a_file_can_be_repaired_straight_after_it_was_refused(tmp_path):
    path = shutil.copyfile(GOLDEN / "expert.hdf5", tmp_path / "data.hdf5")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"SNOD", b"XXXX", 1))
    gc.disable()
    try:
        with pytest.raises(offlinekit.DataError, match="cannot be read"):
            offlinekit.load(path)
        h5py.File(path, "w").close()
    finally:
        gc.enable()
    assert path.stat().st_size < len(whole)


def test_closed_files_are_forgotten_and_open_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_stamps_at_opening", {})
    monkeypatch.setattr(opening, "_MOST_STAMPS", 3)
    path = shutil.copyfile(GOLDEN / "expert.hdf5", tmp_path / "data.hdf5")
    with h5py.File(path):
        opening.open_root(path)
        for number in range(20):
            opening.open_root(shutil.copyfile(path, tmp_path / str(number)))
        assert len(opening._stamps_at_opening) <= 4
        shutil.copyfile(GOLDEN / "offline.hdf5", path)
        with pytest.raises(offlinekit.DataError, match="still has the earlier file open"):
            opening.open_root(path)


def test_a_tar_archive_is_read_only_if_it_holds_one_file(tmp_path):
    for name, members in (("one.tar", ["expert"]), ("two.tar", ["expert", "offline"])):
        with tarfile.open(tmp_path / name, "w", format=tarfile.GNU_FORMAT) as archive:
            for member in members:
                archive.add(GOLDEN / f"{member}.hdf5", member)
    expected = offlinekit.load(GOLDEN / "expert.hdf5")
    np.testing.assert_equal(offlinekit.load(tmp_path / "one.tar"), expected)
    with pytest.raises(offlinekit.DataError, match=r"2 files\. Unpack"):
        offlinekit.open(tmp_path / "two.tar")
