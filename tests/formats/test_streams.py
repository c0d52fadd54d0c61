import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from offlinekit import DataError
from tests.support.bags import jpeg

TENTHS = np.arange(20) / 10


def write_table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]) + "\n")


def write_pictures(folder, names):
    folder.mkdir(parents=True)
    for index, name in enumerate(names):
        (folder / f"{name}.jpg").write_bytes(jpeg(10 * index))


def write_video(path, frames, rate):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, width=64, height=48)
        for index in range(frames):
            picture = np.full((48, 64, 3), 4 * index, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())


def reds(dataset, path, step):
    return np.rint(dataset[path][:][:, 0, 0, 0] / step)


@pytest.mark.parametrize(
    ("title", "clock"),
    [
        ("timestamp", lambda seconds: seconds),
        ("time", lambda seconds: 1_700_000_000_000 + np.rint(1000 * seconds).astype(int)),
        ("time_ms", lambda seconds: np.rint(1000 * seconds).astype(int)),
        ("stamp", lambda seconds: [f"2026-01-01T10:00:{each:06.3f}+01:00" for each in seconds]),
    ],
)
def test_tables_are_paired_by_time(tmp_path, title, clock):
    later = np.arange(5, 20) / 10
    write_table(tmp_path / "observations.csv", **{title: clock(TENTHS)}, q0=TENTHS, q1=-TENTHS)
    write_table(tmp_path / "actions.csv", **{title: clock(later)}, a0=later, a1=-later)
    dataset = offlinekit.open(tmp_path)
    assert_array_equal(dataset["observations"][:], np.c_[later, -later])
    assert_array_equal(dataset["actions"][:], dataset["observations"][:])
    assert dataset["actions"].description.names == ("a0", "a1")
    assert dataset.manifest.sources[0].fps == 10


def test_times_of_no_known_unit_are_refused(tmp_path):
    write_table(tmp_path / "observations.csv", time=[0, 33, 66], q=[1, 2, 3])
    write_table(tmp_path / "actions.csv", time=[0, 33, 66], a=[1, 2, 3])
    with pytest.raises(DataError, match=r"actions: time .* timestamp_ms"):
        offlinekit.open(tmp_path)


def test_tables_of_other_names_need_a_map(tmp_path):
    write_table(tmp_path / "joints.csv", time=TENTHS, j1=TENTHS, j2=TENTHS, volts=TENTHS)
    write_table(tmp_path / "commands.csv", time=TENTHS, j1=-TENTHS, j2=-TENTHS)
    with pytest.raises(DataError, match=r"joints +table +20 +10.0 Hz") as error:
        offlinekit.open(tmp_path)
    assert offlinekit.open(tmp_path, map=error.value.suggested)["actions"].shape == (20, 2)
    dataset = offlinekit.open(tmp_path, map={"observations": "joints.j*", "actions": "commands"})
    assert_array_equal(dataset["observations"][:], -dataset["actions"][:])


@pytest.mark.parametrize("extra", [0, 1])
def test_numbered_pictures_go_with_the_rows(tmp_path, extra):
    for name, rows in {"episode_2": 11, "episode_10": 3}.items():
        steps = np.arange(rows)
        write_table(
            tmp_path / name / "log.csv", obs_0=steps, obs_1=steps, action=-steps, done=0 * steps
        )
        write_pictures(tmp_path / name / "wrist", range(rows + extra))
    dataset = offlinekit.open(tmp_path)
    assert_array_equal(reds(dataset, "observations/wrist", 10), [*range(11), *range(3)])
    assert_array_equal(dataset["observations/state"][:][:, 0], [*range(11), *range(3)])
    assert dataset.manifest.sources[0].fps is None


def test_pictures_that_do_not_match_the_rows_are_refused(tmp_path):
    write_table(tmp_path / "log.csv", obs=TENTHS, action=TENTHS)
    write_pictures(tmp_path / "wrist", range(12))
    with pytest.raises(DataError, match="log has 20, wrist has 12"):
        offlinekit.open(tmp_path)
    assert offlinekit.open(tmp_path, drop="observations/wrist").steps == 20


def test_stamped_pictures_set_the_steps(tmp_path):
    times = 1_700_000_000 + np.arange(128) / 64
    np.savez(tmp_path / "robot.npz", timestamp=times, qpos=np.arange(128), action=np.arange(128))
    write_pictures(tmp_path / "wrist", [f"{time:.6f}" for time in times[::16]])
    dataset = offlinekit.open(tmp_path)
    assert_array_equal(dataset["actions"][:], range(0, 128, 16))
    assert_array_equal(reds(dataset, "observations/wrist", 10), range(8))
    assert dataset.manifest.sources[0].fps == 4


