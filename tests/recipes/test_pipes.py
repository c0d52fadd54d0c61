"""A pipe carries a recipe, and gives what the same commands give with files in between."""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit.training import Normalizer, UniformSampler
from tests.support.data import GOLDEN


@pytest.fixture(autouse=True)
def logs(run):
    shutil.copy(GOLDEN / "expert.hdf5", "e.hdf5")
    shutil.copy(GOLDEN / "offline.hdf5", "r.hdf5")


def shell(line, program="sh"):
    function = f'offlinekit() {{ {shlex.quote(sys.executable)} -m offlinekit "$@"; }}; '
    environment = os.environ | {"PYTHONPATH": str(Path(offlinekit.__file__).parents[1])}
    return subprocess.run(
        [program, "-c", function + line], capture_output=True, text=True, env=environment
    )


def piped(run, *commands, status=0):
    """Run commands in this process, each with what the one before printed."""
    text = None
    for command in commands[:-1]:
        text = run(*shlex.split(command), "-o", "-", input=text).stdout
    return run(*shlex.split(commands[-1]), input=text, status=status)


def assert_same(first, second):
    assert offlinekit.diff(first, second)["differences"] == []


def random_chain(seed):
    """Return stages and their options, in an order that any of these data allow."""
    rng = random.Random(seed)
    choices = [
        ("select", {"sample": rng.randint(4, 7), "seed": rng.randint(0, 3)}),
        ("select", {"where": "length > 3", "top": "90%"}),
        ("edit", {"scale": f"rewards={rng.random()}", "clip": "actions=-0.5:0.5"}),
        ("edit", {"slice": "observations=0:6", "drop": "infos?"}),
        ("mask", {"name": f"best{seed}", "top": 2}),
        ("derive", {"returns_to_go": True, "discount": 0.9}),
        ("derive", {"compute": ["infos/z=reward * 2", "infos/a=infos/z + 1"]}),
        ("normalize", {"eps": 1e-3}),
    ]
    chain = rng.sample(choices, rng.randint(2, 4))
    return chain + [("absorb", {"style": "dac"})] * rng.randint(0, 1)


def words(name, source, options):
    flags = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            flags.append(flag if each is True else f"{flag}={each}")
    return shlex.join([name, source, *flags])


@pytest.mark.parametrize("seed", range(8))
def test_every_route_gives_the_same_arrays_and_the_same_recipe(run, seed):
    chain, count = random_chain(seed), 2 + seed % 3
    mix = f"mix --expert e.hdf5 --expert-episodes {count} --offline r.hdf5"
    output = "out.npz" if seed % 2 else "out.hdf5"
    last = f"{'export' if seed % 2 else 'convert'} {{}} --tag by=me -o {{}}/{output}"

    run(*mix.split(), "-o", "0.hdf5")
    for number, (name, options) in enumerate(chain):
        run(*shlex.split(words(name, f"{number}.hdf5", options)), "-o", f"{number + 1}.hdf5")
    run(*last.format(f"{len(chain)}.hdf5", "files").split())

    commands = [mix, *(words(name, "-", options) for name, options in chain)]
    if seed < 2:
        line = " | ".join(f"offlinekit {command} -o -" for command in commands)
        done = shell(f"{line} | offlinekit {last.format('-', 'pipe')}")
        assert done.returncode == 0, done.stderr
    else:
        piped(run, *commands, last.format("-", "pipe"))

    dataset = offlinekit.mix(expert="e.hdf5", expert_episodes=count, offline="r.hdf5")
    steps = f'[steps.mix]\nexpert = "e.hdf5"\nexpert-episodes = {count}\noffline = "r.hdf5"\n'
    for number, (name, options) in enumerate(chain):
        dataset = getattr(offlinekit, name)(dataset, **options)
        steps += f'[steps.step{number}]\ncommand = "{name}"\n'
        steps += "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    write = offlinekit.export if seed % 2 else offlinekit.save
    write(dataset, f"python/{output}", tags={"by": "me"})
    Path("mine.toml").write_text(f'{steps}[steps.{last.split()[0]}]\noutput = "{output}"\n')
    run("run", "mine.toml", "--tag", "by=me", "-o", "recipe")

    printed = run("recipe", f"files/{output}").stdout
    run("run", "-", "-o", "again", input=printed)
    for route in ("pipe", "python", "recipe", "again"):
        assert_same(f"files/{output}", f"{route}/{output}")
        assert offlinekit.recipe(f"{route}/{output}") == printed


