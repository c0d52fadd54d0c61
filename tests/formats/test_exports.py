"""What holds for every export: it reads back as it was, keeps to one side, and shows a change."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.base import limits
from offlinekit.formats import record, registry, seal
from offlinekit.training import Normalizer, Transitions
from tests.support import robomimic

FORMATS = registry.writable()
FOLDERS = [name for name in FORMATS if name not in ("dice", "dppo", "d4rl", "robomimic")]
OF_ONE_SIDE = [name for name in FORMATS if name not in ("robomimic", "rlds")]


def recording(seed=0, count=6):
    """Episodes of any length, which end in any way, and only some of which have a last state."""
    rng = np.random.default_rng(seed)

    def episode(number):
        steps = int(rng.integers(4, 9))
        last = np.arange(steps) == steps - 1
        return {
            "observations": rng.normal(size=(steps + 1, 3)).astype(np.float32),
            "actions": rng.uniform(-1, 1, (steps, 2)).astype(np.float32),
            "rewards": rng.random(steps).astype(np.float32),
            "terminals": last & (number % 3 != 1),
            "timeouts": last & (number % 3 != 0),
            "infos": {"cost": np.float32(np.arange(steps + 1) == steps)},
            "language": f"task {number % 2} é",
            "success": number % 2 == 0,
        }

    return offlinekit.from_episodes(map(episode, range(count)), fps=10)


def worked_on(seed):
    dataset = offlinekit.edit(recording(seed), names={"actions": "x,y"}, units={"actions": "m"})
    dataset = offlinekit.select(offlinekit.normalize(dataset), where_step="step != 2")
    dataset = offlinekit.mask(dataset, name="best", top=2)
    return offlinekit.mask(dataset, name="rich", where_step="rewards > 0.5")


def split(dataset):
    return offlinekit.mask(dataset, split={"train": 0.7, "valid": 0.3})


def output(folder, to, name="out"):
    return folder / (f"{name}.npz" if to in ("dice", "dppo") else name)


def export(dataset, folder, to, name="out", **options):
    offlinekit.export(dataset, output(folder, to, name), to=to, **options)
    return output(folder, to, name)


def exact(to):
    """The options by which frames lose nothing."""
    return {"image_codec": "png"} if to.startswith("lerobot") else {}


def remove_record(path):
    """Leave what any other tool could have written."""
    if path.is_dir():
        (path / seal.NAME).unlink()
    else:
        with h5py.File(path, "r+") as file:
            del file.attrs[seal.ATTRIBUTE]


def files_of(path):
    files = [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]
    return {file.relative_to(path.parent): file.read_bytes() for file in files}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("to", FORMATS)
def test_an_export_reads_back_as_it_was(tmp_path, to, seed):
    dataset = worked_on(seed)
    back = offlinekit.open(export(dataset, tmp_path, to))
    # Some formats write no infos unless they are asked to.
    expected = offlinekit.load(dataset, fields=list(back.fields))
    assert {"observations", "actions", "rewards"} <= back.fields.keys()
    np.testing.assert_equal(offlinekit.load(back), expected)
    for path, field in back.fields.items():
        assert (field.dtype, field.description) == (dataset[path].dtype, dataset[path].description)
        np.testing.assert_array_equal(back.successors(path)[:], dataset.successors(path)[:], path)
    np.testing.assert_equal(dict(back.columns), dict(dataset.columns))
    np.testing.assert_equal(dict(back.episode_masks), dict(dataset.episode_masks))
    np.testing.assert_array_equal(back.step_masks["rich"][:], dataset.step_masks["rich"][:])
    assert back.manifest.transforms == dataset.manifest.transforms


@pytest.mark.parametrize("to", FORMATS)
def test_an_export_normalizes_live_values_as_its_dataset_does(tmp_path, to):
    dataset = offlinekit.normalize(recording())
    normalizer = Normalizer.from_file(export(dataset, tmp_path, to))
    live = normalizer.observation(recording()["observations"][0])
    np.testing.assert_allclose(live, dataset["observations"][0], atol=1e-6)


def without_last_states():
    arrays = offlinekit.load(recording())
    del arrays["next_observations"], arrays["has_next"]
    return offlinekit.from_arrays(arrays, fps=10)


@pytest.mark.parametrize("to", FORMATS)
def test_no_export_invents_a_transition(tmp_path, to):
    dataset = without_last_states()
    back = export(dataset, tmp_path, to)
    assert len(Transitions(back)) == len(Transitions(dataset)) < dataset.steps


@pytest.mark.parametrize("to", ["d4rl", "robomimic", "ted", "minari"])
def test_made_up_successors_are_marked_in_the_format_itself(tmp_path, to):
    dataset = offlinekit.mix(without_last_states(), recording(1))
    path = export(dataset, tmp_path, to)
    remove_record(path)
    assert len(Transitions(path)) == len(Transitions(dataset)) < dataset.steps


@pytest.mark.parametrize("to", FORMATS)
def test_reading_options_go_by_the_names_and_episodes_of_the_dataset(tmp_path, to):
    dataset = worked_on(0)
    options = {"limit": 2, "keep": ["observations", "actions"]}
    back = offlinekit.open(export(dataset, tmp_path, to), **options)
    np.testing.assert_equal(offlinekit.load(back), offlinekit.load(dataset, **options))


@pytest.mark.parametrize("to", FORMATS)
def test_exporting_twice_equals_exporting_once(tmp_path, to):
    (tmp_path / "once").mkdir()
    (tmp_path / "twice").mkdir()
    once = export(offlinekit.edit(recording(1, 3), drop="infos"), tmp_path / "once", to)
    earlier = export(worked_on(0), tmp_path / "first", to)
    # A copy is known by its digests alone.
    copy = shutil.copytree if earlier.is_dir() else shutil.copyfile
    copy(earlier, output(tmp_path / "twice", to))
    twice = export(offlinekit.edit(recording(1, 3), drop="infos"), tmp_path / "twice", to)
    assert files_of(twice) == files_of(once)


def change_a_reward(path, dataset):
    """Overwrite the bytes of one reward, or of the largest file's middle if they are compressed."""
    files = [path] if path.is_file() else [f for f in path.rglob("[!.]*") if f.is_file()]
    reward = dataset["rewards"][1:2].tobytes()
    holding = [file for file in files if reward in file.read_bytes()]
    file = holding[0] if holding else max(files, key=lambda each: each.stat().st_size)
    content = bytearray(file.read_bytes())
    content[content.find(reward) if holding else len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("to", FORMATS)
def test_a_changed_export_is_found_and_is_neither_read_nor_replaced(tmp_path, to):
    path = export(recording(), tmp_path, to)
    assert seal.faults(path) == []
    change_a_reward(path, recording())
    changed = files_of(path)
    assert len(seal.faults(path)) == 1
    with pytest.raises(offlinekit.DataError, match="has changed since it was exported"):
        offlinekit.open(path)
    with pytest.raises(offlinekit.DataError):
        export(recording(), tmp_path, to)
    assert files_of(path) == changed


@pytest.mark.parametrize("to", ["d4rl", "ted"])
def test_damage_in_a_large_export_reaches_no_output(tmp_path, monkeypatch, to):
    monkeypatch.setattr(record, "_CHECKED_BYTES", 100)
    path = export(recording(), tmp_path, to)
    change_a_reward(path, recording())
    dataset = offlinekit.normalize(path)
    with pytest.raises(offlinekit.DataError, match="has changed since it was exported"):
        export(dataset, tmp_path, "d4rl", "next")
    with pytest.raises(offlinekit.DataError, match="has changed since it was exported"):
        offlinekit.save(dataset, tmp_path / "next")


def test_an_export_that_was_edited_on_purpose_is_read_as_it_now_is(tmp_path):
    path = export(recording(), tmp_path, "d4rl")
    with h5py.File(path, "r+"):
        pass
    assert seal.faults(path) == []
    with h5py.File(path, "r+") as file:
        file["rewards"][:] = 7
    edited = offlinekit.open(path, accept_edits=True)
    assert set(edited["rewards"][:]) == {7} and not edited.metadata


def test_a_split_that_robomimic_added_to_an_export_is_read(tmp_path):
    path = export(recording(), tmp_path, "robomimic")
    with h5py.File(path, "r+") as file:
        file["mask/valid"] = np.array([b"demo_1"])
    assert np.flatnonzero(offlinekit.open(path).episode_masks["valid"]).tolist() == [1]


@pytest.mark.parametrize("to", ["minari", "ted", "aloha"])
def test_a_file_that_was_added_is_kept_and_changes_no_reading(tmp_path, to):
    path = export(worked_on(0), tmp_path, to)
    (path / "README.md").write_text("mine")
    assert "rich" in offlinekit.open(path).step_masks
    with pytest.raises(offlinekit.DataError):
        export(recording(), tmp_path, to)
    assert (path / "README.md").read_text() == "mine"


def test_a_record_cannot_name_a_file_elsewhere(tmp_path):
    path = export(recording(), tmp_path, "minari")
    stored = json.loads((path / seal.NAME).read_text())
    stored["files"]["../other"] = [1, "0"]
    (path / seal.NAME).write_text(json.dumps(stored))
    with pytest.raises(offlinekit.DataError, match="outside it"):
        offlinekit.open(path)


def test_the_id_and_the_inner_folder_of_an_export_read_back_too(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    path = export(worked_on(0), tmp_path, "minari", "mine-v0")
    for name in ("mine-v0", path / "data", path / "data/main_data.hdf5"):
        assert "rich" in offlinekit.open(name).step_masks


def origins(dataset):
    return sorted(set(dataset.columns["source_episode"].tolist()))


@pytest.mark.parametrize("to", FORMATS)
def test_held_out_episodes_are_written_only_where_trainers_know_them(tmp_path, to):
    dataset = split(recording())
    back = offlinekit.open(export(dataset, tmp_path, to))
    training = offlinekit.select(dataset, mask="train")
    assert origins(offlinekit.select(back, mask="train")) == origins(training)
    assert origins(back) == origins(training if to in OF_ONE_SIDE else dataset)
    assert offlinekit.open(export(dataset, tmp_path, to, "all", mask="all")).episodes == 6


@pytest.mark.parametrize("to", FORMATS)
def test_split_in_the_name_writes_each_side(tmp_path, to):
    dataset = split(recording())
    export(dataset, tmp_path, to, "set-{split}")
    for side in ("train", "valid"):
        back = offlinekit.open(output(tmp_path, to, f"set-{side}"))
        assert origins(back) == origins(offlinekit.select(dataset, mask=side))


def test_a_side_keeps_no_mask_of_the_sides_that_it_lacks(tmp_path):
    assert [*offlinekit.open(export(split(recording()), tmp_path, "d4rl")).episode_masks] == [
        "train"
    ]


def test_a_training_side_that_has_no_mask_is_called_train(tmp_path):
    dataset = offlinekit.mask(recording(), name="val_unseen", episodes="0:2")
    export(dataset, tmp_path, "d4rl", "{split}")
    assert origins(offlinekit.open(tmp_path / "train")) == [2, 3, 4, 5]
    with h5py.File(export(dataset, tmp_path, "robomimic")) as file:
        assert len(file["mask/train"]) == 4
    with pytest.raises(offlinekit.DataError, match="is not split"):
        export(recording(), tmp_path, "d4rl", "{split}")


def test_the_figures_beside_a_held_out_side_are_those_of_the_training_side():
    dataset = split(recording())
    arrays = offlinekit.export(dataset, to="dice", mask="valid")
    training = offlinekit.select(dataset, mask="train")["observations"][:]
    assert len(arrays["observations"]) == dataset.steps - len(training)
    np.testing.assert_allclose(arrays["observation_mean"], training.mean(0), atol=1e-6)


@pytest.mark.parametrize("to", FORMATS)
def test_nan_is_written_only_if_that_is_asked_for(tmp_path, to):
    arrays = offlinekit.load(recording())
    arrays["actions"][3, 1] = np.nan
    dataset = offlinekit.from_arrays(arrays, fps=10)
    with pytest.raises(offlinekit.DataError, match="actions holds NaN"):
        export(dataset, tmp_path, to)
    assert not list(tmp_path.iterdir())
    back = offlinekit.open(export(dataset, tmp_path, to, allow_nan=True))
    assert np.isnan(back["actions"][3, 1])


def test_a_step_mask_reaches_the_trainer_as_an_array():
    dataset = worked_on(0)
    arrays = offlinekit.export(dataset, to="d4rl")
    np.testing.assert_array_equal(arrays["mask_rich"], dataset["rewards"][:] > 0.5)


def test_an_observation_that_has_no_place_is_refused(tmp_path):
    words = {"state": np.zeros((2, 1)), "mission": np.array(["go", "stop"])}
    dataset = offlinekit.from_episodes([{"observations": words, "actions": np.zeros((2, 1))}])
    with pytest.raises(offlinekit.DataError, match="no place for observations/mission"):
        export(dataset, tmp_path, "ted")
    assert not list(tmp_path.iterdir())
    export(offlinekit.open(dataset, drop="observations/mission"), tmp_path, "ted")


def test_what_field_put_in_the_place_of_a_field_is_what_is_read(tmp_path):
    dataset = offlinekit.normalize(recording(), field={"actions": "standard"})
    path = export(dataset, tmp_path, "robomimic", field={"actions": "actions * 2"})
    np.testing.assert_array_equal(offlinekit.open(path)["actions"][:], dataset["actions"][:] * 2)
    with pytest.raises(offlinekit.OfflinekitError):
        Normalizer.from_file(path).action(np.zeros(2))


@pytest.mark.parametrize("to", ["d4rl", "robomimic"])
def test_an_export_opens_though_its_arrays_pass_the_limit_on_inputs(tmp_path, monkeypatch, to):
    metadata = {f"settings/option_{number}": np.array(number) for number in range(30)}
    path = export(replace(recording(), metadata=metadata), tmp_path, to)
    monkeypatch.setattr(limits, "MAX_FIELDS", 20)
    assert offlinekit.open(path).metadata == metadata


def test_short_episodes_with_no_next_observations_stay_apart(tmp_path):
    lengths = [1, 1, 2, 1, 3, 1] * 20
    steps = sum(lengths)
    terminals = np.isin(np.arange(steps), np.cumsum(lengths)[:-1] - 1)
    hands = np.random.default_rng(0).integers(12, 22, (steps, 3))
    dataset = offlinekit.from_arrays({"observations": hands, "terminals": terminals}, lengths)
    assert offlinekit.open(export(dataset, tmp_path, "d4rl")).lengths.tolist() == lengths


@pytest.mark.parametrize("to", FOLDERS)
def test_git_is_kept_when_an_export_is_replaced(tmp_path, to):
    path = export(recording(), tmp_path, to)
    (path / ".git").mkdir()
    (path / ".git/HEAD").write_text("main")
    assert offlinekit.open(export(recording(count=2), tmp_path, to)).episodes == 2
    assert (path / ".git/HEAD").read_text() == "main"


@pytest.mark.parametrize("to", FOLDERS)
def test_a_folder_with_no_record_is_not_replaced(tmp_path, to):
    path = export(recording(), tmp_path, to)
    (path / seal.NAME).unlink()
    before = files_of(path)
    with pytest.raises(offlinekit.DataError):
        export(recording(count=2), tmp_path, to)
    assert files_of(path) == before


def absorbed():
    return offlinekit.absorb(recording(), style="dac")


def mixture():
    narrow = offlinekit.edit(recording(1, 2), slice={"observations": [0, 1]})
    return offlinekit.mix(expert=narrow, offline=recording(2, 3), pad=True, balance=True)


def independent():
    rows = np.random.default_rng(0).normal(size=(9, 2, 3)).astype(np.float32)
    steps = ({"observations": each, "actions": each[:1], "rewards": each[:1, 0]} for each in rows)
    dataset = offlinekit.from_episodes(steps, fps=10)
    sources = (replace(dataset.manifest.sources[0], independent=True),)
    columns = {**dataset.columns, "initial": np.zeros(dataset.episodes, bool)}
    return replace(dataset, columns=columns, manifest=replace(dataset.manifest, sources=sources))


def discrete():
    episodes = [
        {
            "observations": np.arange(steps + 1),
            "actions": np.arange(steps) % 2,
            "rewards": np.ones(steps, "f4"),
        }
        for steps in (1, 3, 1)
    ]
    return offlinekit.from_episodes(episodes, fps=10)


def with_camera():
    def episode(steps):
        frames = np.random.default_rng(steps).integers(0, 255, (steps, 32, 32, 3), np.uint8)
        observed = {"images": {"top": frames}, "state": np.ones((steps, 2), np.float32)}
        return {"observations": observed, "actions": np.ones((steps, 2), np.float32)}

    return offlinekit.from_episodes(map(episode, (3, 2)), fps=10)


@pytest.mark.parametrize("make", [absorbed, mixture, independent, discrete, with_camera])
@pytest.mark.parametrize("to", FORMATS)
def test_other_kinds_of_dataset_read_back_too(tmp_path, to, make):
    if (to, make) in (("dice", with_camera), ("aloha", discrete)):
        with pytest.raises(offlinekit.DataError):
            export(make(), tmp_path, to)
        return
    dataset = make()
    back = offlinekit.open(export(dataset, tmp_path, to, **exact(to)))
    assert set(dataset.paths("observations") + dataset.paths("actions")) <= back.fields.keys()
    np.testing.assert_equal(
        offlinekit.load(back), offlinekit.load(dataset, fields=list(back.fields))
    )
    np.testing.assert_equal(dict(back.columns), dict(dataset.columns))
    np.testing.assert_array_equal(back.ends_in_loop, dataset.ends_in_loop)
    assert back.is_independent == dataset.is_independent
    assert back.manifest.shares == dataset.manifest.shares
    for path, variable in back.variables.items():
        if dataset.variables[path].real is not None:
            np.testing.assert_array_equal(variable.real[:], dataset.variables[path].real[:])


def contents_of(path):
    """Return the bytes of each file, but for HDF5 the arrays and attributes, and no record."""
    found = {}
    for name, content in files_of(path).items():
        if h5py.is_hdf5(path.parent / name):
            found[name] = robomimic.contents(path.parent / name)
        elif name.name != seal.NAME:
            found[name] = content
    return found


@pytest.mark.parametrize("has_record", [False, True])
@pytest.mark.parametrize("make", [recording, with_camera])
@pytest.mark.parametrize("to", [name for name in FORMATS if name not in ("dice", "dppo")])
def test_from_a_format_to_itself_nothing_changes(tmp_path, to, make, has_record):
    # Without a record, the last row of an info is not known to be there.
    dataset = make() if make is with_camera else offlinekit.edit(make(), drop="infos")
    first = export(dataset, tmp_path / "first", to, **exact(to))
    if not has_record:
        remove_record(first)
    second = export(first, tmp_path / "second", to)
    np.testing.assert_equal(contents_of(second), contents_of(first))


def test_a_field_that_was_written_twice_is_read_once(tmp_path):
    dataset = offlinekit.edit(
        recording(), rename={"actions": "actions/move", "infos/cost": "actions/grip"}
    )
    path = export(dataset, tmp_path, "robomimic", field={"actions": "actions/move"})
    assert offlinekit.open(path).fields.keys() == dataset.fields.keys()
