import json
import pickle
import re
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from offlinekit import DataError
from offlinekit.storage.media.pictures import encode_png
from tests.support.bags import JOINTS, KINDS, MAP, at, header, jpeg, teleoperation, write_bag

STEPS = 0.305 + np.arange(17) / 10
JOINT_STATE, ARRAY = "sensor_msgs/msg/JointState", "std_msgs/msg/Float64MultiArray"
FLAGS = [word for pair in MAP.items() for word in ("--map", "=".join(pair))]


def opened(tmp_path, messages, fields, **options):
    return offlinekit.open(write_bag(tmp_path / "bag", "mcap", messages), map=fields, **options)


def stamped(topic, kind, values, period=0.1, lag=0.0, start=0.0):
    times = [at(start + period * index) for index in range(len(values))]
    return [
        (topic, kind, time + round(lag * 1e9), header(time) | each)
        for time, each in zip(times, values, strict=True)
    ]


def joints(names, positions, **timing):
    values = [{"name": names, "position": each} for each in positions]
    return stamped("/joint_states", JOINT_STATE, values, **timing)


def assert_teleoperation(dataset):
    assert dataset["observations/state"].description.names == JOINTS
    assert_allclose(dataset["observations/state"][:17], (STEPS - 0.005)[:, None] + [0, 10, 20])
    assert_allclose(dataset["actions"][:17, 0], STEPS + 0.005)
    reds = dataset["observations/images/wrist"][:17][:, 0, 0].astype(int)
    assert_allclose(reds, [(10 * index, 40, 200) for index in range(3, 20)], atol=3)
    assert_allclose(dataset["infos/timestamp"][:17], np.arange(17) / 10)
    assert dataset.manifest.sources[0].fps == 10


@pytest.mark.parametrize("kind", [*KINDS, "sqlite-file", "sqlite-message"])
def test_each_kind_of_bag_converts(run, tmp_path, kind):
    write_bag(tmp_path / "bags/first", kind, teleoperation())
    # Its first message has the joints in another order.
    write_bag(tmp_path / "bags/second", kind, teleoperation(start=100)[1:])
    run("convert", "bags", "-o", "demos.hdf5", *FLAGS)
    dataset = offlinekit.open(tmp_path / "demos.hdf5")
    assert dataset.lengths.tolist() == [17, 17]
    assert_teleoperation(dataset)
    assert_allclose(dataset["observations/state"][17], [100.3, 110.3, 120.3])
    assert dataset["observations/images/wrist"].encoding == "jpeg"
    assert jpeg(30) in (tmp_path / "demos.hdf5").read_bytes()


def test_an_open_bag_is_pickled_and_read_in_pages(tmp_path, monkeypatch):
    monkeypatch.setattr("offlinekit.formats.rosbag.cameras._PAGE_BYTES", 1500)
    assert_teleoperation(pickle.loads(pickle.dumps(opened(tmp_path, teleoperation(), MAP))))


def test_frames_that_were_logged_at_one_time_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("offlinekit.formats.rosbag.cameras._PAGE_BYTES", 1500)
    frames = [{"format": "jpeg", "data": jpeg(30 * index)} for index in range(8)]
    messages = stamped("/camera", "sensor_msgs/msg/CompressedImage", frames, period=0.01)
    messages = [(topic, kind, at(0.1), values) for topic, kind, _, values in messages]
    dataset = opened(tmp_path, messages, {"observations": "/camera"})
    assert_allclose(dataset["observations"][:][:, 0, 0, 0], 30 * np.arange(8), atol=3)


@pytest.mark.parametrize("kind", ["ros1", "foxglove-ros2"])
def test_a_split_bag_is_one_episode_and_numbered_bags_are_several(tmp_path, kind):
    messages = teleoperation()
    write_bag(tmp_path / "run_0", kind, [each for each in messages if each[2] < at(1)])
    write_bag(tmp_path / "run_1", kind, [each for each in messages if each[2] >= at(1)])
    write_bag(tmp_path / "run_2", kind, teleoperation(start=5))
    dataset = offlinekit.open(tmp_path, map=MAP)
    assert dataset.lengths.tolist() == [17, 17]
    assert_teleoperation(dataset)


def test_without_a_map_the_topics_are_listed_with_a_map_that_works(tmp_path):
    bag = write_bag(tmp_path / "bag", "sqlite", teleoperation())
    with pytest.raises(
        DataError, match=r"/joint_states +sensor_msgs/JointState +200 +100.0 Hz"
    ) as e:
        offlinekit.open(bag)
    assert e.value.suggested == MAP


