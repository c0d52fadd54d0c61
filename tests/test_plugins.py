"""Plug-ins, installed as their users would install them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import offlinekit
import offlinekit.extend
from offlinekit.stages import registry
from tests.support.data import GOLDEN

ROOT = Path(__file__).parents[1]
BROKEN = {
    "offlinekit.stages": "gone = no_such_module:gone\nplain = json:dumps\nselect = json:dumps",
    "offlinekit.formats": "failing = failing:FORMAT\nexits = exits:FORMAT\nclash = clash:FORMAT",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", *install, ROOT / "examples/plugin"], check=True)
    return folder


@pytest.fixture
def shell(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = os.pathsep.join(map(str, [ROOT, installed, tmp_path / "site"]))

    def invoke(*arguments, status=0):
        command = [sys.executable, "-m", "offlinekit", *map(str, arguments)]
        result = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": found}, capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        return result

    return invoke


def smoothed_rewards(window):
    episodes = offlinekit.open(GOLDEN / "expert.hdf5").iter_episodes()
    sums = [(np.convolve(e["rewards"], np.ones(window)), len(e["rewards"])) for e in episodes]
    return np.concatenate([s[:n] / np.arange(1, n + 1).clip(max=window) for s, n in sums])


def test_from_the_shell(shell):
    assert "Replace a field by its mean" in shell("--help").stdout
    assert "How many steps each mean covers. Default: 5." in " ".join(
        shell("smooth", "--help").stdout.split()
    )
    shell("export", GOLDEN / "expert.hdf5", "--to", "sqlite", "-o", "log.db")
    shell("smooth", "log.db", "--table", "steps", "--window", 3, "-o", "out.hdf5")
    np.testing.assert_allclose(offlinekit.load("out.hdf5")["rewards"], smoothed_rewards(3), 1e-5)
    found = offlinekit.info("out.hdf5")
    assert found["history"][-1] == {"stage": "smooth", "options": {"window": 3}}
    assert (found["sources"][0]["format"], found["episodes"]) == ("sqlite", 8)


def test_its_options_and_files_are_guarded(shell):
    data = GOLDEN / "expert.hdf5"
    assert (
        "--window must be at least 1" in shell("smooth", data, "--window=0", "-ox", status=2).stderr
    )
    assert "--table does not apply" in shell("info", data, "--table=t", status=1).stderr
    shell("export", data, "--to", "sqlite", "-o", "log.db")
    assert "an input is never changed" in shell("convert", "log.db", "-olog.db", status=1).stderr


def test_from_a_recipe(shell):
    Path("mine.toml").write_text(
        f'[steps.smooth]\ninput = "{GOLDEN}/expert.hdf5"\nwindow = 2\noutput = "smooth.hdf5"\n'
        '[steps.export]\nto = "sqlite"\noutput = "log.db"'
    )
    shell("run", "mine.toml", "-o", "out")
    np.testing.assert_allclose(
        offlinekit.load("out/smooth.hdf5")["rewards"], smoothed_rewards(2), 1e-5
    )
    shell("diff", "out/smooth.hdf5", "out/log.db", "--keep", "rewards", "--keep", "observations")


def test_a_broken_plug_in_gives_a_warning_and_stops_nothing(shell):
    (info := Path("site/broken-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("".join(f"[{k}]\n{v}\n" for k, v in BROKEN.items()))
    Path("site/exits.py").write_text("raise SystemExit('no licence')")
    Path("site/failing.py").write_text(
        "from offlinekit.extend import Format\n"
        "FORMAT = Format('failing', detect=lambda probe: 1 / 0, read=lambda probe: None)"
    )
    Path("site/clash.py").write_text(
        "from offlinekit.extend import Format\n"
        "def read(probe, *, output: str = ''): ...\nFORMAT = Format('clash', read=read)"
    )
    helped = shell("--help")
    assert "smooth" in helped.stdout and helped.stderr.count("Warning: Left out the plug-in") == 3
    np.savez("in.npz", observations=np.arange(3.0), actions=np.zeros(3), terminals=[0, 0, 1])
    result = shell("select", "in.npz", "--episodes=0", "-o", "out.hdf5", "--json")
    assert json.loads(result.stdout)["steps"] == 3
    assert "uninstall the package broken" in result.stderr and "ZeroDivisionError" in result.stderr
    assert "its option output means something else" in result.stderr


def test_a_format_of_episodes_that_are_opened_when_needed(shell):
    (info := Path("site/lazy-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lazy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[offlinekit.formats]\nlazy = lazy:FORMAT\n")
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[-1]
    Path("site/lazy.py").write_text(
        "import numpy as np, offlinekit\nfrom offlinekit.extend import *\n"
        f"{example}\nFORMAT = Format('lazy', read=read_folder)"
    )
    Path("logs").mkdir()
    for number in range(3):
        np.savez(f"logs/{number}.npz", observations=np.arange(3.0) + number, actions=np.zeros(2))
    Path("logs/1.npz").write_text("damaged")
    shell("convert", "logs", "--from=lazy", "--on-error=skip", "-o", "out.hdf5")
    assert offlinekit.load("out.hdf5")["next_observations"].tolist() == [1, 2, 3, 4]


def test_an_untyped_option_has_the_type_of_its_default(episodes):
    @offlinekit.extend.stage
    def scale_rewards(dataset, /, *, times=2):
        return offlinekit.extend.mapped(dataset, "rewards", lambda rewards: rewards * times)

    assert scale_rewards(episodes([3]), times="3")["rewards"][:].tolist() == [0, 3, 6]
    assert registry._operation_of("scale_rewards", scale_rewards).name == "scale-rewards"
