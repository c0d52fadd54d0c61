"""robomimic's own dataset class loads our exports with equal values."""

import numpy as np
import pytest

import offlinekit
from tests.support import robomimic
from tests.support.data import rollouts

pytestmark = pytest.mark.peers


def samples(path, low_dim, rgb=(), keys=("actions", "rewards", "dones"), **options):
    """Return all that a SequenceDataset of single steps gives, by key."""
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset

    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": low_dim, "rgb": list(rgb)}})
    dataset = SequenceDataset(str(path), [*low_dim, *rgb], keys, **options)
    items = [dataset[index] for index in range(len(dataset))]
    found = {key: np.concatenate([item[key] for item in items]) for key in keys}
    for group in ("obs", "next_obs"):
        for key in (*low_dim, *rgb):
            found[f"{group}/{key}"] = np.concatenate([item[group][key] for item in items])
    return found


@pytest.mark.parametrize("cache", [None, "low_dim", "all"])
def test_a_filter_key_gives_the_rows_of_its_mask(tmp_path, flat, cache):
    arrays = rollouts([4, 3, *[2] * 10])
    dataset = offlinekit.mask(flat(arrays), name="train", episodes="1:12")
    offlinekit.export(dataset, tmp_path / "out.hdf5", to="robomimic")
    found = samples(
        tmp_path / "out.hdf5", ["flat"], filter_by_attribute="train", hdf5_cache_mode=cache
    )
    for theirs, ours in {
        "obs/flat": "observations",
        "next_obs/flat": "next_observations",
        "actions": "actions",
        "rewards": "rewards",
        "dones": "terminals",
    }.items():
        np.testing.assert_array_equal(found[theirs], arrays[ours][4:])


def test_a_round_trip_loads_as_the_original(tmp_path):
    demos, masks = robomimic.counting_demos([3, 2, 4], images=True), {"valid": ["demo_2", "demo_0"]}
    source = robomimic.write_demos(tmp_path / "in.hdf5", demos, masks)
    offlinekit.convert(source, tmp_path / "canonical.hdf5")
    offlinekit.export(tmp_path / "canonical.hdf5", tmp_path / "out.hdf5", to="robomimic")
    before, after = (
        samples(path, ["eef_pos", "gripper"], ["camera_image"], filter_by_attribute="valid")
        for path in (source, tmp_path / "out.hdf5")
    )
    assert len(after["actions"]) == 7
    np.testing.assert_equal(after, before)


def test_the_real_droid_episode_loads_from_the_cache(tmp_path, real):
    path, gripper = tmp_path / "out.hdf5", "robot_state_gripper_position"
    dataset = offlinekit.open(real / "droid", keep=["observations", "actions/*_velocity"])
    joined = offlinekit.edit(dataset, join={"actions": ",".join(dataset.paths("actions"))})
    offlinekit.export(joined, path, to="robomimic")
    found = samples(path, [gripper], keys=["actions"], hdf5_cache_mode="all")
    # robomimic casts to float32.
    expected = dataset["observations/robot_state/gripper_position"][:].astype(np.float32)
    np.testing.assert_array_equal(found[f"obs/{gripper}"][:, 0].astype(np.float32), expected)
    commands = np.column_stack([dataset[path][:] for path in dataset.paths("actions")])
    assert commands.shape == (226, 6 + 1 + 7)
    np.testing.assert_array_equal(found["actions"], commands.astype(np.float32))
