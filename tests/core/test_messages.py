"""Messages name an option as their reader would type it, and leave all other text alone."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import offlinekit
from offlinekit.base.messages import DataError, Message, Setting
from tests.support.data import GOLDEN


@pytest.mark.parametrize(
    ("setting", "shell", "python", "recipe"),
    [
        (Setting("top"), "--top", "`top`", "`top`"),
        (Setting("on_error", "skip"), "--on-error skip", 'on_error="skip"', 'on-error = "skip"'),
        (Setting("limit", 5), "--limit 5", "limit=5", "limit = 5"),
        (Setting("strict", True), "--strict", "strict=True", "strict = true"),
        (Setting("drop", ["a", "b"]), "--drop a --drop b", 'drop=["a", "b"]', 'drop = ["a", "b"]'),
        (Setting("map", {"a": "b"}), "--map a=b", 'map={"a": "b"}', 'map = ["a=b"]'),
        (Setting("format"), "--from", "`format`", "`from`"),
        (
            Setting("join", stage="edit"),
            "`edit --join`",
            "edit(join=...)",
            "`join` in a step of edit",
        ),
        (Setting("where", "a > 0"), "--where 'a > 0'", 'where="a > 0"', 'where = "a > 0"'),
        (Setting("jobs", 1), "--jobs 1", "workers(jobs=1)", "--jobs 1"),
    ],
)
def test_each_interface_spells_a_setting_in_its_own_way(setting, shell, python, recipe):
    assert setting == shell
    assert (setting.spelled("python"), setting.spelled("recipe")) == (python, recipe)


def test_settings_survive_nesting_joining_and_pickling_and_other_text_stays():
    inner = DataError("{name}: use {it}", name="run {0} --seed 3", it=Setting("pad", True))
    either = "Or " + Message(" or ").join([Setting("a"), Setting("b")])
    outer = DataError("{error}, {count:,} times. {end}", error=inner, count=1000, end=either)
    error = pickle.loads(pickle.dumps(outer))
    assert str(error) == "run {0} --seed 3: use pad=True, 1,000 times. Or `a` or `b`"
    assert error.message == "run {0} --seed 3: use --pad, 1,000 times. Or --a or --b"


def test_one_mistake_in_all_three_places(run):
    data = GOLDEN / "expert.hdf5"
    said = run("select", data, "--random-offset", "--top", 1, "-o", "out", status=2).stderr
    assert "--random-offset goes with --stride." in said
    with pytest.raises(offlinekit.UsageError, match=r"^`random_offset` goes with `stride`\.$"):
        offlinekit.select(data, random_offset=True, top=1)
    Path("r.toml").write_text(
        f'[steps.select]\ninput = "{data}"\nrandom-offset = true\noutput = "a"'
    )
    said = run("run", "r.toml", "-o", "out", status=1).stderr
    assert "step select: `random-offset` goes with `stride`." in said


def texts_of_messages(tree):
    """Yield the strings in a module's code, less its docstrings."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and id(node) not in docstrings:
            yield node


def test_no_message_of_the_library_spells_a_flag_by_hand():
    """Only a whole command to copy has flags, and the command line itself."""
    package, found = Path(offlinekit.__file__).parent, []
    for path in package.rglob("*.py"):
        if path.parent.name == "cli" or path.name == "messages.py":
            continue
        lines = path.read_text().splitlines()
        for node in texts_of_messages(ast.parse("\n".join(lines))):
            around = " ".join(lines[max(0, node.lineno - 3) : node.end_lineno])
            flag = re.search(r"(?<![\w-])--(?!set|debug|help|list|json)[a-z]", node.value)
            if flag and not re.search(r"(offlinekit|pip|git|dask|tfds) [a-z{]", around):
                found.append(f"{path.relative_to(package)}:{node.lineno}")
    assert found == []