def test_printing_a_recipe_opens_no_data_and_checks_the_options(run):
    text = run("select", "absent.hdf5", "--limit", 9, "--top", "10%", "-o", "-").stdout
    steps = tomllib.loads(text)["steps"]
    assert steps["convert"] == {"input": "absent.hdf5", "limit": 9}
    assert steps["select"]["top"] == "10%"
    assert run("select", "e.hdf5", "--top", "lots", "-o", "-", status=2).stdout == ""
    run("select", "e.hdf5", "--top", "1", status=2)
    run("export", "absent.hdf5", "--to", "d4rl", "-o", "-", status=2)
    for flag in ("--thin", "--compression=gzip", "--json", "--if-changed", "--overwrite"):
        assert run("convert", "e.hdf5", flag, "-o", "-", status=2).stdout == ""


def test_a_saved_pipe_is_an_input_anywhere(run):
    run("select", "r.hdf5", "--top", 3, "-o", "best.toml")
    run("select", "r.hdf5", "--top", 3, "-o", "best.hdf5")
    assert_same(offlinekit.open("best.toml"), "best.hdf5")
    batches = [UniformSampler(name, 8).sample() for name in ("best.toml", "best.hdf5")]
    np.testing.assert_equal(*batches)
    for name in ("best.toml", "best.hdf5"):
        run("mix", "--expert", name, "--offline", "e.hdf5", "-o", f"{name}.mixed")
        run("run", "td3-bc", "--set", f"data={name}", "-o", f"{name}.run")
    assert_same("best.toml.mixed", "best.hdf5.mixed")
    assert_same("best.toml.run/dataset.hdf5", "best.hdf5.run/dataset.hdf5")
    run("normalize", "best.toml", "-o", "scaled.toml")
    raw, scaled = (offlinekit.load(name)["observations"] for name in ("best.toml", "scaled.toml"))
    np.testing.assert_equal(Normalizer.from_file("scaled.toml").observation(raw), scaled)
    run("run", "best.toml", "-o", "out")
    assert_same("out", "best.hdf5")


@pytest.mark.parametrize(
    "command",
    ["info -", "check -", "stats -", "diff - dataset.hdf5", "report - -o r.html", "recipe -"],
)
def test_every_command_that_looks_takes_a_pipe(run, command):
    run("select", "r.hdf5", "--top", 3, "-o", "dataset.hdf5")
    from_pipe = piped(run, "select r.hdf5 --top 3", command).stdout
    from_file = run(*command.replace(" -", " dataset.hdf5", 1).split()).stdout
    assert sorted(re.findall(r"\w+", from_pipe.partition("\n")[2])) == sorted(
        re.findall(r"\w+", from_file.partition("\n")[2])
    )


def test_process_substitution_and_statistics_in_the_middle(run):
    done = shell(
        "offlinekit mix --expert <(offlinekit select e.hdf5 --top 2 -o -) --offline r.hdf5 -o -"
        " | offlinekit normalize - --stats <(offlinekit stats r.hdf5 -o -) -o -"
        " | offlinekit convert - -o out.hdf5",
        "bash",
    )
    assert done.returncode == 0, done.stderr
    mixture = offlinekit.mix(expert=offlinekit.select("e.hdf5", top=2), offline="r.hdf5")
    assert_same("out.hdf5", offlinekit.normalize(mixture, stats=offlinekit.stats("r.hdf5")))
    run("verify", "out.hdf5")


def test_failure_travels_without_pipefail():
    done = shell(
        "offlinekit select e.hdf5 --top lots -o - | offlinekit absorb - -o -"
        " | offlinekit export - -o out.npz"
    )
    assert done.returncode == 1 and done.stderr.count("the command before failed") == 2
    assert not Path("out.npz").exists()


