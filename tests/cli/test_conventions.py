"""What holds for every command."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import click
import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.cli.main import cli
from tests.support.commands import WRITING
from tests.support.data import GOLDEN, counting, write_hdf5
from tests.support.processes import command, finish, start

COMMANDS = cli.list_commands(click.Context(cli))


def test_help_imports_nothing_but_click():
    arguments = [sys.executable, "-X", "importtime", "-m", "offlinekit", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "h5py", "rich", "tqdm", "xxhash"}
    assert all(name in result.stdout for name in COMMANDS)


def test_the_public_names():
    public = {
        "open",
        "load",
        "save",
        "workers",
        "writing",
        "list_datasets",
        "from_arrays",
        "from_episodes",
        "__version__",
        *COMMANDS,
    } - {"list"}
    assert set(offlinekit.__all__) == public | {
        "Dataset",
        "OfflinekitError",
        "DataError",
        "UsageError",
    }
    assert all(getattr(offlinekit, name).__doc__ for name in offlinekit.__all__)


WHOLE = (GOLDEN / "expert.hdf5").read_bytes()
BAD_INPUTS = {
    "no such file": lambda path: None,
    "the file is empty": lambda path: path.touch(),
    "cut short": lambda path: path.write_bytes(WHOLE[: len(WHOLE) // 2]),
    "is in no format": lambda path: path.write_text("<html>Not found</html>"),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "actions has 3 rows but observations has 4": lambda path: write_hdf5(
        path, counting(4, actions=np.zeros(3))
    ),
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_bad_input_gives_one_message_and_leaves_an_earlier_output(run, cause):
    BAD_INPUTS[cause](Path("in.hdf5"))
    result = run("convert", "in.hdf5", "-o", "out", status=1)
    assert result.stderr.startswith("Error: in.hdf5: ") and cause in result.stderr
    assert result.stderr.count("\n") == 1 and not result.stdout and set(os.listdir()) <= {"in.hdf5"}
    Path("out").write_text("earlier")
    run("convert", "in.hdf5", "-o", "out", status=1)
    assert Path("out").read_text() == "earlier"


def test_debug_gives_the_traceback(run):
    for arguments in (["--debug", "info", "x.h5"], ["info", "x.h5", "--debug"]):
        with pytest.raises(offlinekit.DataError):
            run(*arguments)


@pytest.mark.parametrize("name", ["split", "merge", "filter"])
def test_other_tools_names_lead_to_a_command_that_works(run, name):
    advice = run(name, status=2).stderr.partition("use: offlinekit ")[2]
    source = GOLDEN / "offline.hdf5"
    words = [source if word in ("IN", "A", "B") else word for word in shlex.split(advice)]
    run(*(word.replace("100", "10") if isinstance(word, str) else word for word in words))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_help(name):
    command = cli.get_command(click.Context(cli), name)
    options = [each for each in command.params if isinstance(each, click.Option)]
    assert [each.opts for each in options if not each.help or each.help.startswith(" ")] == []


def test_help_lists_a_formats_own_options_last(run):
    text = run("convert", "--help").stdout
    marks = [
        "Output:",
        "  --thin",
        "Reading:",
        "  --limit",
        "  --jobs",
        "for droid:",
        "  --cameras",
    ]
    places = [text.index(mark) for mark in marks]
    assert places == sorted(places)


def test_long_work_reports_progress_in_a_log(run, monkeypatch):
    assert "%" not in run("convert", GOLDEN / "expert.hdf5", "-o", "a").stderr
    monkeypatch.setattr("offlinekit.cli.terminal._SECONDS_BETWEEN_LINES", 0)
    said = run("convert", GOLDEN / "expert.hdf5", "-o", "b").stderr
    assert "(100%)\n" in said and "\r" not in said
    assert run("convert", GOLDEN / "expert.hdf5", "-o", "c", "-q").stderr == ""


def test_bad_usage_is_status_2(run):
    run("convert", "in.hdf5", status=2)
    assert "Did you mean convert?" in run("convrt", status=2).stderr
    run("select", GOLDEN / "expert.hdf5", "--top", "lots", "-o", "out", status=2)


@pytest.mark.parametrize("name", [name for name in WRITING if name != "run"])
def test_an_input_is_never_the_output(run, name):
    Path("in.hdf5").write_bytes(WHOLE)
    Path("alias").symlink_to("in.hdf5")
    for output in ("./in.hdf5", "alias"):
        assert "an input is never changed" in run(*WRITING[name], "-o", output, status=1).stderr
    assert Path("in.hdf5").read_bytes() == WHOLE


@pytest.mark.parametrize("name", ["convert", "stats", "dice"])
def test_the_shared_options_pass_everywhere(run, name):
    Path("in.hdf5").write_bytes(WHOLE)
    shared = ["-q", "--jobs", 1, "--tag", "a=b", "--json", "--no-sync"]
    assert json.loads(run(*WRITING[name], "-o", "out", *shared).stdout)["steps"] == 342
    assert 'tag = { a = "b" }' in offlinekit.recipe("out")


@pytest.mark.parametrize(
    "command",
    [
        "convert in.hdf5 --seed 1 -o out",
        "select in.hdf5 --top 2 --seed 1 -o out",
        "mix in.hdf5 in.hdf5 --seed 1 -o out",
        "run iql --set data=in.hdf5 --seed 1 -o out",
        "run iql --set data=in.hdf5 --thin -o out",
        "stats in.hdf5 --layout octo --tag a=b -o out",
        "stats in.hdf5 --overwrite",
        "info in.hdf5 --tag a=b",
        "select in.hdf5 --top 2 --top 3 -o out",
        "select in.hdf5 --top 2 --limit 5 --limit 6 -o out",
        "export in.hdf5 --to d4rl --to dice -o out",
        "convert in.hdf5 -o other -o out",
    ],
)
def test_an_option_that_would_be_dropped_is_refused(run, command):
    Path("in.hdf5").write_bytes(WHOLE)
    run(*command.split(), status=2)
    assert os.listdir() == ["in.hdf5"]


def test_repeated_conditions_all_hold(run, episodes):
    conditions = ["length > 7", "length < 12 or length == 15 or length == 5"]
    dataset = episodes([5, 10, 15, 20])
    run("select", dataset.name, *(f"--where={each}" for each in conditions), "-o", "out")
    assert offlinekit.open("out").lengths.tolist() == [10, 15]
    assert offlinekit.select(dataset, where=conditions).lengths.tolist() == [10, 15]


@pytest.mark.parametrize("name", ["convert", "select", "stats", "report", "dice"])
def test_a_recording_is_replaced_only_with_overwrite(run, name):
    Path("in.hdf5").write_bytes(WHOLE)
    Path("out").write_bytes(WHOLE)
    assert "--overwrite" in run(*WRITING[name], "-o", "out", status=1).stderr
    assert Path("out").read_bytes() == WHOLE
    run(*WRITING[name], "-o", "out", "--overwrite")
    assert Path("out").read_bytes() != WHOLE


def test_an_input_that_gives_no_episode_is_not_replaced(run):
    run("convert", GOLDEN / "expert.hdf5", "-o", "e")
    before, offline = Path("e").read_bytes(), GOLDEN / "offline.hdf5"
    arguments = ["--expert", "e", "--expert-episodes", 0, "--offline", offline, "--overwrite"]
    run("mix", *arguments, "-o", "e", status=1)
    assert Path("e").read_bytes() == before


@pytest.mark.parametrize(
    "command",
    [
        *(f"convert -o out{ending}" for ending in (".npz", ".csv", ".PKL", ".parquet", ".zarr")),
        "export --to d4rl -o out.npz",
        "export --to dice -o out.zarr",
        "export --to zarr -o out.hdf5",
        "export -o out.csv",
    ],
)
def test_a_name_that_promises_another_format_is_refused(run, command):
    assert "promises" in run(*command.split(), GOLDEN / "expert.hdf5", status=2).stderr
    assert os.listdir() == []


def test_export_takes_its_format_from_the_name_or_the_source(run):
    source = GOLDEN / "expert.hdf5"
    run("export", source, "--to", "robomimic", "-o", "demos.hdf5")
    with h5py.File("demos.hdf5") as file, h5py.File("recorded.hdf5", "w") as copy:
        file.copy("data", copy)
    for origin, output in ((source, "a.npz"), (source, "a.zarr"), ("recorded.hdf5", "a.hdf5")):
        run("export", origin, "-o", output)
    assert "initial_observations" in np.load("a.npz") and Path("a.zarr/meta").is_dir()
    with h5py.File("a.hdf5") as file:
        assert "data/demo_0" in file
    np.savez("own.npz", **counting(4, [3]))
    assert "--to" in run("export", "own.npz", "-o", "b.hdf5", status=2).stderr


def test_a_file_never_replaces_a_folder_or_a_device(run):
    Path("folder").mkdir()
    os.mkfifo("pipe")
    for output in ("folder", "pipe"):
        assert (
            "Name a file as the output"
            in run("convert", GOLDEN / "expert.hdf5", "-o", output, status=1).stderr
        )


def test_results_go_to_stdout_and_notes_to_stderr_unless_quiet(run):
    result = run("convert", GOLDEN / "expert.hdf5", "-o", "a/b/out", "--json")
    assert json.loads(result.stdout) == {"output": "a/b/out", "steps": 342, "episodes": 8}
    assert "cut at flags" in result.stderr
    assert run("convert", GOLDEN / "expert.hdf5", "-o", "out", "-q").output == ""


def test_paths_as_people_have_them(run):
    folder = Path("mes données [v2] 日本")
    folder.mkdir()
    (folder / "Hopper Expert.H5").write_bytes(WHOLE)
    run("convert", folder / "Hopper Expert.H5", "-o", folder / ("ü" * 120 + ".HDF5"))
    np.testing.assert_equal(
        offlinekit.load(folder / ("ü" * 120 + ".HDF5")), offlinekit.load(GOLDEN / "expert.hdf5")
    )


def test_info(run):
    run("mask", GOLDEN / "expert.hdf5", "--name", "best", "--top", 2, "-o", "in.hdf5")
    lines = [" ".join(line.split()) for line in run("info", "in.hdf5").stdout.splitlines()]
    expected = ["in.hdf5: 342 steps in 8 episodes", "observations (11,) float32 8", "best 2 100"]
    expected += ["4 end in a terminal state", "1 at an unflagged tail", 'mask name="best" top="2"']
    assert set(expected) <= set(lines) and any("█" in line for line in lines)
    assert json.loads(run("info", "in.hdf5", "--json").stdout) == offlinekit.info("in.hdf5")


@pytest.mark.parametrize("name", ["info", "stats"])
def test_text_from_the_data_stays_text_on_a_terminal(tmp_path, name):
    write_hdf5(tmp_path / "in.hdf5", counting(2, **{"infos/[red]\x1b]0;x\x07:smile:": [1, 2]}))
    ours, theirs = pty.openpty()
    finish(start(name, "in.hdf5", cwd=tmp_path, stdout=theirs, env=os.environ | {"COLUMNS": "200"}))
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert r"infos/[red]\x1b]0;x\x07:smile:" in shown and "\x07" not in shown


def test_a_closed_pipe_and_a_plain_locale_are_no_trouble(tmp_path):
    process = start("stats", GOLDEN / "expert.hdf5", "--json", "-q")
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() in (0, 1)
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    write_hdf5(tmp_path / "in.hdf5", counting(4, [1], **{"infos/é": [1, 2, 3, 4]}))
    assert "#" in command("info", tmp_path / "in.hdf5", env=ascii_only).stdout


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"list", "run", "recipe", "verify"}))
def test_help_says_that_a_command_takes_the_reading_options(run, name):
    assert "reading options" in " ".join(run(name, "--help").stdout.split())


def test_a_full_disk_under_standard_output_is_no_fault_of_ours():
    with open("/dev/full", "w") as full:
        process = start("stats", GOLDEN / "expert.hdf5", "--json", "-q", stdout=full)
        said = process.stderr.read()
    assert process.wait() == 1 and said.startswith("Error: Standard output cannot be written")
    assert said.count("\n") == 1


def test_returns_of_pieces_are_called_so(run):
    run("select", GOLDEN / "expert.hdf5", "--limit=2", "--where-step", "step != 3", "-o", "cut")
    assert "pieces of 2" in run("info", "cut").stderr
    assert "piece" not in run("info", GOLDEN / "expert.hdf5", "--qlearning").stderr
