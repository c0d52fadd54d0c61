"""LeRobot loads our exports, and we read what it writes. These run with 0.6 and with 0.3."""

from copy import deepcopy
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from offlinekit.formats.lerobot import statistics
from tests.support.droid import frame_numbers, picture
from tests.support.lerobot import CAMERA, DEPTH, TASKS, TOP, packets_in, robot_dataset

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def private_hub(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "hub"))


def is_v3():
    return not version("lerobot").startswith("0.3.")


def loaded(dataset, folder, backend="pyav", **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    offlinekit.export(dataset, folder, to="lerobot" if is_v3() else "lerobot-v2", **options)
    return LeRobotDataset("local/export", folder, video_backend=backend)


def pixels(image):
    return (image.permute(1, 2, 0) * 255).round().numpy().astype(np.uint8)


@pytest.mark.parametrize(
    ("codec", "backend"),
    [
        (None, "torchcodec"),
        (None, "pyav"),
        ("h264", "torchcodec"),
        ("png", "pyav"),
        ("jpeg", "pyav"),
    ],
)
def test_it_loads_our_values_tasks_and_frames(tmp_path, monkeypatch, codec, backend):
    monkeypatch.setattr(statistics, "_VIDEO_SECONDS", 0.8)
    others = {
        "infos/pose": lambda rows: np.ones((len(rows), 2, 3), np.float32) * rows[:, None, None],
        "infos/note": lambda rows: np.array([f"é{row}" for row in rows]),
        "rewards": lambda rows: rows.astype(np.float32),
        "success": lambda rows: bool(rows[0]),
    }
    dataset = robot_dataset(**others)
    theirs = loaded(dataset, tmp_path / "out", backend, image_codec=codec)
    items = [theirs[index] for index in range(len(theirs))]
    assert (theirs.num_episodes, theirs.fps) == (3, 10)
    for key, path in {
        "observation.state": "observations/state",
        "action": "actions",
        "next.reward": "rewards",
        "info.pose": "infos/pose",
    }.items():
        assert_array_equal([item[key].numpy() for item in items], dataset[path][:])
    assert [item["task"] for item in items] == np.repeat([*TASKS, TASKS[0]], [6, 4, 8]).tolist()
    assert items[3]["info.note"] == "é3"
    frames = np.array([pixels(item["observation.images.top"]) for item in items])
    assert frame_numbers(frames) == list(range(18))
    if codec == "png":
        assert_array_equal(frames, dataset[CAMERA][:])
    assert_allclose(theirs.meta.stats["action"]["std"], dataset["actions"][:].std(axis=0))
    assert theirs.meta.stats["observation.images.top"]["mean"].shape == (3, 1, 1)


@pytest.mark.warns("skipped-episodes")
@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_it_loads_real_video_that_we_copied(tmp_path, real, backend):
    from lerobot.datasets.video_utils import decode_video_frames

    source = real / "lerobot/v21-g1"
    chosen = offlinekit.open(source, on_error="skip", limit=30)
    key, theirs = "observation.images.cam_high", loaded(chosen, tmp_path / "o", backend)
    for row in (0, 7, *chosen.last_rows.tolist(), int(chosen.first_rows[1])):
        item, episode = theirs[row], chosen.episode_of(row)
        assert_allclose(item["action"], chosen["actions"][row], rtol=1e-6)
        assert item["task"] == chosen.columns["language"][episode]
        video = source / f"videos/chunk-000/{key}/{chosen.columns['name'][episode]}.mp4"
        seconds = float(row - chosen.first_rows[episode]) / theirs.fps
        assert_array_equal(item[key], decode_video_frames(video, [seconds], 1e-4, backend)[0])
        # Decoders turn YUV into RGB a little differently.
        ours = chosen["observations/images/cam_high"][row]
        assert np.abs(ours - pixels(item[key]).astype(int)).mean() < 1.5


def test_it_finds_the_frames_of_groots_sample_at_their_times(tmp_path, real):
    from lerobot.datasets.video_utils import decode_video_frames

    source, key = real / "lerobot/v20-groot-picknplace", "observation.images.ego_view"
    chosen = offlinekit.open(source, limit=1)
    theirs = loaded(chosen, tmp_path / "o", image_codec="h264:10")
    video = source / f"videos/chunk-000/{key}/episode_000000.mp4"
    near = decode_video_frames(video, [5.0, 5.05, 5.1], 1e-4, "pyav")
    assert chosen["infos/timestamp"][100] == pytest.approx(5.05, abs=1e-4)
    assert (near - theirs[100][key]).abs().mean(dim=(1, 2, 3)).argmin() == 1
    assert theirs[415]["task"] == chosen.columns["language"][0]


def test_we_read_what_it_writes(tmp_path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    camera = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.images.top": {"dtype": "video", **camera},
        "observation.images.side": {"dtype": "image", **camera},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
        "observation.pose": {"dtype": "float32", "shape": (2, 3), "names": None},
        "action": {"dtype": "int64", "shape": (1,), "names": None},
    }
    theirs, lengths = (
        LeRobotDataset.create("local/made", 10, features, tmp_path / "made"),
        (5, 3, 6),
    )
    images = [picture(row, size=(96, 64)) for row in range(sum(lengths))]
    for number, rows in enumerate(np.split(np.arange(len(images)), np.cumsum(lengths)[:-1])):
        for row in rows:
            frame = {
                "observation.images.top": images[row],
                "observation.images.side": images[row],
                "observation.state": np.float32([row, -row]),
                "observation.pose": np.full((2, 3), row, np.float32),
                "action": np.array([row]),
            }
            task = TASKS[number % 2]
            theirs.add_frame(frame | {"task": task}) if is_v3() else theirs.add_frame(frame, task)
        theirs.save_episode()
    if is_v3():
        theirs.finalize()
    assert len([*(tmp_path / "made").rglob("*.mp4")]) == (1 if is_v3() else 3)

    offlinekit.convert(tmp_path / "made", tmp_path / "canonical.hdf5")
    dataset = offlinekit.open(tmp_path / "canonical.hdf5")
    assert dataset.lengths.tolist() == list(lengths)
    assert dataset.columns["language"].tolist() == [*TASKS, TASKS[0]]
    assert dataset["actions"][:].tolist() == frame_numbers(dataset[CAMERA][:]) == list(range(14))
    assert dataset["observations/pose"][9].tolist() == [[9] * 3] * 2
    assert dataset["observations/state"].description.names == ("x", "y")
    assert_array_equal(dataset["observations/images/side"][:], images)

    again = loaded(dataset, tmp_path / "again")
    original = LeRobotDataset("local/made", tmp_path / "made", video_backend="pyav")
    assert again.features.keys() == original.features.keys()
    for row in (0, 5, 13):
        for key in features:
            assert_array_equal(again[row][key], original[row][key])


SIDES = ["height", "width", "channels"]
MOTORS = {"dtype": "float32", "shape": (2,), "names": ["pan.pos", "grip.pos"]}
FEATURES = {
    "action": MOTORS,
    "observation.state": MOTORS,
    TOP: {"dtype": "video", "shape": (64, 96, 3), "names": SIDES},
    DEPTH: {"dtype": "video", "shape": (64, 96, 1), "names": SIDES, "info": {"is_depth_map": True}},
}
LENGTHS = (6, 4, 8)


def record_episode(theirs, rows, task):
    """At row i, the state is (i, -i), the camera shows i, and all is 500 + 100 i mm away."""
    for row in rows:
        frame = {
            "action": np.float32([row + 0.5, -row]),
            "observation.state": np.float32([row, -row]),
            TOP: picture(row, size=(96, 64)),
            DEPTH: np.full((64, 96, 1), 500 + 100 * row, np.uint16),
        }
        theirs.add_frame(frame | {"task": task})
    theirs.save_episode(parallel_encoding=False)


@pytest.fixture(scope="module", params=["libsvtav1", "h264"])
def recording(request, tmp_path_factory):
    if not is_v3():
        pytest.skip("Only LeRobot 0.6 records depth and merges datasets.")
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    folder, encoder = tmp_path_factory.mktemp("recorded") / "set", RGBEncoderConfig(request.param)
    theirs = LeRobotDataset.create(
        "local/set", 10, deepcopy(FEATURES), folder, robot_type="so101", rgb_encoder=encoder
    )
    for number, rows in enumerate(np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])):
        record_episode(theirs, rows, TASKS[number % 2])
    theirs.finalize()
    return folder, encoder


