"""Recipes that users write."""

import json
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from tests.support.data import GOLDEN, counting, rows_of, write_hdf5
from tests.support.rules import manifest_of

RECIPE = """\
[parameters]
data = { help = "Where the logs are." }
count = 2

[steps.convert]
input = "{data}"

[steps.best]
command = "select"
top = "{count}"

[steps.edit]
scale = { rewards = -1 }
output = "nested/out.hdf5"
tag = "paper=é"
"""


@pytest.fixture
def recipe(run):
    write_hdf5("@in put.hdf5", counting(6, [1, 3, 5]))

    def invoke(text, *arguments, status=0, encoding="utf-8"):
        Path("mine.toml").write_bytes(text.encode(encoding))
        return run(
            "run", "mine.toml", "--set", "data=@in put.hdf5", "-o", "out", *arguments, status=status
        )

    return invoke


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_a_recipe_as_people_save_it(recipe, encoding, newline):
    recipe(RECIPE.replace("\n", newline), "--tag", "commit=abc", encoding=encoding)
    assert offlinekit.load("out/nested/out.hdf5")["rewards"].tolist() == [-2, -3, -4, -5]
    assert manifest_of("out/nested/out.hdf5")["tags"] == {"paper": "é", "commit": "abc"}


def test_set_reaches_parameters_and_the_options_of_steps(recipe):
    recipe(RECIPE, "--set", "count=1", "--set", "best.by=-return")
    assert rows_of(offlinekit.open("out/nested/out.hdf5")) == [[0, 1]]


def test_a_repeated_key_gives_a_list(recipe):
    recipe(RECIPE, "--set", "data=@in put.hdf5")
    assert rows_of(offlinekit.open("out/nested/out.hdf5")) == [[4, 5], [4, 5]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("top =", "tpo =", "step best: tpo is not an option of select. Did you mean top?"),
        ('"{count}"', '"ten"', "step best: `top` takes a count"),
        ("{count}", "{cuont}", "step best: top: {cuont} is no parameter. Did you mean count?"),
        ('"select"', '"choose"', "step best: command cannot be 'choose'"),
        ("top =", 'input = "@edit"\ntop =', "step best: input: @edit is not an earlier step"),
        ("top =", 'input = "convert"\ntop =', "step best: input: convert is a step, not a file"),
        ("top =", 'invert = "maybe"\ntop =', "step best: `invert` takes true or false"),
        ("top =", 'where = "return >"\ntop =', "step best: `where`: cannot read"),
        ("rewards = -1", 'rewards = "x"', "step edit: `scale` takes a number"),
        ("nested/", "../", "step edit: output: '../out.hdf5' must be a name inside"),
        ('output = "nested/out.hdf5"', "", "no step writes anything"),
        ("[parameters]", "[params]", "params is no part of a recipe"),
        ("[parameters]", "format_version = 2\n[parameters]", "Upgrade offlinekit"),
        ('"select"', "select", "line 9"),
    ],
)
def test_a_mistake_is_reported_before_any_input_is_opened(recipe, old, new, message):
    Path("@in put.hdf5").unlink()
    said = recipe(RECIPE.replace(old, new), status=1).stderr
    assert said.startswith("Error: mine.toml: ") and message in said and not Path("out").exists()


def test_mistakes_on_the_command_line(recipe, run):
    assert "Did you mean count?" in recipe(RECIPE, "--set", "cuont=1", status=2).stderr
    assert "count takes a whole number" in recipe(RECIPE, "--set", "count=x", status=2).stderr
    assert (
        "needs --set data=... Where the logs are."
        in run("run", "mine.toml", "-o", "out", status=2).stderr
    )
    assert "Did you mean smodice" in run("run", "smodise", "-o", "out", status=1).stderr


def test_a_fault_in_the_data_names_the_step(recipe):
    assert (
        "step best: @in put.hdf5: `top` asks for 9"
        in recipe(RECIPE, "--set", "count=9", status=1).stderr
    )


