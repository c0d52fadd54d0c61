import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError
from tests.support.inputs import EPISODES, write_imitation


def call(name, *parts):
    return {"py/reduce": [{"py/function": name}, *({"py/tuple": part} for part in parts)]}


# As jsonpickle writes np.float32(3) and np.array([0, 1], "f4"), which names the first's dtype.
FLOAT32 = call("numpy.dtype", ["f4", False, True], [3, "<", None, None, None, -1, -1, 0])
SCALAR = call("numpy._core.multiarray.scalar", [FLOAT32, {"py/b64": "AABAQA=="}])
VECTOR = call(
    "numpy._core.multiarray._reconstruct",
    [{"py/type": "numpy.ndarray"}, {"py/tuple": [0]}, {"py/b64": "Yg=="}],
    [1, {"py/tuple": [2]}, {"py/id": 2}, False, {"py/b64": "AAAAAAAAgD8="}],
)


def ends_of(dataset):
    return [np.flatnonzero(dataset[flag][:]).tolist() for flag in ("terminals", "timeouts")]


def test_trajectories_come_in_order_with_their_final_observations(tmp_path, caplog):
    folder = write_imitation(tmp_path / "demos")
    loaded = offlinekit.load(folder)
    for name in ("observations", "next_observations", "actions", "rewards"):
        assert_array_equal(loaded[name], np.concatenate([steps[name] for steps in EPISODES]))
    assert ends_of(offlinekit.open(folder)) == [[4, 9], [14]]
    assert ends_of(offlinekit.open(folder, map={"timeouts": "terminal"})) == [[], [4, 9, 14]]
    assert "WARNING" not in caplog.text


def test_a_time_limit_in_the_infos_is_no_terminal(tmp_path):
    folder = write_imitation(tmp_path / "demos", ["{}", '{"TimeLimit.truncated": true}', "{}"])
    assert ends_of(offlinekit.open(folder)) == [[4], [9, 14]]


@pytest.mark.warns("left-out-extra")
def test_infos_are_decoded_and_nothing_is_run(tmp_path, caplog):
    info = {
        "speed": SCALAR,
        "goal": VECTOR,
        "mode": "walk",
        "made": call("os.mkdir", [str(tmp_path / "made")]),
        "late": {"py/id": 9},
    }
    dataset = offlinekit.open(write_imitation(tmp_path / "demos", [json.dumps(info)] * 3))
    infos = {path: dataset[path][14] for path in dataset.paths("infos")}
    np.testing.assert_equal(infos, {"infos/speed": 3, "infos/goal": [0, 1], "infos/mode": "walk"})
    assert "left out infos/made" in caplog.text
    assert not (tmp_path / "made").exists()


def test_one_split_is_read_and_several_are_named(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    write_imitation(tmp_path / "train")
    assert offlinekit.open(tmp_path).steps == 15
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(DataError, match="holds the splits test, train"):
        offlinekit.open(tmp_path)
