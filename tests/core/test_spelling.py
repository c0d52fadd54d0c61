"""Messages name an option as their reader would type it."""

from pathlib import Path

import pytest

import offlinekit
from offlinekit.base import spelling
from tests.support.data import GOLDEN


@pytest.fixture(autouse=True)
def declared():
    """Flags are declared when their functions are first imported."""
    offlinekit.check(GOLDEN / "expert.hdf5")


@pytest.mark.parametrize(
    ("written", "python", "recipe"),
    [
        ("--top asks for 9.", "`top` asks for 9.", "`top` asks for 9."),
        (
            "Use --on-error skip to go on.",
            'Use on_error="skip" to go on.',
            'Use on-error = "skip" to go on.',
        ),
        ("Use --limit 5.", "Use limit=5.", "Use limit = 5."),
        ("Use --drop rewards.", 'Use drop="rewards".', 'Use drop = "rewards".'),
        ("Add --strict, or not.", "Add strict=True, or not.", "Add strict = true, or not."),
        (
            "Name it: --map a=b --map c=",
            'Name it: map={"a": "b", "c": ""}',
            'Name it: map = ["a=b", "c="]',
        ),
        ("Name one with --from.", "Name one with `format`.", "Name one with `from`."),
        (
            "Try `edit --join` first.",
            "Try edit(join=...) first.",
            "Try `join` in a step of edit first.",
        ),
        ("Use --where 'a > 0' now.", 'Use where="a > 0" now.', 'Use where = "a > 0" now.'),
        ("Use --jobs 1.", "Use workers(jobs=1).", "Use --jobs 1."),
        ("It needs --set data=x", 'It needs parameters={"data": "x"}', "It needs --set data=x"),
    ],
)
def test_options_are_respelled(written, python, recipe):
    assert (spelling.for_python(written), spelling.for_recipe(written)) == (python, recipe)


@pytest.mark.parametrize(
    "message",
    [
        "Run: offlinekit stats IN --mask train -o FILE",
        "Try:\n  offlinekit convert a.npz --map observations=x -o out.hdf5",
        "See `offlinekit convert --help`.",
        "There is no mask 'my --top mask'.",
        "runs/--top.hdf5 and a--b and --odd.hdf5: the episode's end",
        "Run again with --debug.",
    ],
)
def test_whole_commands_and_users_text_stay(message):
    assert spelling.for_python(message) == spelling.for_recipe(message) == message


def test_one_mistake_in_all_three_places(run):
    data = GOLDEN / "expert.hdf5"
    said = run("select", data, "--random-offset", "--top", 1, "-o", "out", status=2).stderr
    assert "--random-offset goes with --stride." in said
    with pytest.raises(offlinekit.UsageError, match=r"^random_offset=True goes with `stride`\.$"):
        offlinekit.select(data, random_offset=True, top=1)
    Path("r.toml").write_text(
        f'[steps.select]\ninput = "{data}"\nrandom-offset = true\noutput = "a"'
    )
    said = run("run", "r.toml", "-o", "out", status=1).stderr
    assert "step select: random-offset = true goes with `stride`." in said
