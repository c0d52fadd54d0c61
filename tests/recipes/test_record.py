"""`recipe` and `verify`: every output says how to make it again."""

import json
import shutil
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.formats import registry
from tests.support.data import GOLDEN, read_hdf5, write_hdf5


@pytest.fixture(autouse=True)
def logs(run):
    Path("data/deep").mkdir(parents=True)
    shutil.copy(GOLDEN / "expert.hdf5", "data/e.hdf5")
    shutil.copy(GOLDEN / "offline.hdf5", "data/deep/r.hdf5")


def test_every_output_of_a_shipped_recipe_is_made_again(run):
    settings = ["--set=expert=data/e.hdf5", "--set=offline=data/deep/r.hdf5"]
    run("run", "smodice", *settings, "--set=expert_episodes=3", "--tag", "commit=4f2a", "-o", "out")
    Path("data").rename("moved")
    Path("moved/e.hdf5").rename("moved/renamed.h5")
    for name in ("dataset.hdf5", "demonstration.hdf5", "stats.json"):
        text = run("recipe", f"out/{name}").stdout
        defaults = [each["default"] for each in tomllib.loads(text)["parameters"].values()]
        assert sorted(defaults) == ["e.hdf5", "r.hdf5"] and 'commit = "4f2a"' in text
        assert "data/" not in text and "Cannot" not in text
        run("verify", f"out/{name}", "--inputs", "moved")


@pytest.mark.parametrize("to", registry.writable())
def test_every_export_is_made_again(run, to):
    best = offlinekit.select(offlinekit.open("data/e.hdf5", fps=10, drop="infos"), sample=3, seed=5)
    offlinekit.export(best, "best-v0", to=to)
    assert "seed = 5" in offlinekit.recipe("best-v0")
    assert offlinekit.verify("best-v0", inputs="data")["same"]


def test_an_export_that_was_read_is_an_input_of_its_own(run):
    run("export", "data/e.hdf5", "-o", "data/theirs.npz")
    run("select", "data/theirs.npz", "--top", 2, "-o", "out.hdf5")
    Path("data/e.hdf5").unlink()
    run("verify", "out.hdf5")


def test_files_that_options_name_are_inputs(run):
    np.save("data/learned.npy", np.arange(342.0))
    figures = offlinekit.stats("data/deep/r.hdf5")
    figures["fields"]["observations"]["mean"][0] += 1
    Path("data/edited.json").write_text(json.dumps(figures))
    run("derive", "data/e.hdf5", "--attach", "rewards=data/learned.npy", "-o", "a.hdf5")
    run("normalize", "a.hdf5", "--stats", "data/edited.json", "-o", "b.hdf5")
    parameters = tomllib.loads(offlinekit.recipe("b.hdf5"))["parameters"].values()
    assert [each["default"] for each in parameters] == ["e.hdf5", "learned.npy", "edited.json"]
    run("verify", "b.hdf5")
    np.save("data/learned.npy", np.zeros(342))
    assert "learned.npy has its name, but other" in run("verify", "b.hdf5", status=2).stderr


def test_a_folder_is_found_by_its_name_and_content(run):
    Path("data/deep/logs").mkdir()
    for number in range(3):
        np.savez(
            f"data/deep/logs/{number}.npz", observations=np.ones(4) * number, actions=np.ones(4)
        )
    run("convert", "data/deep/logs", "-o", "out.hdf5")
    run("verify", "out.hdf5", "--inputs", "data")
    Path("data/deep/logs/2.npz").unlink()
    run("verify", "out.hdf5", "--inputs", "data", status=2)


def test_inputs_of_one_name_and_size_are_told_apart(run):
    arrays = read_hdf5("data/e.hdf5")
    for folder, scale in (("mine", 1), ("theirs", 2)):
        Path("data", folder).mkdir()
        write_hdf5(f"data/{folder}/log.hdf5", arrays | {"rewards": arrays["rewards"] * scale})
    run("mix", "data/theirs/log.hdf5", "data/mine/log.hdf5", "-o", "out.hdf5")
    run("verify", "out.hdf5", "--inputs", "data")


