"""The episode protocol, and episodes that are unlike the others."""

import numpy as np
import pytest

import offlinekit
from offlinekit.dataset.manifest import Source
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.fields.meaning import Meaning
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble, episodic
from offlinekit.formats.format import ReadOptions
from tests.support.robomimic import counting_demos, write_demos


def without_rewards(path, names):
    demos = counting_demos([2, 3, 4, 5])
    for name in names:
        del demos[name]["rewards"]
    write_demos(path, demos)
    return path


@pytest.mark.warns("skipped-episodes")
def test_an_episode_that_lacks_what_most_have_is_bad(tmp_path):
    path = without_rewards(tmp_path / "in.hdf5", ["demo_1"])
    with pytest.raises(offlinekit.DataError, match="has no rewards, which other episodes have"):
        offlinekit.open(path)
    assert offlinekit.open(path, on_error="skip").lengths.tolist() == [2, 4, 5]


def test_a_field_that_most_lack_goes_only_on_request(tmp_path):
    path = without_rewards(tmp_path / "in.hdf5", ["demo_0", "demo_1", "demo_2"])
    with pytest.raises(offlinekit.DataError, match=r'drop=\["rewards"\]'):
        offlinekit.open(path, on_error="skip")
    assert offlinekit.open(path, drop=["rewards"]).episodes == 4


def test_infos_of_both_lengths_are_read_after_each_step(tmp_path, caplog):
    for number, first in enumerate((1, 0)):
        arrays = {"observations": np.zeros((5, 2)), "actions": np.zeros(4)}
        np.savez(tmp_path / f"{number}.npz", **arrays, t=np.arange(first, 5))
    dataset = offlinekit.open(tmp_path)
    assert dataset["infos/t"][:].tolist() == [1, 2, 3, 4] * 2
    assert dataset["infos/t"].description.timing == "after" and "infos/t" not in dataset.finals
    assert not caplog.text


def test_an_info_that_lacks_its_last_row_where_the_observations_do_is_not_moved(tmp_path):
    for number, rows in enumerate((4, 5)):
        np.savez(tmp_path / f"{number}.npz", obs=np.zeros(rows), acts=np.zeros(4), t=range(rows))
    dataset = offlinekit.open(tmp_path)
    assert dataset["infos/t"][:].tolist() == [0, 1, 2, 3] * 2
    assert dataset.has_final(["infos/t"]).tolist() == [False, True]


class Listed(Episodes):
    """Episodes given as the arguments of `ArrayEpisode`. None stands for a damaged one."""

    def __init__(self, *episodes):
        super().__init__("log", [f"run{number}" for number in range(len(episodes))])
        self.episodes = episodes

    def open(self, index):
        if self.episodes[index] is None:
            raise offlinekit.DataError(f"{self.place(index)} is damaged.")
        return ArrayEpisode(*self.episodes[index])


def assembled(*episodes, **options):
    return assemble(Listed(*episodes), Source("log", "mine"), ReadOptions(**options))


def episode(steps=2, first=0, **others):
    arrays = {"observations/x": first + np.arange(steps + 1), "actions": np.ones(steps)}
    return (arrays | {name.replace("__", "/"): array for name, array in others.items()},)


def camera(rows, side=8):
    return np.zeros((rows, side, side, 3), np.uint8)


def test_a_format_needs_only_open():
    dataset = assembled(
        (*episode(2), {"success": 1, "robot": "left"}),
        (*episode(3, 10, terminals=[0, 0, 1]), {"success": 0, "robot": "right"}),
    )
    arrays = offlinekit.load(dataset)
    assert arrays["observations/x"].tolist() == [0, 1, 10, 11, 12]
    assert arrays["next_observations/x"].tolist() == [1, 2, 11, 12, 13]
    assert arrays["terminals"].tolist() == [0, 0, 0, 0, 1]
    assert arrays["timeouts"].tolist() == [0, 1, 0, 0, 0]
    assert dataset.columns["name"].tolist() == ["run0", "run1"]
    assert dataset.columns["success"].tolist() == [True, False]
    assert dataset.columns["attrs/robot"].tolist() == ["left", "right"]


def test_a_timeout_inside_an_episode_is_cleared_only_where_it_is_no_reset():
    level = {"observations": np.zeros(4), "actions": np.zeros(4)}
    for arrays in (level | {"timeouts": [0, 0, 1, 1]}, episode(4, timeouts=[0, 1, 0, 0])[0]):
        assert assembled((arrays,))["timeouts"][:].tolist() == [0, 0, 0, 1]
    with pytest.raises(offlinekit.DataError, match="run1 has a timeout at step 1"):
        assembled((level,), (level | {"timeouts": [0, 1, 0, 1]},))