def test_only_the_fields_and_rows_that_reach_an_output_are_read(run):
    arrays = counting(3000, [999, 1999, 2999], **{"infos/x": [0.0] * 3000})
    for key in ("observations", "actions"):
        arrays[key] = arrays[key][:, 0]
    with h5py.File(write_hdf5("in.hdf5", arrays, chunks=(1000,), compression="gzip"), "r+") as file:
        for key, row in (("infos/x", 0), ("actions", 2000)):
            file[key].id.write_direct_chunk((row,), b"reading this would fail")
    Path("mine.toml").write_text("""
        [steps.stats]
        input = "in.hdf5"
        [steps.normalize]
        input = "in.hdf5"
        stats = "@stats"
        [steps.select]
        episodes = 0
        [steps.export]
        to = "dice"
        output = "dice.hdf5"
    """)
    assert offlinekit.run("mine.toml", "out") == [Path("out/dice.hdf5")]
    assert "is damaged" in run("convert", "in.hdf5", "-o", "all.hdf5", status=1).stderr


def test_no_output_replaces_the_input_of_another_step(run):
    write_hdf5("in.hdf5", counting(2))
    write_hdf5("other.hdf5", counting(2))
    Path("mine.toml").write_text(
        '[steps.convert]\ninput = "other.hdf5"\noutput = "in.hdf5"\n'
        '[steps.stats]\ninput = "in.hdf5"\noutput = "stats.json"'
    )
    assert "an input is never changed" in run("run", "mine.toml", "-o", ".", status=1).stderr