def test_a_wrong_topic_or_member_is_told_the_right_ones(tmp_path):
    bag = write_bag(tmp_path / "bag", "ros1", teleoperation())
    for name, hint in [
        ("/joint_state.position", "Did you mean /joint_states"),
        ("/joint_states.positions", "position, velocity, effort"),
        ("/joint_states", "position, velocity, effort"),
        ("/joint_states.position[0]", "by its place"),
        ("/joint_states.effort", "empty in every message"),
    ]:
        with pytest.raises(DataError, match=hint):
            offlinekit.open(bag, map={"observations": name})


@pytest.mark.parametrize("kind", ["ros1", "sqlite", "foxglove-ros2"])
def test_a_labs_own_type_is_read_by_its_definition(tmp_path, kind):
    pose = {"position": {"x": 1, "y": 2, "z": 3}, "orientation": {"z": 0.6, "w": 0.8}}
    hands = [{"pose": pose, "fingers": [index, 0.5], "note": "pick it"} for index in range(3)]
    bag = write_bag(tmp_path / "bag", kind, stamped("/hand", "lab_msgs/msg/Hand", hands))
    fields = {"observations": "/hand.pose", "actions": "/hand.fingers[0],/hand.pose.position.y"}
    dataset = offlinekit.open(bag, map=fields | {"language": "/hand.note"})
    assert_array_equal(dataset["observations"][0], [1, 2, 3, 0, 0, 0.6, 0.8])
    meaning = dataset["observations"].description
    assert (meaning.names[3], meaning.units[0]) == ("orientation.x", "m")
    assert [form.rotation for form in meaning.forms] == [""] * 3 + ["quat-xyzw"] * 4
    assert_array_equal(dataset["actions"][:], [[0, 2], [1, 2], [2, 2]])
    assert dataset.columns["language"].tolist() == ["pick it"]


def test_an_arm_and_a_gripper_share_a_topic(tmp_path):
    arm = joints(["a", "b"], [[index, -index] for index in range(10)], period=0.01)
    gripper = joints(["finger"], [[7], [8]], period=0.05, start=0.005)
    dataset = opened(tmp_path, arm + gripper, {"observations": "/joint_states.position"})
    assert dataset["observations"].description.names == ("a", "b", "finger")
    assert_array_equal(dataset["observations"][:][[0, 5]], [[1, -1, 7], [6, -6, 8]])


def test_commands_have_their_joints_in_the_order_of_the_state(tmp_path):
    command = {"joint_names": ["b", "a"], "points": [{"positions": [20, 10]}]}
    messages = stamped("/trajectory", "trajectory_msgs/msg/JointTrajectory", [command] * 2)
    fields = {"observations": "/joint_states.position", "actions": "/trajectory.points.positions"}
    dataset = opened(tmp_path, joints(["a", "b"], [[1, 2]] * 2) + messages, fields)
    assert_array_equal(dataset["actions"][0], [10, 20])


@pytest.mark.warns("skipped-episodes")
def test_a_bag_with_other_joints_is_bad(tmp_path):
    for name, names in {"a": ["x", "y"], "b": ["x", "y"], "c": ["x", "z"]}.items():
        write_bag(tmp_path / name, "ros1", joints(names, [[1, 2]] * 3))
    fields = {"observations": "/joint_states.position"}
    with pytest.raises(DataError, match=r"c\.bag has other columns of observations.*y, z"):
        offlinekit.open(tmp_path, map=fields)
    assert offlinekit.open(tmp_path, map=fields, on_error="skip").episodes == 2


@pytest.mark.parametrize(
    ("offset", "times", "seen"),
    [(0, "header stamps", [0, 1, 2, 3]), (-3600, "times of logging", [0, 1])],
)
def test_stamps_are_used_only_if_they_are_on_one_clock(tmp_path, offset, times, seen):
    state = joints(["a"], np.arange(4)[:, None], start=offset, lag=0.15 - offset)
    twists = [{"twist": {"linear": {"x": index}}} for index in range(4)]
    commands = stamped("/cmd", "geometry_msgs/msg/TwistStamped", twists)
    fields = {"observations": "/joint_states.position", "actions": "/cmd.twist"}
    dataset = opened(tmp_path, state + commands, fields)
    assert dataset.manifest.sources[0].details["times"] == times
    assert dataset["observations"][:][:, 0].tolist() == seen


