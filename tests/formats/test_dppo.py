import numpy as np
import pytest

import offlinekit
from tests.support.data import rollouts


def exported(dataset, tmp_path, **options):
    offlinekit.export(dataset, tmp_path / "out.npz", to="dppo", **options)
    return dict(np.load(tmp_path / "out.npz"))


def test_the_bounds_scale_live_values_as_dppo_does(flat, tmp_path):
    raw = rollouts([4, 1, 7])
    scaled = offlinekit.normalize(
        flat(raw), field={"observations": "min-max", "actions": "min-max"}
    )
    arrays = exported(scaled, tmp_path)
    assert arrays["traj_lengths"].tolist() == [4, 1, 7]
    np.testing.assert_array_equal(arrays["terminals"], raw["terminals"])
    for name, ours, prefix in (("states", "observations", "obs"), ("actions", "actions", "action")):
        low, high = arrays[f"{prefix}_min"], arrays[f"{prefix}_max"]
        np.testing.assert_allclose(
            arrays[name], 2 * (raw[ours] - low) / (high - low) - 1, atol=1e-6
        )
        np.testing.assert_allclose(low, raw[ours].min(0), atol=1e-5)


def robot(**cameras):
    observed = {"arm": np.ones((2, 3)), "grip": np.zeros((2, 1)), **cameras}
    return offlinekit.from_episodes([{"observations": observed, "actions": np.ones((2, 2))}])


def test_cameras_are_stacked_on_their_channels_and_the_state_is_chosen(tmp_path):
    top, wrist = np.random.default_rng(0).integers(0, 255, (2, 2, 8, 12, 3), np.uint8)
    dataset = robot(top=top, wrist=wrist)
    with pytest.raises(offlinekit.DataError, match="could be made of any of"):
        exported(dataset, tmp_path)
    images = exported(dataset, tmp_path, field={"states": "observations/arm"})["images"]
    np.testing.assert_array_equal(images, np.concatenate([top, wrist], 3).transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(
        offlinekit.open(tmp_path / "out.npz")["observations/wrist"][:], wrist
    )


def test_cameras_of_two_sizes_are_refused(tmp_path):
    dataset = robot(top=np.zeros((2, 8, 8, 3), np.uint8), wrist=np.zeros((2, 8, 12, 3), np.uint8))
    with pytest.raises(offlinekit.DataError, match="differ in size"):
        exported(dataset, tmp_path, field={"states": "observations/arm"})


def test_a_copy_with_no_record_has_the_same_episodes(flat, tmp_path):
    np.savez(tmp_path / "copy.npz", **exported(flat(rollouts([4, 1, 7, 2])), tmp_path))
    assert offlinekit.open(tmp_path / "copy.npz").lengths.tolist() == [4, 1, 7, 2]
