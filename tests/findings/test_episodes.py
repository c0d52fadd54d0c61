"""Faults planted in real robot data are found, each in its episode, and nothing else is."""

import base64
import csv
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest

import offlinekit
from offlinekit import DataError
from tests.support.data import rollouts

av = pytest.importorskip("av")
parquet = pytest.importorskip("pyarrow.parquet")

# The sound recordings have these.
USUAL = ["constant-column", "unflagged-tail", "time-limit-terminal", "no-reset"]


def recording(folder, count):
    episodes = []
    for path in sorted(folder.glob("data/*/*.parquet"))[:count]:
        table = parquet.read_table(path)
        columns = {"observations/state": "observation.state", "actions": "action"}
        episode = {ours: np.float32(table[theirs].to_pylist()) for ours, theirs in columns.items()}
        episodes.append(episode | {"infos/timestamp": np.array(table["timestamp"].to_pylist())})
    return episodes


def flagged(data):
    findings = offlinekit.check(data, ignore=[*USUAL, "state-jump"])["findings"]
    return {(each["code"], episode) for each in findings for episode in each["episodes"]}


def shifted(values, steps):
    return values[(np.arange(len(values)) - steps).clip(0, len(values) - 1)]


def test_faults_in_the_numbers_of_a_humanoids_demonstrations(real):
    episodes = recording(real / "lerobot/v21-g1", 20)
    episodes[1]["observations/state"][100:160] = episodes[1]["observations/state"][100]
    episodes[3]["actions"][:] = 0
    episodes[5]["observations/state"][77, 4] += 1
    episodes[6]["actions"][-1, 0] -= 2
    episodes[8]["infos/timestamp"][200:] += 1 / 30
    episodes[10] = {path: values[:25] for path, values in episodes[10].items()}
    episodes[12]["actions"] = shifted(episodes[12]["actions"], 5)
    episodes[14]["actions"] = shifted(episodes[14]["actions"], -3)
    episodes[16]["actions"][9, 0] = episodes[17]["actions"][0, 1] = np.nan
    planted = {
        "frozen-values": (1, 3),
        "spike": (5, 6),
        "time-gap": (8,),
        "short-episode": (10,),
        "action-lag": (12, 14),
        "not-finite": (16, 17),
    }
    expected = {(code, episode) for code, numbers in planted.items() for episode in numbers}
    dataset = offlinekit.from_episodes(episodes)
    assert flagged(dataset) == flagged(offlinekit.normalize(dataset)) == expected

    messages = " ".join(each["message"] for each in offlinekit.check(dataset)["findings"])
    for text in ("actions is all zeros", "starting at step 100", "5 steps late", "at step 77"):
        assert text in messages
    is_clean = offlinekit.clean(dataset, ignore="time-gap").episode_masks["clean"]
    assert np.flatnonzero(~is_clean).tolist() == [1, 3, 5, 6, 10, 12, 14, 16, 17]


def test_wild_values_a_dead_joint_and_a_stopped_clock(real):
    episodes = recording(real / "lerobot/v21-g1", 20)
    episodes[1]["observations/state"][100:106, 0] = 999
    episodes[3]["observations/state"][[50, 52], 0] = 999
    episodes[5]["observations/state"][50:52, 0] = 999, 500
    episodes[7]["observations/state"][60:, 3] = episodes[7]["observations/state"][60, 3] + 1e-3
    episodes[9]["infos/timestamp"][200:] = episodes[9]["infos/timestamp"][200]
    # A joint that only one episode uses is no fault.
    for number, episode in enumerate(episodes):
        noise = np.random.default_rng(number).normal(0, 1e-4, len(episode["actions"]))
        episode["observations/state"][:, -1] = noise
    episodes[11]["observations/state"][50:, -1] += 0.5
    episodes[11]["observations/state"][51:, -1] += 0.5
    expected = {("spike", 1), ("spike", 3), ("spike", 5), ("frozen-values", 7), ("time-gap", 9)}
    dataset = offlinekit.from_episodes(episodes)
    assert flagged(dataset) == expected
    told = str(offlinekit.check(dataset))
    assert re.search(r"stuck column in episode 7.*?: column 3, .*? starting at step 60\.", told)


def test_a_spike_does_not_make_other_episodes_lag(real):
    dataset = offlinekit.open(real / "pickles/tianshou-pendulum.pkl", limit=20)
    episodes = [{p: e[p] for p in ("observations", "actions")} for e in dataset.iter_episodes()]
    episodes[19]["observations"][100, 2] = 1e4
    assert flagged(offlinekit.from_episodes(episodes)) == {("spike", 19)}


