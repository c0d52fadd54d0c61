"""`Windows` against robomimic's own `SequenceDataset`, on an exported file."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from offlinekit.training import Windows
from tests.support.data import rollouts, write_hdf5

pytestmark = pytest.mark.peers

LENGTHS = [9, 7, 12, 8]
KEYS = ("camera", "joints")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A canonical file with a vector and an image observation, and its robomimic export."""
    folder, arrays = tmp_path_factory.mktemp("windows"), rollouts(LENGTHS)
    for name in ("observations", "next_observations"):
        joints = arrays.pop(name)
        shades = (joints * 1000).astype(np.int64) % 256
        arrays[f"{name}/joints"] = joints
        arrays[f"{name}/camera"] = np.tile(shades[:, None, None], (1, 8, 8, 1)).astype(np.uint8)
    masked = offlinekit.mask(write_hdf5(folder / "in.hdf5", arrays), name="some", episodes="1:3")
    offlinekit.save(masked, folder / "canonical.hdf5")
    offlinekit.export(folder / "canonical.hdf5", folder / "robomimic.hdf5", to="robomimic")
    return folder / "canonical.hdf5", folder / "robomimic.hdf5"


def sequence_dataset(path, keys=KEYS, **options):
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset

    modalities = {"low_dim": ["joints", "flat"], "rgb": ["camera"]}
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": modalities})
    others = ("actions", "rewards", "dones")
    return SequenceDataset(str(path), keys, others, hdf5_cache_mode="low_dim", **options)


def assert_same_steps(ours, theirs):
    for key in KEYS:
        assert_array_equal(ours["observations"][key], theirs["obs"][key], strict=True)
        assert_array_equal(ours["next_observations"][key], theirs["next_obs"][key], strict=True)
    for name in ("actions", "rewards"):
        assert_array_equal(ours[name], theirs[name], strict=True)
    assert_array_equal(ours["terminals"], theirs["dones"])


@pytest.mark.parametrize(
    ("stack", "length", "pad_stack", "pad_length"),
    list(product([1, 2, 3], [1, 2, 5], [True, False], [True, False])),
)
def test_every_window_equals_robomimics(files, stack, length, pad_stack, pad_length):
    shape = {
        "frame_stack": stack,
        "seq_length": length,
        "pad_frame_stack": pad_stack,
        "pad_seq_length": pad_length,
    }
    theirs = sequence_dataset(files[1], get_pad_mask=True, goal_mode="last", **shape)
    for path in files:
        ours = Windows(path, pad_mask=True, next_observations=True, goal=True, **shape)
        assert len(ours) == len(theirs)
        for index, window in enumerate(ours.__getitems__(range(len(ours)))):
            expected = theirs[index]
            assert_same_steps(window, expected)
            assert_array_equal(window["pad_mask"], expected["pad_mask"], strict=True)
            for key in KEYS if pad_length or length == 1 else ():
                assert_array_equal(window["goal"][key], expected["goal_obs"][key], strict=True)


def test_without_padding_robomimics_goal_is_early_and_ours_is_the_last_observation(files):
    shape = {"seq_length": 3, "pad_seq_length": False}
    theirs = sequence_dataset(files[1], goal_mode="last", **shape)
    following = theirs.get_trajectory_at_index(0)["next_obs"]["joints"]
    assert_array_equal(theirs[0]["goal_obs"]["joints"], following[-3])
    assert_array_equal(Windows(files[0], goal=True, **shape)[0]["goal"]["joints"], following[-1])


def test_masks_and_trajectories_equal_robomimics(files):
    theirs = sequence_dataset(files[1], filter_by_attribute="some")
    ours = Windows(files[0], mask="some", next_observations=True)
    assert (len(ours), ours.episodes) == (len(theirs), theirs.n_demos) == (19, 2)
    for index in range(2):
        assert_same_steps(ours.trajectory(index), theirs.get_trajectory_at_index(index))


def test_normalized_flat_observations_equal_robomimics(flat, tmp_path):
    path = flat(rollouts(LENGTHS))
    offlinekit.export(path, tmp_path / "robomimic.hdf5", to="robomimic")
    theirs = sequence_dataset(tmp_path / "robomimic.hdf5", ["flat"], hdf5_normalize_obs=True)
    ours = Windows(offlinekit.normalize(path, eps=1e-3))
    expected = [theirs[index]["obs"]["flat"] for index in range(len(theirs))]
    assert_allclose(ours[:]["observations"], expected, atol=1e-5)
