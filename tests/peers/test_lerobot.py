"""LeRobot loads our exports, and we read what it writes. These run with 0.6 and with 0.3."""

from importlib.metadata import version

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from offlinekit.formats.lerobot import statistics
from tests.support.droid import frame_numbers, picture
from tests.support.lerobot import CAMERA, TASKS, robot_dataset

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


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("name", ["v20-groot-picknplace", "v21-g1"])
def test_it_loads_real_video_that_we_copied(tmp_path, real, name, backend):
    from lerobot.datasets.video_utils import decode_video_frames

    source = offlinekit.open(real / "lerobot" / name, on_error="skip", limit=30)
    chosen = offlinekit.select(source, episodes="-2:")
    (path,) = chosen.paths("observations/images")
    key, theirs = (
        f"observation.images.{path.split('/')[2]}",
        loaded(chosen, tmp_path / "o", backend),
    )
    for row in (0, 7, *chosen.last_rows.tolist(), int(chosen.first_rows[1])):
        item, episode = theirs[row], chosen.episode_of(row)
        assert_allclose(item["action"], chosen["actions"][row], rtol=1e-6)
        assert item["task"] == chosen.columns["language"][episode]
        video = (
            real / f"lerobot/{name}/videos/chunk-000/{key}/{chosen.columns['name'][episode]}.mp4"
        )
        seconds = float(row - chosen.first_rows[episode]) / theirs.fps
        assert_array_equal(item[key], decode_video_frames(video, [seconds], 1e-4, backend)[0])
        # Decoders turn YUV into RGB a little differently.
        assert np.abs(chosen[path][row] - pixels(item[key]).astype(int)).mean() < 1.5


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