def test_a_video_goes_by_its_own_times(tmp_path):
    for name in ("episode_0", "episode_1"):
        write_table(tmp_path / f"{name}.csv", time=TENTHS, obs=TENTHS, action=TENTHS)
        write_video(tmp_path / f"{name}_top.mp4", 60, 30)
    dataset = offlinekit.open(tmp_path, clock="actions")
    assert_allclose(reds(dataset, "observations/top", 4), np.tile(range(0, 60, 3), 2), atol=1)


def test_a_video_goes_by_a_table_of_its_times(tmp_path):
    write_table(tmp_path / "log.csv", time=500 + TENTHS, obs=TENTHS, action=TENTHS)
    write_video(tmp_path / "top.mp4", 5, 30)
    with pytest.raises(DataError, match=r"top_timestamps\.csv"):
        offlinekit.open(tmp_path)
    write_table(tmp_path / "top_timestamps.csv", time=500 + TENTHS[10::2])
    assert_array_equal(offlinekit.open(tmp_path)["actions"][:], TENTHS[10::2])


def test_rewards_count_once_and_a_terminal_ends_the_episode(tmp_path):
    write_table(tmp_path / "obs.csv", time=TENTHS, x=TENTHS)
    write_table(tmp_path / "actions.csv", time=TENTHS[::2], a=TENTHS[::2])
    write_table(
        tmp_path / "events.csv", time=[0.25, 0.3, 0.9], reward=[1, 2, 4], terminal=[0, 0, 1]
    )
    dataset = offlinekit.open(tmp_path)
    assert dataset["rewards"][:].tolist() == [0, 3, 0, 0, 4]
    assert dataset["terminals"][:].tolist() == [False] * 4 + [True]


def test_interpolation_goes_the_short_way_round(tmp_path):
    # From 170 to 190 degrees about z. The second quaternion has the other sign.
    halves, signs = np.radians([85, 95]), np.array([1, -1])
    turn = {"qx": [0, 0], "qy": [0, 0], "qz": signs * np.sin(halves), "qw": signs * np.cos(halves)}
    angles = {"yaw": np.radians([170, -170]), "heading": [350, 10], "x": [3, -3]}
    write_table(tmp_path / "obs.csv", time=[0, 0.4], **turn, **angles)
    write_table(tmp_path / "actions.csv", time=[0.1, 0.3], a=[0, 0])
    rows = offlinekit.open(tmp_path, align={"observations": "linear"})["observations"][:]
    halves = np.radians([87.5, 92.5])
    assert_allclose(rows[:, 2:4], np.c_[np.sin(halves), np.cos(halves)])
    assert_allclose(rows[:, 4:], np.c_[np.radians([175, -175]), [355, 5], [1.5, -1.5]])


def test_logs_of_training_runs_stay_tables(tmp_path):
    for name in ("train", "valid"):
        write_table(tmp_path / f"{name}.csv", time=TENTHS, obs=TENTHS, action=TENTHS)
    write_pictures(tmp_path / "plots", range(3))
    assert offlinekit.open(tmp_path).manifest.sources[0].format == "tables"


def test_a_title_and_the_order_of_columns_change_nothing(tmp_path):
    write_table(tmp_path / "observations.csv", time=TENTHS, q0=TENTHS, q1=-TENTHS)
    write_table(path := tmp_path / "actions.csv", a1=-1 - TENTHS, time=1 + TENTHS, a0=1 + TENTHS)
    path.write_text("Commands of Tuesday\n\n" + path.read_text(), "utf-16")
    dataset = offlinekit.open(tmp_path)
    assert_allclose(dataset["actions"][:10], dataset["observations"][:10])


def test_a_table_beside_its_frames_keeps_its_episodes_and_next_observations(tmp_path):
    steps = np.array([0, 1, 2, 10, 11])
    write_table(
        tmp_path / "log.csv", obs=steps, next_obs=steps + 1, action=steps, done=[0, 0, 1, 0, 1]
    )
    write_video(tmp_path / "top.mp4", 5, 25)
    arrays = offlinekit.load(dataset := offlinekit.open(tmp_path), drop="observations/top")
    assert dataset.lengths.tolist() == [3, 2]
    assert arrays["terminals"].tolist() == [False, False, True, False, True]
    assert dataset.finals["observations/state"].values[:].tolist() == [3, 12]
    assert_allclose(reds(dataset, "observations/top", 4), range(5), atol=0.5)
    assert dataset.manifest.sources[0].fps == 25
    with pytest.raises(DataError, match="done shows that log holds several episodes"):
        offlinekit.open(tmp_path, clock="top")
