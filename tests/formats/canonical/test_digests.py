"""No output is made of rows that fail their digest, and reading a little checks only a little."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit as ok
from offlinekit.formats.canonical import digests
from offlinekit.storage.inputs import InputFile
from offlinekit.training import Transitions
from tests.formats.canonical.conftest import footage
from tests.support.data import rollouts
from tests.support.rules import assert_canonical

FIXTURES = Path(__file__).parents[2] / "fixtures"
CHANGED = "no longer matches its digest"


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def stretches(path):
    """Return the start and size of the bytes of each array or chunk, and of each text."""
    found, data = [], Path(path).read_bytes()
    if "index" in path:
        return [(0, len(data))]

    def note(name, node):
        if not isinstance(node, h5py.Dataset):
            return
        if node.dtype.kind == "O":
            text = np.ravel(node[()])[0]
            found.append((data.index(text), len(text)))
        elif node.chunks:
            node.id.chunk_iter(lambda chunk: found.append((chunk.byte_offset, chunk.size)))
        else:
            found.append((node.id.get_offset(), node.id.get_storage_size()))

    with h5py.File(path) as file:
        file.visititems(note)
        manifest = file.attrs["manifest"].encode()
    return found + [(data.index(manifest), len(manifest))] * 4


def written(stage, **options):
    def command(source):
        ok.save(stage(source), "out.hdf5", **options)
        # What was copied without being decoded has to be read, to be compared.
        return assert_canonical("out.hdf5")

    return command


COMMANDS = [
    written(ok.open),
    written(ok.normalize),
    written(lambda source: ok.mix(source, source)),
    written(lambda source: ok.mask(source, name="best", top=1)),
    written(lambda source: ok.select(source, first=2), image_codec="png"),
    lambda source: ok.export(ok.open(source, drop="infos"), to="d4rl"),
    lambda source: ok.stats(source)["fields"],
    lambda source: Transitions(source, cache="all")[3],
    lambda source: Transitions(source, cache="none")[3],
    ok.load,
]


@pytest.mark.parametrize("kind", ["file", "shards", "thin", "version 2"])
def test_after_any_changed_byte_a_command_refuses_or_is_right(tmp_path, monkeypatch, caplog, kind):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("ERROR")
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 48)
    # The rules of the format know the usual size of a block only.
    monkeypatch.setattr("tests.support.rules.BLOCK_BYTES", 48)
    arrays = rollouts([3, 2, 3]) | {"infos/pixels": footage(8, 10, 10)}
    arrays |= {"infos/note": np.array([f"note {n}" for n in range(8)], object)}
    ok.save(arrays, "plain.hdf5")
    ok.convert("plain.hdf5", "jpeg.hdf5", image_codec="jpeg")
    jpeg = ok.open("jpeg.hdf5")["infos/pixels"]
    dataset = ok.mask(ok.open("plain.hdf5").with_rows({"infos/jpeg": jpeg}), name="a", first=1)
    source, targets = "in", ["in"]
    if kind == "version 2":
        shutil.copy(FIXTURES / "v2/facts/nested.hdf5", "in")
    elif kind == "shards":
        ok.save(dataset, "in", shard_size="4steps")
        targets = ["in/shard-00000.hdf5", "in/shard-00001.hdf5", "in/index.json", "in/index.h5"]
    else:
        ok.save(dataset, "in")
    if kind == "thin":
        ok.convert("in", source := "thin.hdf5", thin=True)
        targets = ["in", "in", "thin.hdf5"]

    expected = [command(source) for command in COMMANDS]
    rng, refusals = np.random.default_rng(0), 0
    places = {target: stretches(target) for target in targets}
    for _ in range(16):
        target = targets[rng.integers(len(targets))]
        start, size = places[target][rng.integers(len(places[target]))]
        offset = start + rng.integers(size)
        flip(target, offset)
        for command, sound in zip(COMMANDS, expected, strict=True):
            try:
                result = command(source)
            except ok.DataError:
                refusals += 1
            else:
                np.testing.assert_equal(result, sound, f"byte {offset} of {target}")
        flip(target, offset)
    assert refusals > 30


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Write 100 episodes whose observations take 12.8 MB."""
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).random((50_000, 64), np.float32)
    ok.save(ok.from_arrays({"observations": values}, lengths=[500] * 100), "large.hdf5")
    return values


