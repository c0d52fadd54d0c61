import numpy as np
import pytest

import offlinekit
from offlinekit import DataError

SPANS = {"training": [(100, 104), (20, 22)], "validation": [(0, 3)]}


@pytest.fixture
def folder(tmp_path):
    for side, spans in SPANS.items():
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "ep_start_end_ids.npy", spans)
        for first, last in spans:
            for step in range(first, last + 1):
                np.savez_compressed(
                    tmp_path / side / f"episode_{step:07d}.npz",
                    actions=np.full(7, -step, float),
                    rel_actions=np.full(7, step, float),
                    robot_obs=np.full(15, step, float),
                    scene_obs=np.zeros(24),
                    rgb_static=np.full((16, 16, 3), step, np.uint8),
                )
    return tmp_path


def test_runs_of_play_and_their_split(folder):
    dataset = offlinekit.open(folder)
    steps = [100, 101, 102, 103, 104, 20, 21, 22, 0, 1, 2, 3]
    assert dataset.lengths.tolist() == [5, 3, 4]
    assert dataset["actions"][:, 0].tolist() == steps
    assert dataset["infos/actions"][:, 0].tolist() == [-step for step in steps]
    assert dataset["observations/rgb_static"][:, 0, 0, 0].tolist() == steps
    assert dataset["actions"].description.form_of(0).motion == "per-step"
    assert dataset.episode_masks["valid"].tolist() == [False, False, True]
    assert not offlinekit.open(folder / "training").episode_masks


def test_the_absolute_actions_can_be_mapped(folder):
    actions = offlinekit.open(folder, map={"actions": "actions"})["actions"]
    assert actions[0, 0] == -100 and actions.description.is_angle(3)


def test_instructions_are_not_passed_over(folder):
    training = folder / "training"
    (training / "lang_annotations").mkdir()
    language = {"ann": ["open the drawer", "lift it"], "task": ["open_drawer", "lift"]}
    annotations = {"language": language, "info": {"indx": [(101, 103), (102, 104)]}}
    np.save(training / "lang_annotations/auto_lang_ann.npy", annotations)
    with pytest.raises(DataError, match=r'sequences="language".*sequences="play"'):
        offlinekit.open(training)
    windows = offlinekit.open(training, sequences="language")
    assert windows["actions"][:, 0].tolist() == [101, 102, 103, 102, 103, 104]
    assert windows.columns["language"].tolist() == language["ann"]
    assert offlinekit.open(training, sequences="play").lengths.tolist() == [5, 3]


@pytest.mark.warns("skipped-episodes")
def test_a_lost_step_makes_its_episode_bad(folder):
    (folder / "training/episode_0000021.npz").unlink()
    with pytest.raises(DataError, match=r"lacks episode_0000021\.npz"):
        offlinekit.open(folder)
    assert offlinekit.open(folder, on_error="skip").episode_masks["train"].tolist() == [True, False]
