import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.storage import blocks
from offlinekit.storage.hdf5 import writer as compressing
from tests.support.data import GOLDEN, counting
from tests.support.processes import command
from tests.support.rules import assert_canonical, manifest_of


@pytest.fixture
def pictures(flat):
    images = np.random.default_rng(0).integers(0, 9, (9, 16, 16, 3), np.uint8)
    text = np.array([f"step {i}" for i in range(9)], object)
    return flat(counting(9, [3], [8], **{"infos/camera": images, "infos/note": text}))


def test_the_same_bytes_whatever_the_process_the_jobs_and_the_folder(pictures, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.copy(pictures, tmp_path / "elsewhere")
    command("convert", pictures.name, "-o", "a.hdf5", "--jobs", 1, cwd=tmp_path)
    command("convert", moved, "-o", tmp_path / "b.hdf5", "--jobs", 3)
    assert (tmp_path / "a.hdf5").read_bytes() == (tmp_path / "b.hdf5").read_bytes()


@pytest.mark.parametrize(
    ("compression", "filters"),
    [
        ("auto", [None, "gzip"]),
        ("none", [None, None]),
        ("gzip", ["gzip"] * 2),
        ("lzf", ["lzf"] * 2),
    ],
)
def test_compression_changes_neither_values_nor_digests(
    pictures, run, monkeypatch, compression, filters
):
    run("convert", pictures, "-o", "plain.hdf5")
    monkeypatch.setattr(blocks, "PIECE_BYTES", 1000)
    monkeypatch.setattr(compressing, "_CHUNK_BYTES", 8)
    run("convert", pictures, "-o", "other.hdf5", "--compression", compression)
    np.testing.assert_equal(assert_canonical("other.hdf5"), assert_canonical("plain.hdf5"))
    assert manifest_of("other.hdf5") == manifest_of("plain.hdf5")
    with h5py.File("other.hdf5", libver=("earliest", "v110")) as file:
        arrays = file["observations"], file["infos/camera"]
        assert [array.compression for array in arrays] == filters
        assert arrays[1].chunks in ((1, 16, 16, 3), None) and (arrays[0].chunks is None) == (
            filters[0] is None
        )


def test_unchanged_frames_are_copied_as_they_are_stored(flat, run):
    images = np.random.default_rng(0).integers(0, 9, (4, 16, 16, 3), np.uint8)
    with h5py.File(path := flat(counting(4, [1, 3])), "r+") as file:
        file.create_dataset("infos/camera", data=images, chunks=(1, 16, 16, 3), compression=1)
        stored = file["infos/camera"].id.read_direct_chunk((2, 0, 0, 0))
    run("select", path, "--episodes", 1, "-o", "out.hdf5")
    with h5py.File("out.hdf5") as file:
        assert file["infos/camera"].id.read_direct_chunk((0, 0, 0, 0)) == stored


def test_the_manifest(run):
    for name in ("expert", "offline"):
        run("convert", GOLDEN / f"{name}.hdf5", "-o", name, "--tag", f"{name}=1")
    run("mix", GOLDEN / "expert.hdf5", GOLDEN / "offline.hdf5", "-o", "direct")
    run("mix", "expert", "offline", "-o", "mixed")
    run("select", "mixed", "--sample", 3, "-o", "out")
    manifest = manifest_of("out")
    assert (
        manifest["tags"] == {"expert": "1", "offline": "1"}
        and manifest["version"] == offlinekit.__version__
    )
    assert manifest["history"][-1] == {"stage": "select", "options": {"sample": "3", "seed": 0}}
    assert manifest["sources"] == manifest_of("direct")["sources"]
    first, second = manifest["sources"]
    assert (first["name"], first["size"]) == (
        "expert.hdf5",
        (GOLDEN / "expert.hdf5").stat().st_size,
    )
    assert first["digest"] != second["digest"] and str(GOLDEN) not in str(manifest)


@pytest.mark.parametrize(
    ("path", "values", "message"),
    [
        ("actions", None, "actions is missing"),
        ("actions", np.zeros((8, 1), "f4"), r"actions is float32 \(8, 1\), not float32 \(9, 1\)"),
        ("terminals", np.zeros(9), "terminals is float64"),
        ("episodes/length", [9, 0], "each at least 1"),
        ("episodes/source", [0, 1], "must lie between 0 and 0"),
        ("episodes/final/actions", np.zeros((2, 1), "f4"), "episodes/has_final/actions beside it"),
    ],
)
def test_a_broken_structure_is_refused(pictures, tmp_path, path, values, message):
    offlinekit.convert(pictures, tmp_path / "a.hdf5")
    with h5py.File(tmp_path / "a.hdf5", "r+") as file:
        file.pop(path, None)
        if values is not None:
            file[path] = values
    with pytest.raises(
        offlinekit.DataError, match=rf"a.hdf5: not a valid canonical file: .*{message}"
    ):
        offlinekit.open(tmp_path / "a.hdf5")


def test_a_closed_or_dropped_dataset_lets_go_of_its_file(pictures):
    with offlinekit.open(pictures) as dataset:
        dataset["infos/note"][:]
    h5py.File(pictures, "r+").close()
    offlinekit.load(pictures)
    with h5py.File(pictures, "w") as file:
        assert Path(file.filename) == pictures


def test_a_changed_manifest_is_noticed(pictures, run):
    run("normalize", pictures, "-o", "a.hdf5")
    data = Path("a.hdf5").read_bytes()
    Path("a.hdf5").write_bytes(data.replace(b'"offset": [4.0]', b'"offset": [5.0]'))
    assert "the manifest no longer matches its digest" in run("info", "a.hdf5", status=1).stderr
    assert "digest-mismatch" in run("check", "a.hdf5", status=1).stdout
    Path("a.hdf5").write_bytes(data.replace(b'"offset": [4.0]', b'"offset": [4,0]'))
    assert "does not fit the file" in run("info", "a.hdf5", "--accept-edits", status=1).stderr
