"""The docs' examples run, their links lead somewhere, and the generated pages are fresh."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit.base.docstrings import documented_arguments
from tests.support.data import GOLDEN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        anchors = [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings]
        broken += [] if target.exists() and (not anchor or anchor in anchors) else [link]
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)})" not in readme] == []


GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))


@pytest.mark.parametrize("page", GENERATOR["PAGES"])
def test_the_generated_pages_are_fresh(page):
    assert (ROOT / "docs" / page).read_text() == GENERATOR["PAGES"][page](), "run `make docs`"


def test_every_public_parameter_is_typed_and_explained():
    faults = []
    for _, name, documented in GENERATOR["public_objects"]():
        faults += [] if documented.__doc__ else [f"{name} has no docstring"]
        helps = documented_arguments(documented)
        for each in GENERATOR["parameters_of"](documented):
            if each.annotation is each.empty or not helps.get(each.name):
                faults.append(f"{name}: {each.name}")
            if each.kind is each.VAR_KEYWORD and "format's own" not in helps.get(each.name, ""):
                faults.append(f"{name} hides its options in **{each.name}")
    assert faults == []


MISSPELT = [
    'offlinekit.absorb("a.hdf5", style="smodcie")',
    'offlinekit.absorb("a.hdf5", stlye="dac")',
    'offlinekit.select("a.hdf5", were="success")',
    'offlinekit.mask("a.hdf5", name="a", drop_idle="opnpi")',
    'offlinekit.mix("a.hdf5", "b.hdf5", balanse=True)',
    'offlinekit.normalize("a.hdf5", field={"actions": "minmax"})',
    'offlinekit.open("a.hdf5", on_error="skipp")',
    'offlinekit.save("a.hdf5", "b.hdf5", compression="zip")',
    'offlinekit.training.Windows("a.hdf5", seq_lenght=4)',
]


def test_mypy_takes_the_examples_and_refuses_a_misspelt_option_or_choice(tmp_path):
    for page in PAGES:
        if code := "\n".join(blocks(page, "python")):
            (tmp_path / (re.sub(r"\W", "_", name_of(page)) + ".py")).write_text(code)
    (tmp_path / "misspelt.py").write_text("\n".join(["import offlinekit.training", *MISSPELT]))
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\ncache_dir = {ROOT}/.mypy_cache/docs\n"
        "follow_imports = silent\n"
        "ignore_missing_imports = true\ncheck_untyped_defs = true\nallow_redefinition = true\n"
        # With the type stubs of NumPy 2.6, mypy does not finish on Gymnasium's own code.
        "[mypy-gymnasium.*]\nfollow_imports = skip\n"
    )
    arguments = [
        sys.executable,
        "-m",
        "mypy",
        ".",
        str(ROOT / "examples/plugin/offlinekit_example"),
    ]
    said = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stdout
    places = set(re.findall(r"^(\S+:\d+): error", said, re.M))
    assert places == {f"misspelt.py:{line}" for line in range(2, len(MISSPELT) + 2)}, said


def test_the_example_recipe(tmp_path):
    (recipe := tmp_path / "mine.toml").write_text(blocks("docs/recipes.md", "toml")[0])
    offlinekit.run(recipe, tmp_path, {"data": GOLDEN / "expert.hdf5", "absorbing": True})
    assert np.load(tmp_path / "train.npz")["observations"].shape == (100, 12)


def make(*arguments, folder):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MFLAGS"))}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    environment["OFFLINEKIT_CACHE"] = os.environ["D4RL_DATASET_DIR"] + "-notes"
    result = subprocess.run(["make", *arguments], cwd=folder, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_the_sweep_notices_a_changed_option_and_a_changed_input(tmp_path):
    (tmp_path / "data").mkdir()
    for env in ("hopper", "walker2d"):
        shutil.copy(GOLDEN / "expert.hdf5", tmp_path / f"data/{env}-expert.hdf5")
        shutil.copy(GOLDEN / "offline.hdf5", tmp_path / f"data/{env}-random.hdf5")
    (tmp_path / "Makefile").write_text(blocks("docs/makefile.md", "make")[0])
    times = {}

    def trained(*settings):
        make("RATIOS=0.5", "SEEDS=1", "STEPS=300", *settings, folder=tmp_path)
        now = {path.parts[-4]: path.stat().st_mtime_ns for path in tmp_path.glob("**/checked")}
        again = sorted(env for env in now if now[env] != times.get(env))
        times.update(now)
        return again

    assert trained() == ["hopper", "walker2d"]
    shutil.copy(GOLDEN / "offline.hdf5", tmp_path / "data/hopper-expert.hdf5")
    os.utime(tmp_path / "data/walker2d-expert.hdf5")
    assert trained() == ["hopper"]
    assert trained("ENVS=walker2d", "EPS=0.1") == ["walker2d"]


def test_the_demo_builds_and_then_has_nothing_to_do(tmp_path):
    arguments = ["--file", "examples/demo.mk", f"OUT={tmp_path}"]
    make(*arguments, folder=ROOT)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    make(*arguments, folder=ROOT)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == times
    ends = offlinekit.info(tmp_path / "masked.hdf5")["ends"]
    assert ends["terminal"] and ends["timeout"]
    assert np.load(tmp_path / "train.npz")["experts"].sum() == 5000