def test_reading_a_hundredth_checks_about_a_hundredth(large, monkeypatch):
    sizes, read_into = [], InputFile.read_into

    def counting(file, buffer, offset):
        sizes.append(len(buffer))
        read_into(file, buffer, offset)

    monkeypatch.setattr(InputFile, "read_into", counting)
    ok.save(ok.select("large.hdf5", episodes=[37]), "one.hdf5")
    assert large.nbytes / 100 <= sum(sizes) < large.nbytes / 25
    assert_canonical("large.hdf5")


@pytest.mark.parametrize("piece_bytes", [1000, 300_000])
def test_the_tables_do_not_depend_on_how_the_rows_arrive(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr("offlinekit.storage.blocks.PIECE_BYTES", piece_bytes)
    notes = np.array([f"step {row}" for row in range(700)], object)
    ok.save(rollouts([300, 400], width=200) | {"infos/note": notes}, tmp_path / "a.hdf5")
    assert_canonical(tmp_path / "a.hdf5")
    with h5py.File(tmp_path / "a.hdf5") as file:
        tables = file["digests/blocks"]
        assert (len(tables["observations"]), len(tables["infos/note"])) == (5, 3)
    # With no way to hash an array whole, the tables alone must do.
    monkeypatch.delattr(digests._Checker, "_require_whole")
    dataset = ok.open(tmp_path / "a.hdf5")
    assert dataset["infos/note"][690] == "step 690"
    assert dataset["observations"][100:].shape == (600, 200)


def test_only_the_damaged_block_is_refused(large):
    with h5py.File("large.hdf5", "r+") as file:
        file["observations"][30_000] = 0
    observations = ok.open("large.hdf5")["observations"]
    np.testing.assert_array_equal(observations[:29_000], large[:29_000])
    np.testing.assert_array_equal(observations[[49_999, 31_000]], large[[49_999, 31_000]])
    for rows in (slice(29_990, 30_001), [5, 30_000]):
        with pytest.raises(ok.DataError, match=f"large.hdf5: observations {CHANGED}"):
            observations[rows]


def test_a_file_that_was_repacked_is_judged_by_its_values(cameras):
    with h5py.File("pixels.hdf5", "r+") as file:
        frames = file.pop("observations/rgb")[:]
        chunks = (1, *frames.shape[1:])
        file.create_dataset("observations/rgb", data=frames, chunks=chunks, compression=9)
    ok.convert("pixels.hdf5", "copy.hdf5")
    np.testing.assert_array_equal(assert_canonical("copy.hdf5")["observations/rgb"], frames)


def test_a_sampler_does_not_hash_a_large_old_array_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_LARGE_BYTES", 0)
    with h5py.File(shutil.copy(FIXTURES / "v2/facts/sums.hdf5", tmp_path), "r+") as file:
        file["actions"][0] = 0
    actions = ok.open(tmp_path / "sums.hdf5")["actions"]
    with digests.sampling():
        assert actions[5].any()
    with pytest.raises(ok.DataError, match=CHANGED):
        actions[5]


@pytest.mark.parametrize("shard_size", [None, "6steps"])
@pytest.mark.parametrize("path", ["rewards", "observations/rgb", "episodes/initial"])
def test_an_edit_is_refused_until_it_is_accepted(cameras, run, path, shard_size):
    ok.convert("pixels.hdf5", "in", shard_size=shard_size)
    with h5py.File("in/shard-00000.hdf5" if shard_size else "in", "r+") as file:
        file[path][1] = 0
    assert "convert --accept-edits" in run("convert", "in", "-o", "out", status=1).stderr
    run("check", "in", status=1)
    assert not Path("out").exists()
    run("convert", "in", "-o", "out", "--accept-edits")
    assert not assert_canonical("out")[path][1].any()
    run("check", "out")


def test_what_is_written_of_many_sources_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr("offlinekit.base.limits.MAX_FIELDS", 50)
    settings = {f"metadata/option_{number}": number for number in range(20)}
    parts = [ok.from_arrays(rollouts([3], seed=seed) | settings) for seed in range(4)]
    for name, shard_size in (("file", None), ("shards", "6steps")):
        ok.save(ok.open(parts), tmp_path / name, shard_size=shard_size)
        assert len(ok.open(tmp_path / name).metadata) == 80
    monkeypatch.setattr("offlinekit.base.limits.MAX_LOADED_BYTES", 500)
    with pytest.raises(ok.DataError, match="could not be read again"):
        ok.save(ok.open(parts), tmp_path / "large")