def test_a_recipe_that_is_cut_anywhere_is_refused(run):
    text = piped(run, "select e.hdf5 --top 3", "absorb - -o -").stdout
    for length in range(0, text.rindex("#") + 3, 3):
        said = run("convert", "-", "-o", "out", input=text[:length], status=1).stderr
        assert "the command before failed" in said
    said = run("info", "-", input=Path("e.hdf5").read_bytes(), status=1).stderr
    assert "not data" in said


def test_an_error_names_its_step_and_spells_flags(run):
    said = piped(run, "mix --expert e.hdf5 --expert-episodes 99", "absorb -", "info -", status=1)
    assert "step mix" in said.stderr and "--expert-episodes" in said.stderr


def test_what_is_typed_stays_text(run):
    name, tag = '@{a} "é"\\\x1b\n.hdf5', "{brace}{a}'\"\x7f"
    shutil.copy("e.hdf5", name)
    first = shlex.join(["mix", name, "--label", "{data}", "--tag", f"{{k}}={tag}"])
    assert "\x1b" not in piped(run, first, "absorb - -o -").stdout
    piped(run, first, "absorb -", "convert - -o out.hdf5")
    assert offlinekit.info("out.hdf5")["tags"] == {"{k}": tag}
    assert set(offlinekit.open("out.hdf5").columns["label"]) == {"{data}"}
    run("verify", "out.hdf5")


def test_a_function_needs_import_where_it_runs(run):
    Path("piped_rewards.py").write_text("def double(e):\n    return {'rewards': e['rewards'] * 2}")
    first = "apply e.hdf5 --function piped_rewards:double"
    assert "--import piped_rewards" in piped(run, first, "convert - -o a", status=1).stderr
    assert "piped_rewards" not in sys.modules
    piped(run, first, "absorb -", "convert - -o a --import piped_rewards")
    assert "--import piped_rewards" in run("verify", "a", status=2).stderr
    run("verify", "a", "--import", "piped_rewards")


def test_a_lossy_codec_in_the_middle_acts_as_in_a_file(run):
    frames = np.random.default_rng(0).integers(0, 255, (6, 16, 16, 3), "u1")
    np.savez("film.npz", observations=frames, actions=np.ones(6), terminals=np.arange(6) == 5)
    run("convert", "film.npz", "--image-codec", "jpeg:20", "-o", "1.hdf5")
    run("edit", "1.hdf5", "--resize", "observations=8x8", "-o", "2.hdf5")
    piped(run, "convert film.npz --image-codec jpeg:20", "edit - --resize observations=8x8 -o 3")
    assert_same("2.hdf5", "3")
    run("verify", "2.hdf5")


def test_no_input_of_a_pipe_is_replaced_nor_a_recipe_that_was_edited(run):
    run("convert", "e.hdf5", "-o", "a.hdf5")
    piped(run, "absorb a.hdf5", "convert - -o a.hdf5 --overwrite", status=1)
    for top in (2, 3):
        run("select", "a.hdf5", "--top", top, "-o", "best.toml")
    run("absorb", "best.toml", "-o", "best.toml", status=1)
    Path("best.toml").write_text(Path("best.toml").read_text().replace('"3"', '"4"'))
    run("select", "a.hdf5", "--top", 2, "-o", "best.toml", status=1)
    assert offlinekit.open("best.toml").episodes == 4


def test_a_recipe_that_is_no_one_dataset_is_no_input(run):
    Path("self.toml").write_text('[steps.absorb]\ninput = "self.toml"')
    assert "its own input" in run("info", "self.toml", status=1).stderr
    Path("unset.toml").write_text('[parameters.data]\n[steps.absorb]\ninput = "{data}"')
    assert "left to set" in run("info", "unset.toml", status=1).stderr
    step = '[steps.{0}]\ncommand = "convert"\ninput = "e.hdf5"\noutput = "{0}"\n'
    Path("two.toml").write_text(step.format("a") + step.format("b"))
    assert "several datasets" in run("info", "two.toml", status=1).stderr