@pytest.mark.parametrize("seed", range(8))
def test_unrelated_numbers_do_not_lag_though_a_model_of_many_columns_fits_them(seed):
    rng = np.random.default_rng(seed)
    arrays = {"observations": rng.normal(size=(480, 20)), "actions": rng.normal(size=(480, 2))}
    assert flagged(offlinekit.from_arrays(arrays, [80] * 6)) == set()


def test_short_pieces_of_sound_episodes_have_no_spikes(real):
    pieces = offlinekit.select(real / "minari/D4RL/door/human-v2", sample_steps="50%")
    assert flagged(pieces) == set()


def test_actions_that_lead_among_few_episodes(real):
    episodes = recording(real / "lerobot/v20-groot-picknplace", 5)
    episodes[2]["actions"] = shifted(episodes[2]["actions"], -10)
    assert flagged(offlinekit.from_episodes(episodes)) == {("action-lag", 2)}


@pytest.fixture(scope="module")
def filmed(real):
    """The first 200 steps of five episodes, with their camera at 64 pixels."""
    folder = real / "lerobot/v20-groot-picknplace"
    episodes = [{k: v[:200] for k, v in episode.items()} for episode in recording(folder, 5)]
    for episode, path in zip(episodes, sorted(folder.glob("videos/*/*/*.mp4")), strict=True):
        with av.open(path) as video:
            frames = zip(range(200), video.decode(video=0), strict=False)
            small = [f.to_ndarray(width=64, height=64, format="rgb24") for _, f in frames]
        episode["observations/camera"] = np.array(small)
    return episodes


def with_bad_cameras(filmed):
    episodes = [{path: values.copy() for path, values in each.items()} for each in filmed]
    episodes[1]["observations/camera"][:] = np.random.default_rng(0).integers(4, size=(64, 64, 3))
    episodes[3]["observations/camera"][80:140] = episodes[3]["observations/camera"][80]
    return offlinekit.from_episodes(episodes)


@pytest.mark.parametrize("codec", ["pixels", "h264"])
def test_black_and_frozen_cameras_also_after_lossy_encoding(filmed, tmp_path, codec):
    offlinekit.save(with_bad_cameras(filmed), tmp_path / "demos.hdf5", image_codec=codec)
    assert flagged(tmp_path / "demos.hdf5") == {("black-camera", 1), ("frozen-camera", 3)}


def test_a_robot_at_rest_is_no_frozen_camera(filmed):
    episodes = list(filmed)
    resting = np.r_[:80, [80] * 60, 80:140]
    episodes[2] = {path: values[resting] for path, values in filmed[2].items()}
    assert ("frozen-camera", 2) not in flagged(offlinekit.from_episodes(episodes))


def test_the_report_shows_flagged_episodes_and_those_asked_for(filmed, tmp_path):
    offlinekit.report(with_bad_cameras(filmed), tmp_path / "page.html", episodes=[3])
    page = (tmp_path / "page.html").read_text("utf-8")
    assert re.findall("<h2>(.*?)</h2>", page)[2:4] == ["Flagged episodes", "Episodes"]
    assert re.findall(r"<h3>Episode (\d).*?warning\">(.*?)<", page) == [
        ("1", "black-camera"),
        ("3", "frozen-camera"),
    ]
    assert '<code class="warning">step 80</code>' in page
    (clip,) = re.findall(r'<video src="data:video/mp4;base64,(.*?)"', page)
    with av.open(io.BytesIO(base64.b64decode(clip))) as video:
        assert sum(1 for _ in video.decode(video=0)) == 200


@pytest.mark.parametrize(
    "name",
    ["pickles/imitation-pendulum.pkl", "maniskill/trajectory.h5", "npz/imitation-cartpole.npz"],
)
def test_sound_recordings_are_quiet(real, name):
    assert offlinekit.check(real / name, ignore=USUAL)["findings"] == []


def test_all_of_the_humanoids_demonstrations_are_quiet(real):
    assert flagged(offlinekit.from_episodes(recording(real / "lerobot/v21-g1", 100))) == set()


def limited(path, limit):
    dataset = offlinekit.open(path)
    source = replace(dataset.manifest.sources[0], step_limit=limit, format="minari")
    return replace(dataset, manifest=replace(dataset.manifest, sources=(source,)))


def test_episodes_over_the_stated_limit(flat):
    assert flagged(limited(flat(rollouts([20, 20, 21, 40])), 20)) == {("over-limit", 3)}
    for lengths, codes in (([20, 20], ["over-limit"]), ([20, 25], [])):
        dataset = limited(flat(rollouts(lengths)), 10)
        assert [f["code"] for f in offlinekit.check(dataset, ignore=USUAL)["findings"]] == codes
        assert offlinekit.info(dataset)["over_limit"] == 2


