"""What a field says of itself is stored, and follows its rows through stages."""

import json

import h5py
import numpy as np
import pytest

import offlinekit as ok
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, disagreement, joined_description
from offlinekit.fields.meaning import Meaning
from offlinekit.storage.media.pictures import recognised
from tests.support.data import write_hdf5
from tests.support.rules import manifest_of


@pytest.fixture
def dataset(tmp_path):
    arrays = {
        "observations/tokens": np.ones((6, 64, 32), np.float32),
        "observations/tiles": np.ones((6, 7, 7, 3), np.uint8),
        "actions": np.arange(12.0).reshape(6, 2),
        "rewards": np.ones(6),
        "terminals": np.arange(6) % 3 == 2,
        "infos/height": np.arange(6.0),
    }
    write_hdf5(tmp_path / "in.hdf5", arrays)
    return ok.open(tmp_path / "in.hdf5")


def describing(dataset, path, **changes):
    return dataset.with_rows({path: views.described(dataset[path], **changes)})


def test_names_units_and_timing_survive_a_stage(dataset, tmp_path):
    dataset = describing(dataset, "actions", names=["x", "grip"], units=["m", ""])
    dataset = describing(dataset, "infos/height", units="mm", timing="after")
    ok.save(dataset, tmp_path / "a.hdf5")
    ok.save(ok.select(tmp_path / "a.hdf5", first=2), tmp_path / "b.hdf5")
    back = ok.open(tmp_path / "b.hdf5")
    assert back["actions"].description == Meaning(names=("x", "grip"), units=("m", ""))
    assert back["infos/height"].description == Meaning(units="mm", timing="after")


@pytest.mark.parametrize(("name", "kind"), [("tokens", "float"), ("tiles", "image")])
@pytest.mark.parametrize("shard_size", [None, "3steps"])
def test_a_declared_kind_overrides_the_shape(dataset, tmp_path, name, kind, shard_size):
    path = f"observations/{name}"
    assert dataset[path].kind != kind
    ok.save(describing(dataset, path, kind=kind), tmp_path / "a", shard_size=shard_size)
    back = ok.open(tmp_path / "a")
    assert back[path].kind == back.successors(path).kind == kind
    assert back[path].channel_axis == (2 if kind == "image" else None)


def test_unknown_manifest_keys_survive_a_rewrite(dataset, tmp_path):
    ok.save(dataset, tmp_path / "a.hdf5")
    manifest = manifest_of(tmp_path / "a.hdf5")
    manifest["licence"] = {"id": "CC0"}
    manifest["sources"][0] |= {"robot": "arm", "fps": 15}
    manifest["fields"][0]["frame"] = "base"
    with h5py.File(tmp_path / "a.hdf5", "r+") as file:
        file.attrs["manifest"] = json.dumps(manifest)
        del file.attrs["manifest_digest"]
    ok.save(
        ok.select(ok.open(tmp_path / "a.hdf5", accept_edits=True), first=2), tmp_path / "b.hdf5"
    )
    after = manifest_of(tmp_path / "b.hdf5")
    assert after["licence"] == {"id": "CC0"}
    assert after["sources"] == manifest["sources"]
    assert after["fields"][0]["frame"] == "base"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"names": ["x"]}, "2 columns, but 1 names"),
        ({"names": "xy"}, "list of texts"),
        ({"kind": "image"}, "float, not image"),
        ({"timing": "during"}, "before or after"),
    ],
)
def test_a_description_must_fit(changes, cause):
    with pytest.raises(ValueError, match=cause):
        views.described(ArrayField(np.zeros((3, 2))), **changes)


def test_joined_fields_keep_what_is_not_disputed():
    plain = ArrayField(np.zeros((3, 2)))
    metres = views.described(plain, names=["x", "y"], units="m", timing="before")
    feet = views.described(metres, units="ft")
    assert views.concatenate([metres, plain]).description == Meaning(None, ("x", "y"), "m")
    assert views.concatenate([metres, feet]).description.units is None
    assert disagreement(metres, feet) == "the units m against ft"
    assert disagreement(metres, plain) is None
    joined = joined_description([metres, plain])
    assert (joined.names, joined.units) == (("x", "y", "", ""), ("m", "m", "", ""))
    assert joined.of_columns([2, 1]).names == ("", "y")


def test_text_that_is_joined_with_bytes_becomes_bytes():
    text, blobs = ArrayField(np.array(["é"], object)), recognised([b"\xff\0"], "blobs")
    joined = views.concatenate([text, blobs])
    assert (joined.kind, joined[:].tolist()) == ("bytes", [b"\xc3\xa9", b"\xff\0"])


def test_fps_is_recorded_where_the_source_has_none(dataset, run):
    run("convert", "in.hdf5", "-o", "plain.hdf5")
    assert "fps" not in manifest_of("plain.hdf5")["sources"][0]
    for source in ("in.hdf5", "plain.hdf5"):
        run("select", source, "--first", 2, "--fps", 12.5, "-o", "a.hdf5")
        assert manifest_of("a.hdf5")["sources"][0]["fps"] == 12.5
    run("convert", "a.hdf5", "--fps", 12.5, "-o", "b.hdf5")
    assert "states 12.5" in run("convert", "a.hdf5", "--fps", 30, "-o", "b.hdf5", status=1).stderr
