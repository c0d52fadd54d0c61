import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import edit, normalize
from offlinekit.training import Normalizer
from tests.support.meanings import with_spaces

CHOICES = np.arange(18)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (edit, {"clip": "actions=0.99999"}),
        (edit, {"scale": "actions=0.5"}),
        (normalize, {"field": "actions=min-max"}),
        (normalize, {"field": ["observations", "actions"]}),
    ],
)
@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (CHOICES, None),
        (CHOICES[:, None].astype(np.uint8), None),
        (CHOICES.astype(np.float32), {"type": "Discrete", "n": 18}),
        (np.stack([CHOICES, CHOICES % 2], 1), {"type": "MultiDiscrete", "nvec": [18, 2]}),
    ],
)
def test_choices_are_left_alone(episodes, caplog, stage, options, actions, space):
    dataset = with_spaces(episodes([18], actions=actions), {"actions": space} if space else {})
    result = stage(dataset, **options)
    assert result["actions"] is dataset["actions"] and not caplog.text
    assert result.spaces.get("actions") == space


def test_only_the_continuous_member_of_a_group_is_clipped(episodes):
    dataset = episodes([2], actions=None, **{"actions/tool": [0, 3], "actions/move": [0.0, 3]})
    joined = edit(edit(dataset, clip="actions=0.5"), join="actions=actions/*")
    assert joined["actions"][:].tolist() == [[0, 0], [0.5, 3]]


def test_choices_stay_choices_through_a_join_and_a_slice(episodes):
    dataset = episodes([2], actions=None, **{"actions/a": [0, 3], "actions/b": [[1, 0], [2, 1]]})
    spaces = {
        "actions/a": {"type": "Discrete", "n": 4},
        "actions/b": {"type": "MultiDiscrete", "nvec": [2, 5], "start": [1, 0]},
    }
    result = edit(edit(with_spaces(dataset, spaces), join="actions"), slice="actions=1,0")
    expected = {"type": "MultiDiscrete", "nvec": [2, 4], "start": [1, 0]}
    assert result.spaces["actions"] == expected


def test_a_cast_says_that_they_are_amounts(episodes):
    dataset = with_spaces(episodes([2], actions=[0, 2]), {"actions": {"type": "Discrete", "n": 3}})
    result = normalize(edit(dataset, cast="actions=float32"), field="actions")
    assert result["actions"][:].tolist() == [-1, 1]


@pytest.mark.warns("discrete-actions-renumbered")
def test_a_whole_shift_renumbers_them_and_a_whole_clip_is_warned_of(episodes, caplog):
    shifted = edit(episodes([2], actions=[1, 3]), shift="actions=-1")
    assert shifted["actions"][:].tolist() == [0, 2] and not caplog.text
    assert_array_equal(Normalizer.from_file(shifted).action([0, 2]), np.array([1, 3]), strict=True)
    edit(episodes([2], actions=[1, 3]), clip="actions=1")
    assert "makes other choices of its values" in caplog.text


def test_integer_amounts_come_back_as_integers(episodes, tmp_path):
    ticks = np.stack([CHOICES, 7 * CHOICES + 2], axis=1).astype(np.int16)
    normalized = normalize(episodes([18], actions=ticks), field="actions")
    offlinekit.save(edit(normalized, scale="actions=3"), path := tmp_path / "out.hdf5")
    stored = offlinekit.load(path)["actions"]
    assert_array_equal(Normalizer.from_file(path).action(stored), ticks, strict=True)
    assert_array_equal(normalize(path, inverse=True)["actions"][:], ticks, strict=True)
