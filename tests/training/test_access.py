import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_equal

import offlinekit
from offlinekit import DataError
from offlinekit.training import Normalizer, Transitions, Windows
from tests.support.data import rollouts

ARRAYS = rollouts([3000, 1000, 2000], width=8)


@pytest.fixture
def canonical(flat, tmp_path):
    offlinekit.convert(flat(ARRAYS), tmp_path / "canonical.hdf5")
    return tmp_path / "canonical.hdf5"


def test_a_cache_that_can_be_mapped_is_not_pickled(canonical):
    chosen = offlinekit.select(offlinekit.mix(canonical, canonical), episodes="1:5")
    windows = Windows(chosen, next_observations=True, normalize={"observations": "standard"})
    pickled = pickle.dumps(windows)
    assert len(pickled) < ARRAYS["observations"].nbytes / 10
    assert_equal(pickle.loads(pickled)[:], windows[:])


def test_a_cache_of_compressed_data_travels_so_that_no_worker_reads_it_again(flat):
    path = flat(ARRAYS, compression="gzip")
    data = Transitions(path)
    pickled = pickle.dumps(data)
    path.unlink()
    assert_equal(pickle.loads(pickled)[:], data[:])


def test_each_cache_holds_what_it_says(robot):
    everything, low_dim = Windows(robot, cache="all"), Windows(robot, cache="low_dim")
    no_camera = Windows(robot, cache="low_dim", observations="arm")
    uncached = Windows(robot, cache="none", observations="arm")
    expected = everything[:]
    robot.write_bytes(b"")
    assert_equal(everything[:], expected)
    assert_equal(no_camera[:]["actions"], expected["actions"])
    for windows in (low_dim, uncached):
        with pytest.raises(DataError, match=robot.name):
            windows[:]


def test_a_file_replaced_during_training_is_never_read_in_its_place(canonical, flat):
    data = Transitions(canonical, cache="none")
    offlinekit.convert(flat(rollouts([3000, 1000, 2000], width=8, seed=1)), canonical)
    with pytest.raises(DataError, match="changed while it was being read"):
        data[:]


def test_big_endian_and_unaligned_arrays_are_mapped_rightly(tmp_path):
    with h5py.File(tmp_path / "odd.hdf5", "w") as file:
        file["padding"] = np.zeros(1, np.uint8)
        for name, values in ARRAYS.items():
            file[name] = values.astype(">f4") if name == "actions" else values
        assert file["observations"].id.get_offset() % 4
    batch = Transitions(tmp_path / "odd.hdf5", cache="none")[::-1]
    for name in ("observations", "next_observations", "actions"):
        assert_equal(batch[name][::-1], ARRAYS[name])
        assert batch[name].dtype == np.float32


@pytest.mark.parametrize("cache", ["low_dim", "none"])
def test_a_folder_of_shards_gives_what_one_file_does(canonical, tmp_path, cache):
    offlinekit.save(offlinekit.normalize(canonical), tmp_path / "shards", shard_size="50KB")
    assert len(list((tmp_path / "shards").glob("*.hdf5"))) > 1
    options = {"seq_length": 3, "next_observations": True, "goal": True}
    pickled = pickle.dumps(Windows(tmp_path / "shards", cache=cache, **options))
    whole = Windows(offlinekit.normalize(canonical), **options)[::-7]
    assert_equal(pickle.loads(pickled)[::-7], whole)
    assert len(pickled) < ARRAYS["observations"].nbytes / 10
    live = Normalizer.from_file(tmp_path / "shards").observation(ARRAYS["observations"][-1])
    assert_equal(live, whole["observations"][0, 0])


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_encoded_and_thin_files_give_their_frames_and_pickle_none(make, tmp_path, codec):
    if codec == "h264":
        pytest.importorskip("av")
    frames = np.random.default_rng(0).integers(256, size=(60, 48, 48, 3), dtype=np.uint8)
    whole, thin = tmp_path / "whole.hdf5", tmp_path / "thin.hdf5"
    offlinekit.save(make([20, 40], arrays={"observations": frames}), whole, image_codec=codec)
    offlinekit.save(offlinekit.select(whole, episodes=[1]), thin, thin=True)
    pickled = pickle.dumps(Windows(thin, offsets={"observations": [-1, 0]}))
    assert len(pickled) < 4 * frames[0].nbytes
    decoded = offlinekit.open(whole)["observations"][:]
    expected = decoded[np.array([[58, 59], [20, 20], [26, 27]])]
    assert_equal(pickle.loads(pickled)[[39, 0, 7]]["observations"], expected)
