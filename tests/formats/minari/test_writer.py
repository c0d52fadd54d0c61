import json
from dataclasses import replace

import gymnasium
import h5py
import minari
import minari.namespace
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.formats import groups
from tests.support import droid
from tests.support.data import counting, rollouts


@pytest.fixture
def exported(root, caplog):
    """Export a dataset under Minari's root, and load it with Minari."""
    caplog.set_level("INFO", "offlinekit")

    def export(dataset, **options):
        offlinekit.export(dataset, root / "mine/out-v0", to="minari", **options)
        return minari.load_dataset("mine/out-v0")

    return export


@pytest.fixture
def assert_survives(exported, by_path, tmp_path):
    """Assert that Minari loads the same from a dataset and from its round trip; return both."""

    def check(folder, **options):
        offlinekit.convert(folder, tmp_path / "between.hdf5")
        before = minari.MinariDataset(folder / "data")
        after = exported(tmp_path / "between.hdf5", **options)
        assert after.observation_space == before.observation_space
        assert after.action_space == before.action_space
        assert after.total_steps == before.total_steps
        for old, new in zip(map(by_path, before), map(by_path, after), strict=True):
            assert old.keys() == new.keys()
            for path in old:
                assert_array_equal(new[path], old[path], path, strict=True)
        return before, after

    return check


def test_the_real_door_dataset_survives(real, assert_survives):
    before, after = assert_survives(real / "minari/D4RL/door/human-v2")
    old, new = (dict(each.storage.metadata) for each in (before, after))
    for key in ("dataset_id", "minari_version", "dataset_size", "jpeg_encoding"):
        old[key] = new[key]
    assert new == old
    pairs = (each.storage.get_episode_metadata(range(25)) for each in (before, after))
    for old, new in zip(*pairs, strict=True):
        assert old.keys() == new.keys()
        assert (new["id"], new["seed"]) == (old["id"], old["seed"])
        np.testing.assert_equal(new["options"], old["options"])
        assert new["rewards_std"] == pytest.approx(old["rewards_std"])


def test_every_space_survives_with_no_environment(every_space, storage, assert_survives):
    _, after = assert_survives(every_space(storage))
    assert after.spec.env_spec is None
    assert after.spec.minari_version == "0.5.2"
    assert after.observation_space["matrix"].high.max() == 2**62 + 1


@pytest.mark.parametrize("compression", ["auto", "none", "gzip", "lzf"])
def test_episodes_that_span_pieces(every_space, assert_survives, compression, monkeypatch, root):
    monkeypatch.setattr(groups, "PIECE_BYTES", 30_000)  # Two steps, with their frames.
    assert_survives(every_space("hdf5"), compression=compression)
    with h5py.File(root / "mine/out-v0/data/main_data.hdf5") as file:
        stored = [file[f"episode_0/observations/{name}"].compression for name in ("camera", "box")]
    usual = {"auto": ["gzip", None], "none": [None, None]}
    assert stored == usual.get(compression, [compression] * 2)


def test_infos_keep_their_lengths(create, assert_survives):
    infos = {"a": {"b": [0, 1, 2, 3]}, "after": [1, 2, 3], "é": list("wxyz")}
    _, after = assert_survives(create({"infos": infos}, {"infos": infos}))
    assert [len(after[1].infos[name]) for name in ("after", "é")] == [3, 4]


def test_a_one_step_episode_keeps_both_observations(create, assert_survives):
    _, after = assert_survives(create({"steps": 1}))
    assert after[0].observations.tolist() == [[0], [1]]


def test_many_episodes_of_flat_data(flat, exported):
    lengths = [1, 2, 3] * 170
    arrays = rollouts(lengths)
    loaded = exported(flat(arrays))
    episodes = list(loaded)
    assert [len(episode) for episode in episodes] == lengths
    for name, rows in {"observations": slice(-1), "next_observations": slice(1, None)}.items():
        joined = np.concatenate([episode.observations[rows] for episode in episodes])
        assert_array_equal(joined, arrays[name], strict=True)
    assert_array_equal(np.concatenate([e.truncations for e in episodes]), arrays["timeouts"])
    assert loaded.observation_space == spaces.Box(-np.inf, np.inf, (3,), np.float32)
    assert loaded.filter_episodes(lambda episode: episode.id < 3).total_steps == 6
    assert list(minari.list_local_datasets()) == ["mine/out-v0"]


def test_a_padded_final_state_is_marked(flat, exported, root, caplog):
    loaded = exported(flat(counting(4, terminals=[1], timeouts=[3])))
    assert [episode.observations[:, 0].tolist() for episode in loaded] == [[0, 1, 1], [2, 3, 3]]
    assert "2 rows with no known successor" in caplog.text
    again = offlinekit.open(root / "mine/out-v0")
    assert again["observations"][:, 0].tolist() == [0, 1, 2, 3]
    assert again.has_final().tolist() == [False, False]
    assert not [name for name in again.columns if name.startswith("attrs")]


