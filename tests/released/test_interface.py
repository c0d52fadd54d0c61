"""A program that was written against a release keeps working, and gets the same arrays."""

import json
from pathlib import Path

import pytest

from offlinekit.formats import registry
from tests.released import make

RELEASED = json.loads((Path(__file__).parent / "0.1.0.json").read_text())
_LOOKING = {"list", "info", "check", "diff", "report"}
_DRAWING = {"select", "mask", "mix", "run"}
REFUSED_FOR_NO_EFFECT = {"--seed": RELEASED["flags"].keys() - _DRAWING, "--tag": _LOOKING}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_taken(command):
    """One that took one value may since take several."""
    now = make.flags()[command]
    for flag, then in RELEASED["flags"][command].items():
        if command in REFUSED_FOR_NO_EFFECT.get(flag, ()):
            continue
        assert now.get(flag) in (then, f"{then}s"), flag


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_every_parameter_is_still_taken(name):
    then, now = RELEASED["parameters"][name], make.parameters()[name]
    assert now["positional"][: len(then["positional"])] == then["positional"]
    formats_own = registry.export_parameters() if name == "export" else ()
    assert set(then["keyword"]) - {"options"} <= {*now["keyword"], *formats_own}


@pytest.mark.warns("join-lacks-final-values")
def test_commands_give_the_same_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command, now in make.outputs().items():
        then = RELEASED["outputs"][command]
        assert {path: now["digests"].get(path) for path in then["digests"]} == then["digests"], (
            command
        )