def test_a_dry_run_prints_any_text_so_that_a_shell_reads_it_back(recipe):
    label = "a\tb 'c' \x1b[31m é"
    text = '[parameters]\ndata = ""\n[steps.mix]\ninput = "{data}"\noutput = "o"\n'
    text += f"label = [{json.dumps(label)}]"
    line = recipe(text, "--dry-run").stdout.strip()
    echoed = subprocess.run(
        ["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True
    )
    assert line.isprintable() and label in echoed.stdout.decode().split("\0")


def test_the_same_statistics_are_computed_once(recipe):
    steps = '[steps.stats]\ninput = "{data}"\n[steps.again]\ncommand = "stats"\ninput = "{data}"\n'
    for name in ("stats", "again"):
        steps += f'[steps.by-{name}]\ncommand = "normalize"\ninput = "{{data}}"\n'
        steps += f'stats = "@{name}"\noutput = "{name}.hdf5"\n'
    lines = recipe(f'[parameters]\ndata = ""\n{steps}', "--dry-run").stdout
    assert lines.count("offlinekit stats") == 1 and lines.count("--stats out/steps/stats.json") == 2


def test_a_reading_option_may_be_only_for_the_formats_that_take_it(episodes, tmp_path):
    text = '[steps.convert]\ninput = "{}"\n"image-size?" = "8x8"\nlimit = 1\noutput = "all.hdf5"'
    offlinekit.save(episodes([2, 3]), stored := tmp_path / "stored.hdf5")
    (recipe := tmp_path / "mine.toml").write_text(text.format(stored))
    (written,) = offlinekit.run(recipe, tmp_path / "out")
    assert offlinekit.open(written).lengths.tolist() == [2]
    with pytest.raises(offlinekit.DataError, match="does not apply"):
        offlinekit.run(recipe, tmp_path / "out", {"convert.image-size": "8x8"})


@pytest.mark.parametrize(
    "keys", ['input = "gym:Maze-v0"\nimport = "unasked_envs"', 'input = "gym:unasked_envs:Maze-v0"']
)
def test_a_recipe_imports_no_environment_unasked(run, monkeypatch, keys):
    Path("unasked_envs.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    Path("mine.toml").write_text(f'[steps.convert]\n{keys}\noutput = "data.hdf5"')
    for command in (["run", "mine.toml", "-o", "out"], ["info", "mine.toml"]):
        assert "--import unasked_envs" in run(*command, status=1).stderr
    assert not Path("imported").exists()


def visible(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def test_no_output_of_a_replaced_run_stays(run):
    data = GOLDEN / "expert.hdf5"
    Path("other.toml").write_text(f'[steps.convert]\ninput = "{data}"\noutput = "other.hdf5"')
    run("run", "other.toml", "-o", "out")
    Path("out/notes.txt").write_text("mine")
    offlinekit.run("smodice", "out", {"expert": data, "offline": data, "expert_episodes": 2})
    assert "demonstration.hdf5" in visible("out")
    run("run", "iql", "--set", f"data={data}", "-o", "out")
    assert visible("out") == ["dataset.hdf5", "notes.txt", "other.hdf5"]


def test_an_earlier_output_stays_if_it_is_an_input_and_is_refused_if_it_changed(run):
    data = GOLDEN / "expert.hdf5"
    offlinekit.run("smodice", "out", {"expert": data, "offline": data, "expert_episodes": 2})
    arguments = ["run", "rlpd", "--set", "data=out/demonstration.hdf5", "-o", "out"]
    Path("out/stats.json").write_text("{}")
    assert "stats.json" in run(*arguments, status=1).stderr
    run(*arguments, "--overwrite")
    assert visible("out") == ["dataset.hdf5", "demonstration.hdf5"]


def test_the_folder_of_a_run_opens_as_its_dataset(run):
    offlinekit.run("td3-bc", "out", {"data": GOLDEN / "expert.hdf5"})
    np.testing.assert_equal(offlinekit.load("out"), offlinekit.load("out/dataset.hdf5"))
    shutil.copytree("out", "copied", ignore=shutil.ignore_patterns(".*"))
    assert "copied/dataset.hdf5" in run("info", "copied", status=1).stderr


def test_help_shows_a_recipes_parameters(run):
    shown = " ".join(run("run", "smodice", "--help").stdout.split())
    assert "--set expert_episodes=" in shown and "Default: 200." in shown and "--dry-run" in shown
    assert "Did you mean smodice" in run("run", "smodise", "--help", status=2).stderr


@pytest.mark.parametrize(("value", "episodes"), [("", 1), ("false", 1), ("not failed", 8)])
def test_not_turns_a_condition_round(run, value, episodes):
    Path("mine.toml").write_text(
        f'[parameters]\nall = ""\n[steps.select]\ninput = "{GOLDEN}/expert.hdf5"\ntop = 1\n'
        'when = "not {all}"\n[steps.convert]\noutput = "dataset.hdf5"'
    )
    run("run", "mine.toml", "--set", f"all={value}", "-o", "out")
    assert offlinekit.open("out").episodes == episodes


def test_the_runs_seed_goes_only_to_the_steps_that_draw(run):
    steps = f'[steps.derive]\ninput = "{GOLDEN}/expert.hdf5"\ntimesteps = true\n[steps.select]\n'
    Path("drawn.toml").write_text(f'{steps}sample = 3\noutput = "dataset.hdf5"')
    Path("fixed.toml").write_text(f'{steps}top = 3\noutput = "dataset.hdf5"')
    run("run", "drawn.toml", "--seed", 5, "-o", "out")
    expected = offlinekit.select(GOLDEN / "expert.hdf5", sample=3, seed=5)
    assert offlinekit.open("out").lengths.tolist() == expected.lengths.tolist()
    run("run", "fixed.toml", "--seed", 5, "-o", "out", status=2)


def test_a_shipped_recipes_refusal_names_the_parameters_of_its_step(run):
    inputs = [f"--set={name}={GOLDEN}/expert.hdf5" for name in ("expert", "offline")]
    assert "--set expert_episodes=" in run("run", "smodice", *inputs, "-o", "a", status=1).stderr
