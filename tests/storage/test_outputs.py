"""Outputs appear together or not at all, and harm no other file."""

import os
import signal
from pathlib import Path

import pytest

import offlinekit
from offlinekit.storage import outputs
from tests.support.data import GOLDEN, rollouts, write_hdf5

EXPERT = GOLDEN / "expert.hdf5"
FOLDERS = [["convert", EXPERT, "--shard-size", "1MB"], ["export", EXPERT, "--to", "ted"]]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def write_all(folder, text):
    for name in ("a", "b"):
        with outputs.atomic_file(folder / name) as path:
            path.write_text(text)
    with outputs.atomic_folder(folder / "c", (), "anything", Path.is_dir) as path:
        (path / "inner").write_text(text)
    with outputs.atomic_file(folder / "d") as path:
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
        monkeypatch.setattr(outputs, "_exchange", lambda first, second: False)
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
    swap = outputs._swap
    monkeypatch.setattr(outputs, "_swap", lambda *a: signal.raise_signal(signal.SIGINT) or swap(*a))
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
        (["convert", EXPERT], "-", "nothing is written to standard output"),
        (FOLDERS[0], "-", "nothing is written to standard output"),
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
