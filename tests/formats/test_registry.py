"""What holds for every format. A new one inherits these by joining `INPUTS`."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.formats import registry
from offlinekit.formats.assemble import episodic
from offlinekit.storage import blocks
from offlinekit.storage.hdf5 import writer
from tests.support.data import rollouts, write_hdf5
from tests.support.inputs import INPUTS
from tests.support.rules import assert_canonical, manifest_of


@pytest.fixture(params=INPUTS)
def source(request, run):
    INPUTS[request.param](path := Path("my data-v0" if request.param == "droid" else "data-v0"))
    return path


def test_it_converts_to_a_valid_file_that_names_no_folder(source, run):
    run("convert", source.absolute(), "-o", "out")
    assert_canonical("out")
    np.testing.assert_equal(offlinekit.load("out"), offlinekit.load(source))
    assert str(Path.cwd()) not in str(manifest_of("out"))
    assert manifest_of("out")["sources"][0]["format"] in registry.readable()


def test_processes_and_threads_write_the_same_bytes(source, run, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE_BYTES", 500)
    monkeypatch.setattr(writer, "BLOCK_BYTES", 100)
    monkeypatch.setattr(episodic, "_KEPT_BYTES", 0)
    for jobs in (1, 3):
        run("convert", source, "-o", jobs, "--jobs", jobs)
    assert Path("1").read_bytes() == Path("3").read_bytes()
    assert_canonical("3")


def test_limit_gives_the_first_episodes(source):
    first = offlinekit.load(offlinekit.select(source, episodes=0))
    np.testing.assert_equal(offlinekit.load(source, limit=1), first)
    np.testing.assert_equal(offlinekit.load(source, limit=99), offlinekit.load(source))


def test_no_output_replaces_a_recording_past_the_limit(source):
    files = [file for file in (source, *source.rglob("[!.]*")) if file.is_file()]
    for file in (file for file in files if "stats" not in file.name):
        with pytest.raises(offlinekit.DataError, match="is an input"):
            offlinekit.convert(source, file, limit=1)


def test_limit_skips_the_reading_too(run):
    arrays = rollouts([100] * 3)
    with h5py.File(write_hdf5("in.hdf5", arrays), "r+") as file:
        del file["next_observations"]
        options = {"chunks": (100, 3), "compression": "gzip"}
        damaged = file.create_dataset(
            "next_observations", data=arrays["next_observations"], **options
        )
        damaged.id.write_direct_chunk((200, 0), b"reading this would fail")
    run("convert", "in.hdf5", "--limit", 2, "-o", "out")
    run("convert", "in.hdf5", "--limit", 3, "-o", "out", status=1)


def test_a_dataset_survives_a_pickle_and_a_change_of_folder(source, monkeypatch, tmp_path_factory):
    expected, dataset = offlinekit.load(source), offlinekit.open(source)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    np.testing.assert_equal(offlinekit.load(pickle.loads(pickle.dumps(dataset))), expected)


def test_no_file_of_the_input_can_be_the_output(source, run):
    files = [source] if source.is_file() else source.rglob("[!.]*")
    largest = max((path for path in files if path.is_file()), key=lambda path: path.stat().st_size)
    assert "an input is never changed" in run("convert", source, "-o", largest, status=1).stderr
