import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit.storage import blocks
from tests.support.data import counting, rollouts, write_hdf5


def read_ted(folder, prefix=""):
    """Return every tensor by path, with NumPy alone."""
    tensors = {}
    for key, entry in json.loads((Path(folder) / "meta.json").read_text()).items():
        if isinstance(entry, dict) and "type" in entry:
            tensors |= read_ted(Path(folder) / key, f"{prefix}{key}/")
        elif isinstance(entry, dict):
            dtype = entry["dtype"].removeprefix("torch.")
            values = np.fromfile(Path(folder) / f"{key}.memmap", dtype)
            tensors[prefix + key] = values.reshape(entry["shape"])
    return tensors


@pytest.fixture
def five_steps(flat):
    following = np.float32([[1], [-1], [3], [4], [-2]])
    return flat(counting(5, terminals=[1], timeouts=[4], next_observations=following))


def test_what_a_step_leads_to_lies_under_next(run, five_steps):
    assert "Warning" not in run("export", five_steps, "-o", "ted", "--to", "ted").stderr
    tensors = read_ted("ted")
    assert {key: values.ravel().tolist() for key, values in tensors.items()} == {
        "observation": [0, 1, 2, 3, 4],
        "action": [0, 1, 2, 3, 4],
        "episode": [0, 0, 1, 1, 1],
        **{flag: [0, 0, 0, 0, 0] for flag in ("done", "terminated", "truncated")},
        "next/observation": [1, -1, 3, 4, -2],
        "next/reward": [0, 1, 2, 3, 4],
        "next/terminated": [0, 1, 0, 0, 0],
        "next/truncated": [0, 0, 0, 0, 1],
        "next/done": [0, 1, 0, 0, 1],
    }
    assert tensors["next/reward"].shape == tensors["next/done"].shape == (5, 1)
    assert (tensors["next/done"].dtype, tensors["episode"].shape) == (bool, (5,))


def test_split_trajs_pads_with_zeros_under_a_mask(run, five_steps):
    run("export", five_steps, "-o", "ted", "--to", "ted", "--split-trajs")
    tensors = read_ted("ted")
    assert tensors["mask"].tolist() == [[True, True, False], [True, True, True]]
    assert tensors["next/observation"][..., 0].tolist() == [[1, -1, 0], [3, 4, -2]]
    assert tensors["next/done"][..., 0].tolist() == [[0, 1, 0], [0, 0, 1]]
    assert json.loads(Path("ted/next/meta.json").read_text())["shape"] == [2, 3]


