"""What an earlier release stored opens, whole, in this one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit as ok
from offlinekit.fields.meaning import CHANGED, Origin
from offlinekit.training import Normalizer
from tests.fixtures.v2.facts import make as chains
from tests.support.data import read_hdf5
from tests.support.rules import assert_canonical, manifest_of

FIXTURES = Path(__file__).parents[2] / "fixtures"
V1, V2, FACTS = FIXTURES / "v1", FIXTURES / "v2", FIXTURES / "v2/facts"
EXPECTED = dict(np.load(V2 / "expected.npz"))
FOLDERS = [index.parent for index in FIXTURES.glob("v*/**/index.json")]
STORED = sorted([*FOLDERS, *(f for f in FIXTURES.glob("v*/**/*.hdf5") if f.parent not in FOLDERS)])


def files_of(stored):
    return sorted(stored.glob("*.hdf5")) if stored.is_dir() else [stored]


def facts_of(dataset):
    """All that the manifest says, but for what is only a record."""
    manifest = json.loads(json.dumps(dataset.to_json()))
    del manifest["history"]
    for source in manifest["sources"]:
        del source["digest"]
    return manifest


@pytest.mark.parametrize("stored", STORED, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_nothing_is_lost_in_reading_and_writing_again(tmp_path, stored):
    assert not [each for each in ok.check(stored)["findings"] if each["severity"] == "error"]
    ok.convert(stored, tmp_path / "again.hdf5")
    again = assert_canonical(tmp_path / "again.hdf5")
    parts = [assert_canonical(file) for file in files_of(stored)]
    # What is not per step is right in `index.h5`, where there is one.
    whole = read_hdf5(stored / "index.h5") if (stored / "index.h5").exists() else parts[0]
    in_parts = {path for part in parts for path in part if not path.startswith("metadata/")}
    assert again.keys() == in_parts | whole.keys()
    for path, values in again.items():
        if path.startswith("metadata/") or (path in whole and whole is not parts[0]):
            np.testing.assert_array_equal(values, whole[path], strict=True)
        elif not path.startswith("episodes/missing/"):
            np.testing.assert_equal(list(values), [row for part in parts for row in part[path]])
            assert values.dtype == parts[0][path].dtype

    old, new = manifest_of(files_of(stored)[0]), manifest_of(tmp_path / "again.hdf5")
    listed = json.loads((stored / "index.json").read_text())["manifest"] if stored.is_dir() else old
    for key in ("history", "tags", "spaces"):
        assert new[key] == listed[key]
    assert sorted(new["transforms"], key=str) == sorted(old["transforms"], key=str)
    entries = {entry["path"]: entry for entry in new["fields"]}
    for before in old["fields"]:
        after = entries[before["path"]]
        assert all(after[key] == value for key, value in before.items() if key != "digest")
    assert facts_of(ok.open(tmp_path / "again.hdf5")) == facts_of(ok.open(stored))


def test_a_newer_version_is_refused_with_advice(run):
    with h5py.File(shutil.copy(V1 / "mixture.hdf5", "newer.hdf5"), "r+") as file:
        file.attrs["format_version"] = 4
    index = shutil.copytree(V1 / "shards", Path("newer")) / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 4}))
    for name in ("newer.hdf5", "newer"):
        assert "Upgrade offlinekit" in run("info", name, status=1).stderr


# Version 1


def test_the_fixtures_use_every_part_of_the_format():
    files = [assert_canonical(V1 / name) for name in ("grouped.hdf5", "mixture.hdf5")]
    parts = ["observations/", "actions/", "rewards", "terminals", "timeouts", "absorbing"]
    parts += ["returns_to_go", "timesteps", "sample_weights", "next_actions", "infos/"]
    parts += ["masks/episodes/", "masks/steps/", "metadata/sources/"]
    columns = ["length", "final/", "has_final/", "initial", "end", "source", "source_episode"]
    columns += ["first_step", "expert", "label", "source_weight", "success", "seed", "task"]
    columns += ["language", "segments", "attrs/", "missing/"]
    for part in (*parts, *(f"episodes/{column}" for column in columns)):
        assert any(key.startswith(part) for file in files for key in file), part
    assert {end for file in files for end in file["episodes/end"]} == {0, 1, 2, 3, 4}


def test_values():
    loaded = ok.load(V1 / "grouped.hdf5")
    assert loaded["next_observations/mission"].tolist() == ["é", "", "日本", "e", "g", "g"]
    assert loaded["has_next"].tolist() == [True, True, True, False, True, False]
    dataset = ok.open(V1 / "grouped.hdf5")
    assert dataset.columns["seed"].tolist() == [2**64 - 1, 2**64 - 1, 0]
    assert dataset.metadata["name"] == "grün" and dataset.missing["language"].tolist() == [
        False,
        False,
        True,
    ]


def test_recorded_transforms_and_statistics():
    figures = json.loads((V1 / "stats.json").read_text())["fields"]["observations"]
    state = np.float32([7, figures["mean"][1], 1000])
    assert Normalizer.from_file(V1 / "mixture.hdf5").observation(state) == pytest.approx(
        [7, 0, 1.5, 0], abs=1e-5
    )
    dataset = ok.edit(V1 / "grouped.hdf5", keep=["observations/state", "rewards"])
    rewards = json.loads((V1 / "stats.json").read_text())["fields"]["rewards"]
    result = ok.normalize(dataset, field="rewards", stats=V1 / "stats.json")
    assert result["rewards"][0] == pytest.approx(-rewards["mean"][0] / rewards["std"][0])


def test_a_recipe(tmp_path):
    ok.run(V1 / "recipe.toml", tmp_path, {"data": V1 / "grouped.hdf5", "count": 1})
    # The best episode holds the rewards 5 and 6, of a range from 0 to 6.
    assert ok.load(tmp_path / "dataset.hdf5")["rewards"] == pytest.approx([2 / 3, 1], 1e-5)


# Version 2


def assert_frames(actual, path, rows=slice(None)):
    """Another FFmpeg may round the colours of a video differently."""
    is_video = path.endswith(("h264", "av1", "copied"))
    assert actual.dtype == EXPECTED[path].dtype
    np.testing.assert_allclose(actual, EXPECTED[path][rows], atol=3 * is_video)


def test_frames_and_descriptions():
    loaded, dataset = ok.load(V2 / "frames.hdf5"), ok.open(V2 / "frames.hdf5")
    for path in EXPECTED:
        assert_frames(loaded[path], path)
    encodings = {field.encoding for field in dataset.fields.values()}
    assert encodings == {None, "jpeg", "png", "h264", "av1", "mpeg4"}
    assert dataset.successors("infos/packet")[2:4].tolist() == [b"\xff\x03\0", b"\0"]
    tokens, depth = dataset["infos/tokens"].description, dataset["infos/depth"].description
    assert (tokens.kind, tokens.timing) == ("float", "after")
    assert (depth.kind, depth.units, depth.timing) == ("image", "mm", "before")
    assert dataset.to_json()["later"] == 3
    assert dataset["observations/state"].description.names == ("x", "turn")
    assert dataset.manifest.sources[0].fps == 15


def test_thin_files_and_edits_of_pictures():
    thin, av1 = ok.load(V2 / "thin.hdf5"), "observations/av1"
    with h5py.File(V2 / "thin.hdf5") as file:
        assert file[f"{av1}/holders"].asstr()[:, 0].tolist() == ["frames.hdf5", "shards"]
    for path in (av1, f"next_{av1}"):
        assert_frames(thin[path], path, [0, 1, 4, 5] * 2)
        assert_frames(ok.load(V2 / "thin-shards")[path], path)
    raw = {"camera": EXPECTED["observations/camera"][0], "av1": thin[av1][0]}
    replayed = Normalizer.from_file(V2 / "thin.hdf5").observation(raw)["camera"]
    np.testing.assert_allclose(replayed, thin["observations/camera"][0], atol=1)


def test_a_thin_field_with_transforms():
    camera = "observations/camera"
    with h5py.File(V2 / "scaled.hdf5") as file:
        assert f"{camera}/transforms" in file
    assert (ok.load(V2 / "scaled.hdf5")[camera] == (EXPECTED[camera] / 2).clip(10, 100)).all()


# Version 3


@pytest.mark.parametrize("name", ["mixture.hdf5", "shards", "thin.hdf5", "thin-of-shards.hdf5"])
def test_the_facts_that_version_3_stores(name):
    dataset = ok.open(FIXTURES / "v3" / name)
    assert forms_of(dataset, "actions") == ["per-step", ""]
    assert forms_of(dataset, "observations") == ["", *["quat-wxyz xyz"] * 4]
    assert dataset["returns_to_go"].description.origin == Origin("to-go", "rewards", 0.9)
    assert dataset["infos/camera"].description.lossy == ("jpeg:80" if "shards" in name else None)
    assert dataset.manifest.shares.groups == ((0, 1, 2),)
    assert dataset.columns["source"].tolist() == [0, 0, 1, 1]
    assert dataset.metadata == {"sources/0/seed": 0, "sources/1/seed": 1}


# The facts that version 2 had only in its history

NAMES = [chain.__name__ for chain in [*chains.FILES, chains.sharded]]


def stored_fact(name):
    return ok.open(FACTS / (name if name == "sharded" else f"{name}.hdf5"))


def forms_of(dataset, path):
    return [str(form) for form in dataset[path].description.forms]


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Return what one of the chains gives in this release."""
    monkeypatch.chdir(tmp_path)
    return lambda name: getattr(chains, name)()