def test_a_gap_cuts_the_episode_and_is_counted(tmp_path):
    messages = [
        each
        for each in teleoperation()
        if not (each[0] == "/joint_states" and at(0.95) < each[2] < at(1.25))
    ]
    dataset = opened(tmp_path, messages, MAP)
    assert dataset.lengths.tolist() == [7, 7]
    assert dataset.columns["source_episode"].tolist() == [0, 0]
    assert dataset.variables["observations/state"].final is None
    stream = dataset.manifest.sources[0].details["streams"][0]
    assert (stream["rate"], stream["dropped"], stream["too_old"]) == (100, 29, 3)
    assert offlinekit.open(tmp_path / "bag", map=MAP, max_age=1).lengths.tolist() == [17]


RGB = np.random.default_rng(0).integers(0, 256, (9, 10, 3), np.uint8)
DEPTH = np.arange(90).reshape(9, 10) * 300


@pytest.mark.parametrize(
    ("encoding", "stored", "right", "units"),
    [
        ("rgb8", RGB, RGB, None),
        ("bgr8", RGB[..., ::-1], RGB, None),
        ("bgra8", RGB[..., [2, 1, 0, 0]], RGB, None),
        ("mono8", RGB[..., 0], RGB[..., 0], None),
        ("16UC1", DEPTH.astype("<u2"), DEPTH, "mm"),
        ("16UC1", DEPTH.astype(">u2"), DEPTH, "mm"),
        ("32FC1", DEPTH.astype("<f4"), DEPTH, "m"),
        # Red, as BT.601 writes it.
        ("yuv422", np.tile(np.uint8([90, 81, 240, 81]), (9, 5)), [[[254, 0, 0]] * 10] * 9, None),
        (
            "yuv422_yuy2",
            np.tile(np.uint8([81, 90, 81, 240]), (9, 5)),
            [[[254, 0, 0]] * 10] * 9,
            None,
        ),
    ],
)
def test_raw_frames_get_their_colours_and_units(tmp_path, encoding, stored, right, units):
    lines = [line.tobytes() + b"\0\0\0\0" for line in stored]
    frame = {"height": 9, "width": 10, "encoding": encoding, "step": len(lines[0])}
    frame |= {"data": b"".join(lines), "is_bigendian": int(stored.dtype.byteorder == ">")}
    messages = stamped("/camera", "sensor_msgs/msg/Image", [frame] * 2)
    frames = opened(tmp_path, messages, {"observations": "/camera"})["observations"]
    assert_array_equal(frames[1], right)
    assert (frames.kind, frames.description.units) == ("image", units)


@pytest.mark.parametrize(
    ("original", "right", "units"), [("16UC1", [0, 300], "mm"), ("32FC1", [np.nan, 2], "m")]
)
def test_compressed_depth_gets_its_units(tmp_path, original, right, units):
    data = struct.pack("<iff", 0, 1000, -200) + encode_png(DEPTH.astype(np.uint16))
    frame = {"format": f"{original}; compressedDepth png", "data": data}
    messages = stamped("/depth", "sensor_msgs/msg/CompressedImage", [frame] * 2)
    frames = opened(tmp_path, messages, {"observations": "/depth"})["observations"]
    assert_array_equal(frames[0][0, :2], right)
    assert frames.description.units == units


