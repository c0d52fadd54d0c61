"""Outputs appear together or not at all, and harm no other file."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import offlinekit
from offlinekit.storage import outputs, placing
from offlinekit.storage.inputs import NamedInput
from tests.support.commands import WRITING
from tests.support.data import GOLDEN, rollouts, write_hdf5

EXPERT = GOLDEN / "expert.hdf5"
FOLDERS = [["convert", EXPERT, "--shard-size", "1MB"], ["export", EXPERT, "--to", "ted"]]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def write_all(folder, text):
    for name in ("a", "b"):
        with outputs.atomic_file(folder / name, is_ours=Path.is_file) as path:
            path.write_text(text)
    with outputs.atomic_folder(folder / "c", (), "anything", Path.is_dir) as path:
        (path / "inner").write_text(text)
    with outputs.atomic_file(folder / "d", is_ours=Path.is_file) as path:
        path.write_text(text)


def all_are(text):
    return dict.fromkeys(["a", "b", "c/inner", "d"], text.encode())


def test_outputs_wait_for_the_end_of_the_block(tmp_path):
    write_all(tmp_path, "old")
    with outputs.together():
        write_all(tmp_path, "new")
        assert contents(tmp_path).items() > all_are("old").items()
    assert contents(tmp_path) == all_are("new")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_failed_rename_undoes_the_earlier_ones(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(placing, "_exchange", lambda first, second: False)
    write_all(tmp_path, "old")
    (tmp_path / "b").unlink()
    (tmp_path / "d").unlink()
    before = contents(tmp_path)
    with pytest.raises(offlinekit.DataError, match="d: cannot be written"), outputs.together():
        write_all(tmp_path, "new")
        (tmp_path / "d").mkdir()
    assert contents(tmp_path) == before


def test_ctrl_c_between_two_renames_waits_for_the_last(tmp_path, monkeypatch):
    write_all(tmp_path, "old")
    swap = placing.swap
    monkeypatch.setattr(placing, "swap", lambda *a: signal.raise_signal(signal.SIGINT) or swap(*a))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), outputs.together():
        write_all(tmp_path, "new")
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert contents(tmp_path) == all_are("new")


def test_a_download_is_not_held_back(tmp_path):
    with outputs.together():
        with outputs.at_once():
            write_all(tmp_path, "new")
        assert contents(tmp_path) == all_are("new")


def test_shards_that_were_held_back_are_there_to_resume(run):
    with pytest.raises(ZeroDivisionError), outputs.together():
        offlinekit.save(EXPERT, "shards", shard_size="150steps")
        raise ZeroDivisionError
    assert os.listdir() == ["shards.unfinished"]
    said = run("convert", EXPERT, "-o", "shards", "--shard-size", "150steps", "--resume").stderr
    assert "keeping 2 of 2" in said and os.listdir() == ["shards"]


@pytest.mark.parametrize("arguments", FOLDERS)
def test_hidden_files_outlive_their_folder(run, arguments):
    run(*arguments, "-o", "out")
    Path("out/.git/refs").mkdir(parents=True)
    inner = "out/next" if "ted" in arguments else "out"
    hidden = [Path("out/.git/refs/main"), Path(inner, ".notes")]
    for path in hidden:
        path.write_text("mine")
    Path("out/.link").symlink_to("nowhere")
    run(*arguments, "-o", "out")
    assert [path.read_text() for path in hidden] == ["mine", "mine"]
    assert os.readlink("out/.link") == "nowhere" and os.listdir() == ["out"]


@pytest.mark.parametrize("arguments", [["convert", EXPERT], *FOLDERS])
def test_a_private_output_stays_private(run, arguments):
    run(*arguments, "-o", "out")
    private = [Path("out"), *Path("out").rglob("*")]
    modes = [0o700 if path.is_dir() else 0o400 for path in private]
    for path, mode in zip(private, modes, strict=True):
        path.chmod(mode)
    run(*arguments, "-o", "out")
    assert [path.stat().st_mode & 0o777 for path in private] == modes


def test_an_input_is_known_under_another_name(run):
    """A hard link is to this disk what another letter case is to some others."""
    os.link(write_hdf5("Data.hdf5", rollouts([5, 5])), "data.hdf5")
    assert "is an input" in run("convert", "Data.hdf5", "-o", "data.hdf5", status=1).stderr


@pytest.mark.parametrize("name", ["shards/.link", "link"])
def test_neither_a_linked_input_nor_its_link_is_replaced(run, name):
    run(*FOLDERS[0], "-o", "shards")
    Path(name).symlink_to("shards/shard-00000.hdf5" if name == "link" else EXPERT)
    assert "holds an input" in run("convert", name, "-o", "shards", "--resume", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        (["run", "iql", "--set", f"data={EXPERT}"], "-", "nothing is written to standard output"),
        (["convert", EXPERT], "new/", "this output is one file"),
        (["report", EXPERT], "new/", "this output is one file"),
        (["export", EXPERT, "--to", "dice"], "new/", "this output is one file"),
        (["convert", EXPERT], "", "this output is one file"),
    ],
)
def test_names_that_are_no_file(run, arguments, output, message):
    assert message in run(*arguments, "-o", output, status=2).stderr and not os.listdir()


def test_names_that_only_look_like_those(run):
    run("convert", EXPERT, "-o", "./-")
    run(*FOLDERS[0], "-o", "new/")
    assert Path("-").is_file() and Path("new/index.json").is_file()


def test_two_outputs_that_a_link_makes_one_are_refused(tmp_path):
    write_all(tmp_path, "old")
    (tmp_path / "b").unlink()
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(offlinekit.DataError, match="lead to the same place"), outputs.together():
        write_all(tmp_path, "new")
    assert contents(tmp_path) == all_are("old")


def write(target, text="new", is_folder=False, kind=outputs.DATASET, inputs=(), is_ours=None):
    output = outputs.atomic_folder if is_folder else outputs.atomic_file
    with output(target, inputs, kind, is_ours) as path:
        (path / "data" if is_folder else path).write_text(text)
    return target / "data" if is_folder else target


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there are outputs marked")
files_and_folders = pytest.mark.parametrize("is_folder", [False, True])


@on_linux
@files_and_folders
@pytest.mark.parametrize("size", [3, 2 << 20])
def test_only_our_own_unchanged_output_is_replaced(tmp_path, is_folder, size):
    out = tmp_path / "out"
    write(out, "a" * size, is_folder)
    file = write(out, "b" * size, is_folder)
    with pytest.raises(offlinekit.DataError, match="overwrite=True"):
        write(out, "c", is_folder, kind="a report")
    file.write_text("x" * size)
    os.utime(file, (0, 0))
    with pytest.raises(offlinekit.DataError, match="overwrite=True"):
        write(out, "c", is_folder)
    assert file.read_text() == "x" * size and os.listdir(tmp_path) == ["out"]
    with outputs.writing(overwrite=True):
        assert write(out, "c", is_folder).read_text() == "c"


@files_and_folders
def test_a_copy_is_judged_by_its_content(tmp_path, is_folder):
    out = tmp_path / "out"
    file = out / "data" if is_folder else out
    file.parent.mkdir(exist_ok=True)
    file.write_text("old")

    def damaged(path):
        raise offlinekit.DataError("It is damaged.")

    for is_ours in (None, damaged, lambda path: False):
        with pytest.raises(offlinekit.DataError, match="may be a recording"):
            write(out, "new", is_folder, is_ours=is_ours)
    assert write(out, "new", is_folder, is_ours=lambda path: True).read_text() == "new"


@on_linux
def test_what_is_recorded_there_during_the_run_is_kept(tmp_path):
    write(out := tmp_path / "out", is_folder=True)
    with pytest.raises(offlinekit.DataError), outputs.atomic_folder(out, (), outputs.DATASET):
        (out / "episode").write_text("mine")
    assert contents(tmp_path) == {"out/data": b"new", "out/episode": b"mine"}


def test_overwrite_takes_neither_an_input_nor_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "project/logs").mkdir(parents=True)
    (log := tmp_path / "project/logs/a").write_text("mine")
    with outputs.writing(overwrite=True):
        for target, is_folder in ((log, False), (log.parent, True)):
            with pytest.raises(offlinekit.DataError, match="an input"):
                write(target, is_folder=is_folder, inputs=[NamedInput(log)])
        monkeypatch.chdir(log.parent)
        with pytest.raises(offlinekit.DataError, match=r"Name another output\.$"):
            write(tmp_path / "project", is_folder=True)
    assert log.read_text() == "mine"


@files_and_folders
def test_no_dataset_is_written_inside_an_input_folder(tmp_path, is_folder):
    inputs = [NamedInput(tmp_path)]
    with pytest.raises(offlinekit.DataError, match="inside the input"):
        write(tmp_path / "more/out", is_folder=is_folder, inputs=inputs)
    write(tmp_path / "report.html", kind="a report", inputs=inputs)
    assert os.listdir(tmp_path) == ["report.html"]


def test_a_dropped_zarr_array_does_not_come_back(tmp_path):
    arrays = rollouts([5, 5])
    offlinekit.export(offlinekit.from_arrays(arrays), tmp_path / "twice.zarr", to="zarr")
    fewer = offlinekit.from_arrays(arrays, drop=["rewards"])
    for name in ("twice.zarr", "once.zarr"):
        offlinekit.export(fewer, tmp_path / name, to="zarr")
    assert contents(tmp_path / "twice.zarr") == contents(tmp_path / "once.zarr")


@pytest.fixture
def synced(monkeypatch, tmp_path):
    """For each inode that was synced, the outputs that could be seen at that moment."""
    seen, fsync = {}, os.fsync

    def note(descriptor):
        seen[os.fstat(descriptor).st_ino] = sorted(p.name for p in tmp_path.glob("new/[!.]*"))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    return seen


def test_all_is_on_the_disk_before_any_name_changes_and_the_names_after(tmp_path, synced):
    with outputs.together():
        write_all(tmp_path / "new", "text")
    before = {path.stat().st_ino: [] for path in (tmp_path / "new").rglob("*")}
    after = {path.stat().st_ino: list("abcd") for path in (tmp_path, tmp_path / "new")}
    assert synced == before | after


def test_syncing_can_be_turned_off(tmp_path, synced):
    with outputs.writing(sync=False), outputs.writing(overwrite=True):
        write_all(tmp_path, "text")
    assert not synced and contents(tmp_path) == all_are("text")


def test_a_disk_that_fails_to_sync_keeps_the_old_output(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    write_all(tmp_path, "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(offlinekit.DataError, match="Input/output error"):
        write_all(tmp_path, "new")
    assert contents(tmp_path) == all_are("old")


def test_unchanged_outputs_can_stay_and_stale_ones_go_with_the_batch(tmp_path):
    write_all(tmp_path, "old")
    inode = (tmp_path / "c").stat().st_ino
    with outputs.together() as batch:
        batch.keeps_unchanged = True
        write(tmp_path / "a", "new", is_ours=Path.is_file)
        with outputs.atomic_folder(tmp_path / "c", (), "anything", Path.is_dir) as folder:
            (folder / "inner").write_text("old")
        outputs.remove_with_batch(tmp_path / "b", outputs.DATASET, Path.is_file)
        assert (tmp_path / "b").exists()
    assert contents(tmp_path) == {"a": b"new", "c/inner": b"old", "d": b"old"}
    assert batch.unchanged == [tmp_path / "c"] and (tmp_path / "c").stat().st_ino == inode


@pytest.mark.parametrize("name", WRITING)
def test_every_command_replaces_a_copy_of_its_output_and_no_recording(run, name):
    write_hdf5("in.hdf5", rollouts([20, 30, 25]))
    run(*WRITING[name], "-o", "first-v0")
    first, copy = Path("first-v0"), Path("copy-v0")
    for file in [first] if first.is_file() else filter(Path.is_file, first.rglob("*")):
        twin = copy / file.relative_to(first)
        twin.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, twin)
    run(*WRITING[name], "-o", copy)

    inside = "dataset.hdf5" if name == "run" else "new-episode.hdf5"
    recording = shutil.copyfile("in.hdf5", copy if copy.is_file() else copy / inside)
    assert "--overwrite" in run(*WRITING[name], "-o", copy, status=1).stderr
    assert recording.read_bytes() == Path("in.hdf5").read_bytes()
    run(*WRITING[name], "-o", copy, "--overwrite", "--no-sync")