@pytest.mark.parametrize("name", NAMES)
def test_an_old_file_has_the_facts_of_a_new_one(fresh, name):
    old, new = stored_fact(name), fresh(name)
    assert old.manifest.shares == new.manifest.shares
    assert old.manifest.rewards_are_original == new.manifest.rewards_are_original
    assert old.manifest.absorbing_style == new.manifest.absorbing_style
    assert list(old.fields) == list(new.fields)
    for path, variable in new.variables.items():
        for fact in ("origin", "forms", "lossy"):
            assert getattr(old[path].description, fact) == getattr(variable.meaning, fact), path
        assert (old.variable(path).real is None) == (variable.real is None)
        steps = [each.manifest.affines_by_source(path) for each in (old, new)]
        assert [len(each) for each in steps[0]] == [len(each) for each in steps[1]]


@pytest.mark.parametrize("name", ["balanced", "nested", "appended", "own_weights", "sharded"])
def test_an_old_mixture_keeps_its_balance_as_a_new_one_does(fresh, name):
    old, new = (ok.select(each, first=2) for each in (stored_fact(name), fresh(name)))
    np.testing.assert_allclose(old.columns["source_weight"], new.columns["source_weight"])


def test_the_shares_of_nested_mixtures():
    assert stored_fact("nested").manifest.shares.groups == ((1, 2, 3), (3, 4, 5), (0, 1, 3, 5))
    cut = ok.select(stored_fact("nested"), first=2)
    masses = np.bincount(cut.columns["source"], cut.columns["source_weight"] * cut.lengths)
    assert masses / masses.sum() == pytest.approx([1 / 3, *[1 / 6] * 4])
    assert stored_fact("own_weights").manifest.shares.groups == ()