@pytest.mark.parametrize(
    ("kind", "fix"), [("ros1", "rosbag reindex"), ("foxglove-ros2", "mcap recover")]
)
def test_an_unfinished_bag_is_told_how_to_mend_it(tmp_path, kind, fix):
    bag = write_bag(tmp_path / "bag", kind, teleoperation())
    bag.write_bytes(bag.read_bytes()[: bag.stat().st_size // 2])
    with pytest.raises(DataError, match=f"was not finished.*{fix} {bag.name}"):
        offlinekit.open(bag, map=MAP)


def test_a_killed_recorders_database_gives_what_it_holds(tmp_path):
    bag = write_bag(tmp_path / "bag", "sqlite", teleoperation())
    (bag / "metadata.yaml").unlink()
    assert_teleoperation(offlinekit.open(bag, map=MAP))


def test_a_camera_that_is_dropped_need_not_be_there(tmp_path):
    messages = [each for each in teleoperation() if "image" not in each[0]]
    dataset = opened(tmp_path, messages, MAP, drop="observations/images", fps=20)
    assert (dataset.steps, dataset.manifest.sources[0].fps) == (35, 20)
    assert json.dumps(dataset.manifest.to_json())


def test_a_stall_of_the_clock_cuts_the_episode(tmp_path):
    messages = [
        each for each in teleoperation() if not ("image" in each[0] and at(1) < each[2] < at(1.5))
    ]
    assert opened(tmp_path, messages, MAP).lengths.tolist() == [7, 5]


def test_messages_in_bursts_are_not_too_old(tmp_path):
    times = [at(0.04 * burst + 1e-5 * index) for burst in range(50) for index in range(10)]
    messages = [("/force", ARRAY, time, {"data": [1]}) for time in times]
    fields = MAP | {"observations/force": "/force.data"}
    assert opened(tmp_path, teleoperation() + messages, fields).lengths.tolist() == [17]


def test_the_data_is_believed_and_not_its_metadata(tmp_path):
    metadata = write_bag(tmp_path / "bag", "sqlite", teleoperation()) / "metadata.yaml"
    text = re.sub(r"message_count: \d+", "message_count: 0", metadata.read_text())
    metadata.write_text(text.replace("sensor_msgs/msg/JointState", "sensor_msgs/JointState"))
    assert_teleoperation(offlinekit.open(tmp_path / "bag", map=MAP))


def test_a_bag_that_lacks_one_of_its_files_is_refused(tmp_path):
    bag = write_bag(tmp_path / "bag", "mcap", teleoperation())
    (bag / "bag.mcap").rename(bag / "other.mcap")
    with pytest.raises(DataError, match=r"lacks bag\.mcap"):
        offlinekit.open(bag, map=MAP)


def test_a_simulators_clock_may_run_slowly(tmp_path):
    stamped_ones = [each for each in teleoperation() if "header" in each[3]]
    messages = [(t, k, at(0) + 5 * (time - at(0)), v) for t, k, time, v in stamped_ones]
    dataset = opened(tmp_path, messages, MAP, drop="actions")
    assert dataset.manifest.sources[0].fps == 10


def event(topic, seconds, value=True):
    kind = "std_msgs/msg/Bool" if value is True else "std_msgs/msg/Float64"
    return topic, kind, at(seconds), {"data": value}


def test_an_event_in_a_gap_or_after_the_last_frame_counts_in_the_step_before(tmp_path):
    def is_lost(message):
        return message[0] == "/joint_states" and at(0.95) < message[2] < at(1.35)

    messages = [each for each in teleoperation() if not is_lost(each)]
    messages += [event("/reward", 1.2, 1.0), event("/reward", 2.5, 4.0), event("/done", 2.5)]
    dataset = opened(tmp_path, messages, MAP | {"rewards": "/reward", "terminals": "/done"})
    assert dataset["rewards"][dataset.last_rows].tolist() == dataset.returns.tolist() == [1, 4]
    assert dataset["terminals"][dataset.last_rows].tolist() == [False, True]


def test_a_bag_without_an_event_is_timed_as_one_with_it(tmp_path):
    stamped_only = joints(["a"], [[n] for n in range(10)], lag=0.2)
    write_bag(tmp_path / "failure", "mcap", stamped_only)
    write_bag(tmp_path / "success", "mcap", [*stamped_only, event("/done", 0.75)])
    fields = {"observations": "/joint_states.position", "terminals": "/done"}
    dataset = offlinekit.open(tmp_path, map=fields)
    assert dataset.lengths.tolist() == [10, 6]
    assert dataset["terminals"][dataset.last_rows].tolist() == [False, True]
    assert dataset.manifest.sources[0].details["times"] == "header stamps"
    with pytest.raises(DataError, match="no messages of /dnoe"):
        offlinekit.open(tmp_path, map=fields | {"terminals": "/dnoe"})


def test_a_rate_that_the_clock_does_not_have_is_refused(tmp_path):
    bag = write_bag(tmp_path / "bag", "mcap", teleoperation())
    clock = MAP["observations/images/wrist"]
    assert offlinekit.open(bag, map=MAP, clock=clock, fps=10.5).steps == 17
    with pytest.raises(DataError, match="ticks 10 times a second"):
        offlinekit.open(bag, map=MAP, clock=clock, fps=5)


def test_late_frames_and_a_silent_commander_are_pointed_out(tmp_path, caplog):
    messages = []
    for topic, kind, logged, values in teleoperation():
        if "commands" not in topic or logged < at(1):
            messages.append((topic, kind, logged + 2 * 10**8 * ("image" in topic), values))
    with caplog.at_level("INFO", "offlinekit"):
        opened(tmp_path, messages, MAP)
    assert "/wrist/image/compressed was logged 0.2 s after" in caplog.text
    assert "/arm_controller/commands.data falls silent" in caplog.text
