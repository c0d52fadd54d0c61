"""Episodes that are unlike the others, in a source that stores each apart."""

import numpy as np
import pytest

import offlinekit
from tests.support.robomimic import counting_demos, write_demos


def without_rewards(path, names):
    demos = counting_demos([2, 3, 4, 5])
    for name in names:
        del demos[name]["rewards"]
    write_demos(path, demos)
    return path


def test_an_episode_that_lacks_what_most_have_is_bad(tmp_path):
    path = without_rewards(tmp_path / "in.hdf5", ["demo_1"])
    with pytest.raises(offlinekit.DataError, match="has no rewards, which other episodes have"):
        offlinekit.open(path)
    assert offlinekit.open(path, on_error="skip").lengths.tolist() == [2, 4, 5]


def test_a_field_that_most_lack_goes_and_the_episodes_stay(tmp_path, caplog):
    path = without_rewards(tmp_path / "in.hdf5", ["demo_0", "demo_1", "demo_2"])
    dataset = offlinekit.open(path, on_error="skip")
    assert dataset.episodes == 4 and "rewards" not in dataset and "left out rewards" in caplog.text


def test_infos_of_both_lengths_are_warned_of(tmp_path, caplog):
    for number, rows in enumerate((4, 5)):
        arrays = {
            "observations": np.zeros((5, 2)),
            "actions": np.zeros(4),
            "infos/t": np.arange(rows),
        }
        np.savez(tmp_path / f"{number}.npz", **arrays)
    assert offlinekit.open(tmp_path).has_final(["infos/t"]).tolist() == [False, True]
    assert "infos/t has T+1 rows in some episodes and T in others" in caplog.text