def test_known_and_padded_finals_together(flat, exported):
    known = counting(2, timeouts=[1], next_observations=np.float32([[1], [9]]))
    loaded = exported(offlinekit.open([flat(counting(2, timeouts=[1])), flat(known)]))
    assert [episode.observations[:, 0].tolist() for episode in loaded] == [[0, 1, 1], [0, 1, 9]]
    assert offlinekit.open("mine/out-v0").has_final().tolist() == [False, True]


def test_absent_rewards_and_actions_do_not_become_zeros(flat, exported, caplog):
    (episode,) = exported(offlinekit.open(flat(rollouts([3])), keep="observations"))
    assert np.isnan(episode.rewards).all()
    assert episode.actions.shape == (3, 0)
    assert "needs rewards" in caplog.text
    assert "needs actions" in caplog.text
    assert list(offlinekit.open("mine/out-v0").fields) == ["observations", "terminals", "timeouts"]


def test_spaces_are_made_for_data_that_has_none(flat, exported):
    seen = {
        "observations/flag": np.array([True, False]),
        "observations/count": np.array([-3, 2**62]),
        "observations/frame": np.zeros((2, 32, 32, 3), np.uint8),
        "observations/half": np.ones((2, 2), np.float16),
        "observations/word": np.array(["", "né"], h5py.string_dtype()),
    }
    arrays = counting(2, timeouts=[1]) | seen
    del arrays["observations"]
    loaded = exported(flat(arrays))
    space, observations = loaded.observation_space, loaded[0].observations
    assert space["word"] == spaces.Text(2, min_length=0, charset="né")
    assert space["frame"] == spaces.Box(0, 255, (32, 32, 3), np.uint8)
    assert space["count"].high == 2**63 - 1
    for name, values in observations.items():
        assert all(space[name].contains(v if name == "word" else np.asarray(v)) for v in values)


def test_spaces_hold_normalized_and_absorbing_data(create, exported):
    folder = create({}, {}, observation_space=spaces.Box(0, 3, (1,)))
    loaded = exported(offlinekit.absorb(offlinekit.normalize(folder), style="dac"))
    assert loaded.observation_space.shape == (2,)
    assert loaded.observation_space.low[0] < 0
    for episode in loaded:
        assert all(map(loaded.observation_space.contains, episode.observations))
        assert episode.infos["absorbing"].tolist() == [False, False, False, True]
        assert episode.truncations.tolist() == [False, False, False, True]


def test_a_merge_is_counted_afresh(create, exported, caplog):
    one = create({"steps": 1}, {"steps": 2}, id="one-v0", description="1", algorithm_name="same")
    two = create({"steps": 3}, {"steps": 4}, id="two-v0", description="2", algorithm_name="same")
    loaded = exported(offlinekit.open([one, two]))
    figures = list(loaded.storage.get_episode_metadata(range(4)))
    assert [each["id"] for each in figures] == [0, 1, 2, 3]
    assert [each["rewards_sum"] for each in figures] == [1, 3, 6, 10]
    assert (loaded.total_episodes, loaded.total_steps) == (4, 10)
    assert loaded.storage.metadata["algorithm_name"] == "same"
    assert "description" not in loaded.storage.metadata
    assert "no place for: the metadata minari/description." in caplog.text


def test_other_keys_survive_and_scores_go_when_rewards_change(create, exported):
    folder = create({}, {"steps": 5})
    file = folder / "data/metadata.json"
    extra = {"ref_min_score": 0, "ref_max_score": 9.5, "a/b": {"deep": [1, "x"]}, "c.json": 1}
    file.write_text(json.dumps(json.loads(file.read_text()) | extra))
    assert extra.items() <= exported(folder).storage.metadata.items()
    scaled = offlinekit.normalize(folder, field={"rewards": "standard"})
    assert "ref_max_score" not in exported(scaled).storage.metadata


def test_columns_become_attributes_and_the_rest_is_reported(flat, exported, caplog):
    dataset = offlinekit.open(flat(rollouts([2, 2]) | {"metadata/algorithm": "SAC"}))
    columns = {
        "success": np.array([True, False]),
        "language": np.array(["lift é", ""], object),
        "attrs/big": np.ones((2, 10_000)),
        "attrs/id": np.array([5, 6]),
    }
    dataset = replace(
        dataset,
        columns={**dataset.columns, **columns},
        missing={"language": np.array([False, True])},
        episode_masks={"best": np.array([True, False])},
    )
    first, second = exported(dataset).storage.get_episode_metadata([0, 1])
    assert (first["success"], first["language"], first["id"]) == (True, "lift é", 0)
    assert "language" not in second
    assert all(lost in caplog.text for lost in ("attrs/id", "masks best", "metadata algorithm"))
    again = offlinekit.open("mine/out-v0")
    for name in ("success", "language", "attrs/big"):
        assert_array_equal(again.columns[name], columns[name], strict=True)