def test_an_array_outside_the_known_names_is_refused():
    with pytest.raises(offlinekit.DataError, match="Call it infos/cost"):
        assembled(episode(cost=[1, 2]))


def test_fields_keep_their_descriptions_and_infos_with_a_reset_row_are_from_before():
    pose = views.described(ArrayField(np.zeros((2, 2))), names=["x", "y"], units="m")
    dataset = assembled(*[episode(infos__pose=pose, infos__t=[0, 1, 2])] * 2)
    assert dataset["infos/pose"].description == Meaning(names=("x", "y"), units="m")
    assert dataset["infos/t"].description.timing == "before"


@pytest.mark.parametrize("odd", [{}, {"observations__cam": camera(0)}])
def test_an_episode_without_a_camera_does_not_cost_the_others_theirs(odd):
    episodes = [episode(observations__cam=camera(3)) for _ in range(3)]
    episodes[1] = episode(**odd)
    with pytest.raises(offlinekit.DataError, match=r"(?s)run1 has no observations/cam.*2 of the 3"):
        assembled(*episodes)
    skipping = assembled(*episodes, on_error="skip")
    assert skipping.columns["name"].tolist() == ["run0", "run2"] and "observations/cam" in skipping
    assert assembled(*episodes, drop=["observations/cam"]).episodes == 3


def test_a_camera_of_another_size_makes_its_episode_bad():
    episodes = [episode(infos__cam=camera(2, side)) for side in (8, 9, 8)]
    with pytest.raises(offlinekit.DataError, match=r"run1 has infos/cam of shape \(9, 9, 3\)"):
        assembled(*episodes)
    assert assembled(*episodes, on_error="skip")["infos/cam"].shape == (4, 8, 8, 3)


def test_cameras_that_would_cost_most_episodes_go_only_on_request():
    names = [f"observations__{name}" for name in "abc"]
    episodes = [episode(**{n: camera(3) for n in names if n != lacking}) for lacking in names]
    with pytest.raises(offlinekit.DataError, match="run1 has none"):
        assembled(*episodes, on_error="skip")
    dataset = assembled(*episodes, drop=["observations/[abc]"])
    assert dataset.episodes == 3 and dataset.paths("observations") == ["observations/x"]


def test_an_empty_array_is_an_absent_field(caplog):
    dataset = assembled(*[episode(rewards=[], terminals=[], infos__depth=np.zeros((0, 4)))] * 2)
    assert list(dataset.fields) == ["observations/x", "actions", "terminals", "timeouts"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("sound", "advice"),
    [
        ([0, 1, 0, 1], "Also bad: run2.\nUse on_error=.skip. to leave .* keeps 2 of the 4"),
        ([0, 0, 1, 0], "Most episodes are bad: on_error=.skip. would keep only 1 of the 4"),
        ([0] * 600 + [1], "would keep only 1 of the 601"),
        ([0] + [1] * 600, "keeps 511 of the first 512"),
    ],
)
def test_the_advice_to_skip_says_what_would_remain(sound, advice):
    with pytest.raises(offlinekit.DataError, match=f"(?s)^log: run0 is damaged.*{advice}"):
        assembled(*(episode() if is_sound else None for is_sound in sound))


@pytest.mark.parametrize("count", [1, 3])
def test_skipping_is_not_advised_if_nothing_would_remain(count):
    with pytest.raises(offlinekit.DataError, match="run0 is damaged") as raised:
        assembled(*[None] * count)
    assert "skip" not in str(raised.value)


def test_rows_are_the_same_in_any_order_whether_or_not_the_scan_kept_them(monkeypatch):
    episodes = [episode(steps, 10 * steps) for steps in (3, 1, 2)]
    kept = assembled(*episodes)
    monkeypatch.setattr(episodic, "_KEPT_BYTES", 0)
    for dataset in (kept, assembled(*episodes)):
        assert dataset["observations/x"][[5, 0, 3, 0, 2]].tolist() == [21, 30, 10, 30, 32]
        assert dataset.finals["observations/x"].values[[2, 0]].tolist() == [22, 33]
        assert dataset["observations/x"].stamp(1, 4) == kept["observations/x"].stamp(1, 4)
        assert dataset["observations/x"].stamp(0, 2) != kept["observations/x"].stamp(1, 3)


def test_bytes_stay_bytes_in_an_episode_where_they_look_like_text():
    dataset = assembled(episode(infos__can=[b"a", b"b"]), episode(infos__can=[b"\xff", b"c"]))
    assert dataset["infos/can"][:].tolist() == [b"a", b"b", b"\xff", b"c"]
