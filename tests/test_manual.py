"""Every block of the manual runs, in order, from what the README and its own page made."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import groupby, pairwise, takewhile
from pathlib import Path

import pytest
from click.testing import CliRunner

from offlinekit.cli.main import cli
from tests.support.data import assert_golden, read_hdf5

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
# These stand for the reader's own data. A command that names one has only its options checked.
THEIRS = re.compile(
    r"""(\w+=)?(
        \w+://.* | gym:.* | D4RL/.* | [a-z0-9]+-[a-z-]+-v\d
        | (droid_raw|episodes|sfp|sim_transfer_cube|pick_place|bridge_dataset|libero_spatial)/?
        | (PickCube-v1|beat_block_hammer|rollouts|replay-buffer)/.* | task_D_D
        | (aloha|arm|demos|droid|expert|in|kitchen|low_dim|maze|mixture|my-log)\.hdf5
        | (offline|random|raw|real|safe|sim)\.hdf5
        | (pusht\.zarr|cups\.zarr\.zip|log\.npz|old_script\.npz|mine\.toml)
    )""",
    re.VERBOSE,
)


def blocks_of(page):
    return re.findall(r"^```(sh|console|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def lines_of(language, block):
    """Return a block's commands. Those that install or build, and job scripts, are left out."""
    # The example plug-in is installed, and its commands are run, by its own tests.
    if block.startswith(("#!", "pip install ./examples/plugin")):
        return []
    lines = block.replace("\\\n", "").splitlines()
    if language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    return [
        line for line in lines if line.startswith(("offlinekit ", "python examples/", "python -c "))
    ]


class Reader:
    """Someone who types what a page shows, in the working folder."""

    def __init__(self):
        self.names = {}
        # The outputs of commands that could not run.
        self.unmade = set()

    def follow(self, page):
        for language, block in blocks_of(page):
            if language == "python":
                exec(compile(block, str(page), "exec"), self.names)
                continue
            for line in lines_of(language, block):
                self.type(line, may_fail=language == "console")

    def type(self, line, may_fail):
        words = shlex.split(line, comments=True)
        outputs = [word for before, word in pairwise(words) if before == "-o"]
        absent = [word for word in words if word not in outputs and self.lacks(word)]
        if absent:
            self.check_options(words, absent)
            self.unmade.update(word.rstrip("/") for word in outputs if not os.path.exists(word))
        elif words[0] == "python" or {"|", ">"} & set(words) or "<(" in line:
            in_bash(line)
        else:
            result = CliRunner().invoke(cli, words[1:], catch_exceptions=False)
            assert result.exit_code == 0 or (may_fail and "Error" not in result.stderr), (
                f"{line}\n{result.output}"
            )

    def lacks(self, word):
        name = word.partition("=")[2] or word
        return not os.path.exists(name) and (THEIRS.fullmatch(word) or name in self.unmade)

    def check_options(self, words, absent):
        printed = None
        for is_pipe, command in groupby(takewhile(">".__ne__, words), "|".__eq__):
            if is_pipe:
                continue
            # An id or a URL would be downloaded.
            renamed = [absent_for(word) if word in absent else word for word in command]
            result = CliRunner().invoke(cli, renamed[1:], printed, catch_exceptions=False)
            assert result.exit_code == 0 or "there is no such" in result.stderr, result.output
            printed = result.stdout


def absent_for(word):
    return re.sub(r"^(\w+=)?.*", r"\1absent.hdf5", word)


def in_bash(line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(["bash", "-c", line], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"{line}\n{result.stderr}"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A clone's folder, after the README's commands."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("tests", "examples"):
        (folder / name).symlink_to(ROOT / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Reader().follow(README)
    return folder


def test_the_readme_makes_smodices_arrays(clone):
    assert_golden(read_hdf5(clone / "out/dataset.hdf5"), "mixture.npz")


PAGES = [page for page in sorted(ROOT.glob("docs/**/*.md")) if blocks_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, clone, tmp_path, monkeypatch):
    shutil.copytree(clone, tmp_path / "clone", symlinks=True)
    monkeypatch.chdir(tmp_path / "clone")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    Reader().follow(page)