def test_terminals_inside_an_episode_are_kept(flat, exported, caplog):
    dataset = offlinekit.open(flat(counting(4, [1, 2], [3])), boundaries="timeouts")
    assert exported(dataset)[0].terminations.tolist() == [False, True, True, False]
    assert "2 terminals inside episodes" in caplog.text


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("door-v3", [], "door-v3"),
        ("my door.1", [], "my_door_1-v0"),
        ("out", ["--dataset-id", "lab/door-v1"], "lab/door-v1"),
    ],
)
def test_the_id_outside_the_root(flat, run, output, options, expected):
    run("export", flat(rollouts([2])), "-o", output, "--to", "minari", *options)
    assert minari.MinariDataset(f"{output}/data").spec.dataset_id == expected


@pytest.mark.parametrize("bad", ["door", "../door-v0", "a/door-v0", "/lab/door-v0", "do.or-v0"])
def test_an_id_that_minari_would_refuse(flat, tmp_path, bad):
    with pytest.raises(UsageError, match="Give it the form"):
        offlinekit.export(flat(rollouts([2])), tmp_path / "out", to="minari", dataset_id=bad)


def test_a_name_that_would_break_the_listing_of_the_root(flat, root):
    with pytest.raises(UsageError, match="the path is the id"):
        offlinekit.export(flat(rollouts([2])), root / "door", to="minari")


def test_the_same_bytes_twice_and_only_a_dataset_is_replaced(recorded, tmp_path):
    source, out = recorded("0.5.3/hdf5-v0"), tmp_path / "out-v0"

    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    offlinekit.export(source, out, to="minari")
    first = contents()
    with offlinekit.workers(1):
        offlinekit.export(source, out, to="minari")
    assert contents() == first
    for mine in (out / "train.py", out / "data/notes.txt"):
        mine.write_text("mine")
        with pytest.raises(DataError, match="not replaced"):
            offlinekit.export(source, out, to="minari")
        assert contents() == first | {mine: b"mine"}
        mine.unlink()
    with pytest.raises(DataError, match="holds an input"):
        offlinekit.export(out, out, to="minari")
    (out / ".gitattributes").write_text("mine")
    offlinekit.export(source, out, to="minari")
    assert contents() == first | {out / ".gitattributes": b"mine"}


def test_the_step_limit_follows_resample(create, exported, root):
    folder = create({}, {"steps": 5})
    file = folder / "data/metadata.json"
    spec = gymnasium.spec("CartPole-v1").to_json()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"env_spec": spec}))
    assert exported(folder).storage.metadata["env_spec"] == spec
    slow = exported(offlinekit.resample(folder, every=3))
    assert slow.spec.env_spec.max_episode_steps == 167
    assert slow.recover_environment(eval_env=True).spec.max_episode_steps == 500
    assert offlinekit.open(root / "mine/out-v0").manifest.sources[0].step_limit == 167


def test_the_folders_above_an_export_become_namespaces(root, flat):
    (root / "lab").mkdir(parents=True)
    (root / "lab/namespace_metadata.json").write_text('{"description": "ours"}')
    offlinekit.export(flat(rollouts([2])), root / "lab/door/human-v0", to="minari")
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/door"]
    assert minari.namespace.get_namespace_metadata("lab") == {"description": "ours"}
    assert offlinekit.open(root).steps == 2


def test_names_units_timing_and_fps_come_back(tmp_path):
    source = offlinekit.open(droid.write_episode(tmp_path / "episode", 3))
    offlinekit.export(source, tmp_path / "out-v0", to="minari")
    back = offlinekit.open(tmp_path / "out-v0")
    assert back.manifest.sources[0].fps == 15
    assert back["infos/controller_info/movement_enabled"].description.timing == "before"
    for path, field in source.fields.items():
        assert replace(back[path].description, space=None) == field.description, path


@pytest.mark.parametrize("to", ["minari", "dice"])
def test_actions_that_were_made_changes_are_still_known_as_such(flat, tmp_path, to):
    named = offlinekit.edit(flat(counting(4, [3])), names={"actions": "shoulder.pos"})
    changes = offlinekit.edit(named, delta={"actions": "observations"})
    offlinekit.export(changes, tmp_path / "out", to=to)
    back = offlinekit.open(tmp_path / "out")["actions"].description
    assert back.form_of(0).is_change
    assert replace(back, space=None) == changes["actions"].description


def test_field_names_and_chooses(exported, create):
    source = create({"infos": {"junk": [1, 2, 3], "cost": [4, 5, 6]}})
    field = {
        "observations": "",
        "observations/x": "observations",
        "infos": "",
        "infos/paid": "infos/cost",
    }
    dataset = exported(source, field=field | {"rewards": "rewards * 2"})
    assert dataset[0].observations["x"].ravel().tolist() == [0, 1, 2, 3]
    assert dataset.observation_space["x"] == spaces.Box(0, np.inf, (1,), np.float32)
    assert {name: rows.tolist() for name, rows in dataset[0].infos.items()} == {"paid": [4, 5, 6]}
    assert dataset[0].rewards.tolist() == [2, 4, 6]
    assert exported(source, field={"paid": "infos/cost"})[0].infos["paid"].tolist() == [4, 5, 6]