def test_an_early_fall_is_no_short_episode(flat):
    lengths = [100, 100, 9, 100, 100]
    assert flagged(flat(rollouts(lengths, np.array(lengths) == 9))) == set()
    assert flagged(flat(rollouts(lengths, [False] * 5))) == {("short-episode", 2)}


def test_observations_that_are_only_text(flat):
    paths = np.array([f"frames/{row}.png" for row in range(9)], object)
    arrays = rollouts([4, 5], next_observations=False) | {"observations": paths}
    assert [f["code"] for f in offlinekit.check(flat(arrays))["findings"]] == ["text-observations"]


def test_clean_refuses_to_make_an_empty_mask(flat):
    arrays = rollouts([4, 5])
    arrays["rewards"][[0, 8]] = np.nan
    with pytest.raises(DataError, match="no episode is clean; they have not-finite"):
        offlinekit.clean(flat(arrays))


def test_the_table_of_episodes_as_text_json_and_csv(run, flat):
    arrays = rollouts([4, 5])
    arrays["rewards"][:], arrays["actions"][8] = 1, np.nan
    dataset = offlinekit.open(flat(arrays))
    texts = {"language": ["=SUM(A1)", "pour, then wipe"], "name": ["a.h5", "b.h5"]}
    columns = {name: np.array(each, object) for name, each in texts.items()}
    columns["success"] = np.array([True, False])
    offlinekit.save(replace(dataset, columns=dataset.columns | columns), "demos.hdf5")

    rows = json.loads(run("info", "demos.hdf5", "--episodes", "--json").stdout)
    assert list(rows[1].values()) == [1, "b.h5", 5, 5.0, False, "pour, then wipe", ["not-finite"]]
    printed = run("info", "demos.hdf5", "--episodes", "--csv").stdout
    assert [row["instruction"] for row in csv.DictReader(io.StringIO(printed))] == [
        "'=SUM(A1)",
        "pour, then wipe",
    ]
    last = run("info", "demos.hdf5", "--episodes").stdout.splitlines()[-1]
    assert re.split(" {2,}", last.strip()) == [
        "1",
        "b.h5",
        "5",
        "5",
        "no",
        "pour, then wipe",
        "not-finite",
    ]
    assert "1 of 2 succeed" in run("info", "demos.hdf5").stdout.splitlines()[0]
    (finding,) = offlinekit.check("demos.hdf5")["findings"]
    assert (finding["files"], "episode 1 (b.h5)" in finding["message"]) == (["b.h5"], True)


def test_info_folds_many_infos(run, real):
    printed = run("info", real / "droid").stdout
    assert re.search(r"infos/timestamp/\* +22 fields", printed)
    assert "robot_timestamp_nanos" not in printed


def recorded_apart(states):
    """Episodes that their source states, with no value after the last step."""
    episodes = [{"observations": each, "actions": np.cos(each[:, :1])} for each in states]
    return offlinekit.from_episodes(episodes)


def reaching(rng, steps=60):
    return np.cumsum(rng.normal(0.01, 0.003, (steps, 4)), axis=0) + rng.normal(0.4, 0.02, 4)


def found_in(dataset):
    return {each["code"]: each["episodes"] for each in offlinekit.check(dataset)["findings"]}


@pytest.mark.parametrize("stale", ["zero", "last"])
def test_a_first_observation_that_is_stale_in_every_episode(stale):
    rng = np.random.default_rng(0)
    states = [reaching(rng) for _ in range(8)]
    assert "stale-first-observation" not in found_in(recorded_apart(states))
    for earlier, state in zip([states[0][:1], *states], states, strict=False):
        state[0] = 0 if stale == "zero" else earlier[-1]
    dataset = recorded_apart(states)
    assert found_in(dataset)["stale-first-observation"] == list(range(8))
    assert "stale-first-observation" not in found_in(
        offlinekit.select(dataset, where_step="step > 0")
    )


def test_in_stated_episodes_only_a_jump_back_to_the_start_is_found_and_none_is_rejected():
    rng = np.random.default_rng(0)
    states = [reaching(rng) for _ in range(6)]
    states[1][30:] += 2
    states[4] = np.concatenate([states[4], reaching(rng)])
    dataset = recorded_apart(states)
    assert found_in(dataset)["state-jump"] == [4]
    assert offlinekit.clean(dataset, ignore=["spike"]).episode_masks["clean"].all()


@pytest.mark.warns("wrong-total")
def test_good_demonstrations_are_clean(real):
    assert offlinekit.clean(real / "isaaclab/stack.hdf5").episode_masks["clean"].all()