def test_other_arrays_are_status_1_and_it_says_where(run):
    rewards = offlinekit.load("data/e.hdf5")["rewards"]
    rewards[40] += 1
    honest = offlinekit.absorb("data/e.hdf5")
    other = offlinekit.absorb(offlinekit.derive("data/e.hdf5", attach={"rewards": rewards}))
    vars(other.manifest)["history"] = honest.manifest.history
    offlinekit.save(other, "claimed.hdf5")
    result = json.loads(run("verify", "claimed.hdf5", "--json", status=1).stdout)
    assert [each["path"] for each in result["differences"]] == ["rewards"]
    assert "rewards: " in run("verify", "claimed.hdf5", status=1).stdout

    figures = offlinekit.stats("data/e.hdf5")
    figures["fields"]["actions"]["std"][1] *= 2
    Path("stats.json").write_text(json.dumps(figures))
    assert "fields/actions/std" in run("verify", "stats.json", status=1).stdout


FROM_PYTHON = {
    "attach": lambda: offlinekit.derive("data/e.hdf5", attach={"rewards": [0.5] * 342}),
    "function": lambda: offlinekit.apply("data/e.hdf5", lambda e: {"rewards": -e["rewards"]}),
    "came from Python": lambda: offlinekit.from_arrays(offlinekit.load("data/e.hdf5")),
}


@pytest.mark.parametrize("named", FROM_PYTHON)
def test_what_cannot_be_repeated_is_named(run, named):
    offlinekit.save(FROM_PYTHON[named](), "out.hdf5")
    comment = run("recipe", "out.hdf5").stdout.splitlines()[1]
    assert comment.startswith("# Cannot be repeated") and named in comment
    assert named in run("verify", "out.hdf5", status=2).stderr


def test_values_as_python_gives_them_are_repeated(run):
    dataset = offlinekit.select("data/e.hdf5", episodes=np.array([5, 1, 2]))
    dataset = offlinekit.select(dataset, episodes=dataset.returns > dataset.returns.min())
    dataset = offlinekit.edit(
        dataset, clip={"actions": (None, 0.5)}, slice={"observations": slice(2, 8)}
    )
    offlinekit.save(offlinekit.mask(dataset, split={"train": 0.7, "valid": 0.3}), "out.hdf5")
    run("verify", "out.hdf5")


def test_pairs_keep_their_order(run):
    run("derive", "data/e.hdf5", "--compute=z=reward * 2", "--compute=a=infos/z + 1", "-o", "out")
    run("verify", "out")


def test_it_downloads_nothing_unasked(run):
    dataset = offlinekit.open("data/e.hdf5")
    dataset.manifest.history[0].update(input={"id": "hopper-expert-v2"})
    dataset.manifest.history[0]["options"].update(mirror="http://127.0.0.1:9", refresh=True)
    offlinekit.save(dataset, "out.hdf5")
    assert "mirror" not in offlinekit.recipe("out.hdf5")
    assert "--download" in run("verify", "out.hdf5", status=2).stderr


def test_a_file_with_no_record(run):
    assert "no record" in run("recipe", "data/e.hdf5", status=1).stderr
    run("verify", "data/e.hdf5", status=2)
    run("verify", "absent.hdf5", status=2)


def test_it_imports_no_environment_unasked(run):
    dataset = offlinekit.open("data/e.hdf5")
    dataset.manifest.history[0].update(input={"id": "gym:their_envs:Maze-v0"})
    offlinekit.save(dataset, "out.hdf5")
    assert "--import their_envs" in run("verify", "out.hdf5", "--download", status=2).stderr


@pytest.mark.parametrize("to", [None, "dice", "d4rl"])
def test_an_output_that_was_changed_since_differs(run, to):
    run(*(["export", "--to", to] if to else ["absorb"]), "data/e.hdf5", "-o", "out.hdf5")
    with h5py.File("out.hdf5", "r+") as file:
        file["rewards"][7] += 1
    assert "rewards: " in run("verify", "out.hdf5", status=1).stdout


def test_the_folder_of_a_run_stands_for_its_dataset(run):
    run("run", "td3-bc", "--set", "data=data/e.hdf5", "-o", "out")
    assert offlinekit.recipe("out") == offlinekit.recipe("out/dataset.hdf5")
    run("verify", "out")