def rows_in(folder, top=TOP):
    """Return the rows of the recording that LeRobot finds in a folder, and their tasks."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    theirs = LeRobotDataset("local/any", folder, video_backend="pyav")
    items = [theirs[index] for index in range(len(theirs))]
    rows = [int(item["observation.state"][0]) for item in items]
    if top:
        assert frame_numbers([pixels(item[top]) for item in items]) == rows
    # The video's codes are some 2 mm apart.
    assert_allclose([item[DEPTH].mean() for item in items], 500 + 100 * np.array(rows), atol=2)
    return rows, [item["task"] for item in items]


ALL_ROWS = list(range(18))
SAME_FEATURES = {
    "nothing": (offlinekit.open, ALL_ROWS),
    "delete": (partial(offlinekit.select, episodes="0,2"), [*range(6), *range(10, 18)]),
    "merge": (lambda path: offlinekit.mix([path, path]), ALL_ROWS * 2),
    "split": (lambda path: offlinekit.mask(path, name="valid", episodes="2"), ALL_ROWS[:10]),
    "trim": (
        partial(offlinekit.select, where_step="step >= episode"),
        [*range(6), 7, 8, 9, *range(12, 18)],
    ),
    "instructions": (partial(offlinekit.derive, compute={"episodes/language": "'tidy'"}), ALL_ROWS),
}


@pytest.mark.parametrize("chore", SAME_FEATURES)
def test_after_a_chore_it_loads_merges_and_records_on(recording, tmp_path, chore):
    from lerobot.datasets.aggregate import aggregate_datasets
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    (source, encoder), (do, expected), out = recording, SAME_FEATURES[chore], tmp_path / "out"
    offlinekit.export(do(source), out, to="lerobot")
    rows, tasks = rows_in(out)
    assert rows == expected and tasks[0] == ("tidy" if chore == "instructions" else TASKS[0])

    if chore == "nothing":
        assert all(packets_in(out, key) == packets_in(source, key) for key in (TOP, DEPTH))

    aggregate_datasets(
        ["local/a", "local/b", "local/c"], "local/all", [source, out, source], tmp_path / "all"
    )
    assert rows_in(tmp_path / "all")[0] == ALL_ROWS + expected + ALL_ROWS

    theirs = LeRobotDataset.resume("local/out", out, rgb_encoder=encoder)
    assert theirs.features == LeRobotDataset("local/set", source).features
    record_episode(theirs, [20, 21, 22], "more")
    theirs.finalize()
    assert rows_in(out)[0] == [*expected, 20, 21, 22]
    assert offlinekit.open(out)["observations/state"][:, 0].tolist() == [*expected, 20, 21, 22]


OTHER_FEATURES = {
    "rename": (
        partial(offlinekit.edit, rename={CAMERA: "observations/images/up"}),
        "observation.images.up",
    ),
    "drop": (partial(offlinekit.edit, drop=CAMERA), None),
    "resize": (partial(offlinekit.edit, resize={"observations/images": "64x48"}), TOP),
    "resample": (partial(offlinekit.resample, fps=5), TOP),
    "deltas": (partial(offlinekit.edit, delta={"actions": "observations/state"}), TOP),
}


@pytest.mark.parametrize("chore", OTHER_FEATURES)
def test_it_loads_what_a_chore_gave_other_features(recording, tmp_path, chore):
    do, top = OTHER_FEATURES[chore]
    offlinekit.export(do(recording[0]), tmp_path / "out", to="lerobot")
    assert rows_in(tmp_path / "out", top)[0] == ALL_ROWS[:: 2 if chore == "resample" else 1]


@pytest.mark.parametrize("codec", [None, "png"])
def test_we_give_the_distances_that_it_does(recording, tmp_path, codec):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    theirs, ours = LeRobotDataset("local/set", recording[0]), offlinekit.open(recording[0])
    again = loaded(ours, tmp_path / "out", image_codec=codec)
    assert again.meta.depth_keys == [DEPTH]
    for row in (0, 9, 17):
        assert_array_equal(ours["observations/images/depth"][row][..., 0], theirs[row][DEPTH][0])
        assert_array_equal(again[row][DEPTH], theirs[row][DEPTH])