def test_derived_fields_follow_their_renamed_sources():
    old = stored_fact("sums")
    assert old["infos/risk_ahead"].description.origin == Origin("to-go", "infos/risk", 0.9)
    shifted = ok.edit(old, shift={"infos/risk": 1})
    assert shifted["infos/risk_ahead"][2:4] == pytest.approx([3 + 0.9 * 4, 4])
    assert stored_fact("own_sums")["returns_to_go"].description.origin == CHANGED
    weights = stored_fact("weighted")["sample_weights"]
    assert weights.description.origin == Origin("advantage", "rewards", 0.5)


def test_forms():
    assert forms_of(stored_fact("deltas"), "actions") == ["from-state"] * 2 + [""] * 3 + [
        "per-step"
    ]
    assert forms_of(stored_fact("rotations"), "actions") == [""] * 3 + ["6d ZYX"] * 6 + [""] * 3
    assert forms_of(stored_fact("padded"), "actions") == ["per-step", *[""] * 5, "per-step"]


def test_an_old_file_is_not_joined_with_what_disagrees():
    other_discount = ok.edit(ok.derive(chains.log(), returns_to_go=True), drop="infos")
    with pytest.raises(ok.DataError, match="discount"):
        ok.mix(ok.edit(stored_fact("sums"), drop="infos"), other_discount)
    other_axes = ok.edit(chains.arm(), rotation={"actions[3:6]": "euler:6d"}, pad={"actions": 12})
    with pytest.raises(ok.DataError, match="ZYX"):
        ok.mix(ok.normalize(stored_fact("rotations"), field="actions", inverse=True), other_axes)


def test_the_normalizer_of_an_old_file_gives_the_raw_action():
    old = stored_fact("rotations")
    action = Normalizer.from_file(FACTS / "rotations.hdf5", raw=True).action(old["actions"][:])
    np.testing.assert_allclose(action, chains.arm()["actions"][:], atol=1e-9)


def test_an_undone_normalization_leaves_no_transform():
    old = stored_fact("undone")
    assert [step.field for step in old.manifest.transforms] == ["observations"]
    assert old.manifest.rewards_are_original
    assert not stored_fact("rewarded").manifest.rewards_are_original


def test_masks_of_any_names_are_known_as_one_split():
    old = stored_fact("split")
    leaking = replace(old, episode_masks={"fit": np.ones(3, bool), "score": np.ones(3, bool)})
    assert "split-leak" in [finding["code"] for finding in ok.check(leaking)["findings"]]


def test_episodes_are_counted_as_qlearning_dataset_counts_them():
    first_three = ok.mix(expert=stored_fact("qlearning"), expert_episodes=3)
    assert first_three.columns["source_episode"].tolist() == [0, 2]


@pytest.mark.parametrize("name", ["lossy", "lossy-thin"])
def test_old_frames_are_not_encoded_again_with_their_own_setting(tmp_path, name):
    ok.convert(FACTS / f"{name}.hdf5", tmp_path / "again.hdf5", image_codec="jpeg:70")
    assert ok.diff(FACTS / "lossy.hdf5", tmp_path / "again.hdf5")["same"]