def test_small_pieces_give_the_same_values(flat, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE_BYTES", 300)
    path = flat(arrays := rollouts([40, 1, 2, 33]))
    offlinekit.export(path, tmp_path / "flat", to="ted")
    offlinekit.export(path, tmp_path / "split", to="ted", split_trajs=True)
    tensors, padded = read_ted(tmp_path / "flat"), read_ted(tmp_path / "split")
    assert_array_equal(tensors["next/observation"], arrays["next_observations"], strict=True)
    for key, values in tensors.items():
        assert_array_equal(padded[key][padded["mask"]], values, strict=True)
        assert not padded[key][~padded["mask"]].any()


def test_what_is_lost_or_padded_is_said(run, flat):
    extras = {"infos/note": [b"a"] * 4, "infos/shape": np.arange(4), "metadata/policy": 1}
    path = flat(counting(4, terminals=[1], timeouts=[3], **extras))
    said = run("export", path, "-o", "ted", "--to", "ted", "--boundaries", "timeouts").stderr
    assert "no place for: the fields infos/note; the metadata policy" in said
    assert "1 row with no known successor" in said
    assert "Wrote infos/shape as info/shape_" in said
    assert "1 terminal row inside episodes" in said
    tensors = read_ted("ted")
    assert tensors["next/observation"].ravel().tolist() == [1, 2, 3, 3]
    assert tensors["terminated"].ravel().tolist() == [0, 0, 1, 0]
    assert tensors["info/shape_"].tolist() == [0, 1, 2, 3]


def test_only_a_ted_folder_is_replaced(run, five_steps):
    command = ("export", five_steps, "-o", "ted", "--to", "ted")
    run(*command, "--split-trajs")
    run(*command)
    assert not Path("ted/mask.memmap").exists()
    Path("ted/notes.txt").write_text("mine")
    assert "not replaced" in run(*command, status=1).stderr
    assert Path("ted/notes.txt").read_text() == "mine"


def test_compression_does_not_apply(run, five_steps):
    run("export", five_steps, "-o", "ted", "--to", "ted", "--compression", "gzip", status=2)
    assert not Path("ted").exists()


def tensor(path, dtype):
    return np.fromfile(f"{path}.memmap", dtype).tolist()


def test_an_info_from_after_the_step_goes_under_next(run):
    episode = {
        "observations": np.zeros((4, 1)),
        "actions": np.zeros((3, 1)),
        "rewards": np.zeros(3),
    }
    episode |= {"terminations": np.zeros(3, bool), "truncations": np.arange(3) == 2}
    episode["infos/score"] = np.array([1, 2, 3])
    arrays = {f"episode_{i}/{name}": rows for i in range(2) for name, rows in episode.items()}
    run("export", write_hdf5("main_data.hdf5", arrays), "--to", "ted", "-o", "out")
    assert tensor("out/next/info/score", int) == [1, 2, 3] * 2
    assert tensor("out/info/score", int) == [0, 1, 2] * 2


def test_other_names_and_names_that_old_tensordicts_drop(run, flat):
    path = flat(rollouts([3]) | {"infos/my cost": np.arange(3)})
    said = run("export", path, "--to=ted", "--field=next/cost=infos/my cost", "-o", "out").stderr
    assert tensor("out/next/cost", int) == [0, 1, 2] and "as info/my_cost" in said
    assert offlinekit.open("out")["infos/my cost"][:].tolist() == [0, 1, 2]


def test_a_users_file_deep_in_the_folder_is_never_deleted(run, flat):
    run("export", (path := flat(rollouts([3]))), "--to", "ted", "-o", "out")
    Path("out/next/notes.txt").write_text("mine")
    run("export", path, "--to", "ted", "-o", "out", status=1)
    assert Path("out/next/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("split_trajs", [False, True])
@pytest.mark.parametrize("has_record", [False, True])
def test_an_export_is_read_with_or_without_its_record(flat, tmp_path, split_trajs, has_record):
    source = flat(rollouts([4, 1, 7]))
    offlinekit.export(source, tmp_path / "out", to="ted", split_trajs=split_trajs)
    if not has_record:
        (tmp_path / "out/.offlinekit.json").unlink()
    np.testing.assert_equal(offlinekit.load(tmp_path / "out"), offlinekit.load(source))


def saved_buffer(folder, states, items, cursor):
    """A buffer as `dumps` leaves it. States count up, and an episode is done at a multiple of 5."""
    states = np.float32(states)[..., None]
    done = (states + 1) % 5 == 0
    groups = {
        "storage": {
            "observation": states,
            "pixels": -states,
            "action": states,
            "step_count": states,
        },
        "storage/next": {
            "observation": states + 1,
            "pixels": -states - 1,
            "reward": states,
            "done": done,
            "step_count": states + 1,
        },
    }
    for name, arrays in groups.items():
        (folder / name).mkdir(parents=True)
        meta = {"shape": states.shape[:-1]}
        for key, values in arrays.items():
            values.tofile(folder / name / f"{key}.memmap")
            meta[key] = {"shape": values.shape, "dtype": f"torch.{values.dtype}"}
        (folder / name / "meta.json").write_text(json.dumps(meta))
    (folder / "storage/storage_metadata.json").write_text(json.dumps({"len": items}))
    (folder / "writer").mkdir()
    (folder / "writer/metadata.json").write_text(json.dumps({"cursor": cursor}))
    return folder


@pytest.mark.parametrize(
    ("states", "items", "cursor", "episodes"),
    [
        ([3, 4, 10, 11, 0, 0], 4, 4, [[3, 4], [10, 11]]),
        ([11, 12, 3, 4, 10], 5, 2, [[3, 4], [10, 11, 12]]),
        # A slot for each step of two environments.
        ([[0, 20], [1, 21], [2, 22], [0, 0], [0, 0]], 6, 3, [[0, 1, 2], [20, 21, 22]]),
        ([[0, 20], [1, 21], [0, 0], [0, 0]], 4, 2, [[0, 1], [20, 21]]),
        # A slot for each rollout.
        ([[0, 1, 2], [20, 21, 22], [0, 0, 0]], 2, 2, [[0, 1, 2], [20, 21, 22]]),
    ],
)
def test_a_buffer_that_torchrl_saved(tmp_path, states, items, cursor, episodes):
    dataset = offlinekit.open(saved_buffer(tmp_path / "buffer", states, items, cursor))
    found = [each["observations/observation"].ravel().tolist() for each in dataset.iter_episodes()]
    assert found == episodes
    assert_array_equal(dataset.successors("observations/pixels")[:], -dataset["actions"][:] - 1)
    assert_array_equal(dataset["terminals"][:], dataset["rewards"][:] == 4)
    assert dataset.paths("infos") == ["infos/step_count"]
