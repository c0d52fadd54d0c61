"""What an earlier release stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.training import Normalizer
from tests.support.data import read_hdf5
from tests.support.rules import assert_canonical, manifest_of

V1 = Path(__file__).parents[2] / "fixtures/v1"


@pytest.mark.parametrize(
    ("stored", "whole"), [("grouped.hdf5",) * 2, ("mixture.hdf5",) * 2, ("shards", "mixture.hdf5")]
)
def test_nothing_is_lost_in_reading_and_writing_again(tmp_path, stored, whole):
    offlinekit.convert(V1 / stored, tmp_path / "again.hdf5")
    again, original = assert_canonical(tmp_path / "again.hdf5"), read_hdf5(V1 / whole)
    assert again.keys() == original.keys()
    for key, values in original.items():
        np.testing.assert_array_equal(again[key], values, strict=True)
    assert manifest_of(tmp_path / "again.hdf5") | {"version": ""} == manifest_of(V1 / whole) | {
        "version": ""
    }


def test_the_fixtures_use_every_part_of_the_format():
    files = [read_hdf5(V1 / name) for name in ("grouped.hdf5", "mixture.hdf5")]
    parts = [
        "observations/",
        "actions/",
        "rewards",
        "terminals",
        "timeouts",
        "absorbing",
        "returns_to_go",
        "timesteps",
        "sample_weights",
        "next_actions",
        "infos/",
        "masks/episodes/",
        "masks/steps/",
        "metadata/sources/",
    ]
    columns = [
        "length",
        "final/",
        "has_final/",
        "initial",
        "end",
        "source",
        "source_episode",
        "first_step",
        "expert",
        "label",
        "source_weight",
        "success",
        "seed",
        "task",
        "language",
        "segments",
        "attrs/",
        "missing/",
    ]
    for part in (*parts, *(f"episodes/{column}" for column in columns)):
        assert any(key.startswith(part) for file in files for key in file), part
    assert {end for file in files for end in file["episodes/end"]} == {0, 1, 2, 3, 4}


def test_values():
    loaded = offlinekit.load(V1 / "grouped.hdf5")
    assert loaded["next_observations/mission"].tolist() == ["é", "", "日本", "e", "g", "g"]
    assert loaded["has_next"].tolist() == [True, True, True, False, True, False]
    dataset = offlinekit.open(V1 / "grouped.hdf5")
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
    dataset = offlinekit.edit(V1 / "grouped.hdf5", keep=["observations/state", "rewards"])
    rewards = json.loads((V1 / "stats.json").read_text())["fields"]["rewards"]
    result = offlinekit.normalize(dataset, field="rewards", stats=V1 / "stats.json")
    assert result["rewards"][0] == pytest.approx(-rewards["mean"][0] / rewards["std"][0])


def test_a_recipe(tmp_path):
    offlinekit.run(V1 / "recipe.toml", tmp_path, {"data": V1 / "grouped.hdf5"})
    # The best two episodes hold rewards 4, 5 and 6, of a range from 0 to 6.
    assert offlinekit.load(tmp_path / "dataset.hdf5")["rewards"] == pytest.approx(
        [1 / 3, 2 / 3, 1], 1e-5
    )


def test_a_newer_version_is_refused_with_advice(run):
    with h5py.File(shutil.copy(V1 / "mixture.hdf5", "newer.hdf5"), "r+") as file:
        file.attrs["format_version"] = 3
    index = shutil.copytree(V1 / "shards", Path("newer")) / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 3}))
    for name in ("newer.hdf5", "newer"):
        assert (
            "version 3, and this offlinekit reads up to version 2. Upgrade"
            in run("info", name, status=1).stderr
        )
