"""Thin files read as whole ones do, name their holders, and refuse any other."""

import os
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit as ok
from offlinekit.training import Windows
from tests.formats.canonical.test_frames import CHAIN, RGB
from tests.support.data import flags, write_hdf5
from tests.support.droid import frame_numbers, write_tree
from tests.support.rules import assert_canonical, manifest_of
from tests.test_docs import blocks


def holders_of(path, field=RGB):
    with h5py.File(path) as file:
        return [(place, array) for place, _, array in file[f"{field}/holders"].asstr()]


@pytest.fixture
def thin(cameras):
    ok.convert("pixels.hdf5", "holder.hdf5", image_codec="jpeg")
    ok.save(ok.select("holder.hdf5", first=4), "out/thin.hdf5", thin=True)
    return "out/thin.hdf5"


@pytest.mark.parametrize(
    ("codec", "holder_shards", "shards"),
    [
        ("pixels", None, None),
        ("jpeg", "6steps", None),
        ("av1", None, "9steps"),
        ("h264", "6steps", "9steps"),
    ],
)
@pytest.mark.warns("mostly-single-steps")
def test_a_thin_chain_equals_the_whole_chain_after_a_move(
    cameras, no_decoding, codec, holder_shards, shards
):
    ok.convert("pixels.hdf5", "here/holder", image_codec=codec, shard_size=holder_shards)
    whole = last = "here/holder"
    for number, stage in enumerate(CHAIN):
        with no_decoding():
            ok.save(stage(last), f"here/steps/{number}", thin=True, shard_size=shards)
        if number:
            (shutil.rmtree if shards else os.remove)(last)
        whole, last = stage(whole), f"here/steps/{number}"
    ok.save(whole, "whole.hdf5")
    os.renames("here", "far/away")

    last = "far/away/steps/4"
    file = f"{last}/shard-00000.hdf5" if shards else last
    assert holders_of(file) == [("../../holder" if shards else "../holder", RGB)]
    assert_canonical(file)
    assert ok.check(last)["findings"] == [
        finding | {"message": finding["message"].replace("whole.hdf5", last)}
        for finding in ok.check("whole.hdf5")["findings"]
    ]
    ok.convert(last, "made-whole.hdf5")
    for key in ("fields", "arrays", "history"):
        assert manifest_of("made-whole.hdf5")[key] == manifest_of("whole.hdf5")[key]
    np.testing.assert_equal(
        Windows(last, frame_stack=2)[3], Windows("whole.hdf5", frame_stack=2)[3]
    )


def test_a_mixture_has_several_holders_in_any_encodings(cameras):
    ok.convert("pixels.hdf5", "jpeg.hdf5", image_codec="jpeg")
    mixture = ok.mix("jpeg.hdf5", "pixels.hdf5")
    ok.save(mixture, "thin.hdf5", thin=True)
    assert holders_of("thin.hdf5") == [("jpeg.hdf5", RGB), ("pixels.hdf5", RGB)]
    ok.save(mixture, "shards", thin=True, shard_size="20steps")
    for thin in ("thin.hdf5", "shards"):
        ok.convert(thin, "whole.hdf5")
        assert_array_equal(assert_canonical("whole.hdf5")[RGB], mixture[RGB][:])
        with pytest.raises(ok.DataError, match="is an input"):
            ok.convert(thin, "pixels.hdf5")


def test_only_large_unchanged_fields_are_thin(tmp_path):
    steps = 5000
    values = np.random.default_rng(0).random((steps, 64), np.float32)
    arrays = {"observations": values, "infos/wide": values, "actions": values[:, :2]}
    raw = write_hdf5(tmp_path / "raw.hdf5", arrays | {"terminals": flags(steps, [99, steps - 1])})
    ok.convert(raw, tmp_path / "a.hdf5", thin=True)
    renamed = ok.edit(tmp_path / "a.hdf5", rename={"infos/wide": "infos/other"})
    changed = ok.derive(renamed, compute={"observations": "abs(observations)"})
    ok.save(changed, tmp_path / "b.hdf5", thin=True)
    assert holders_of(tmp_path / "b.hdf5", "infos/other") == [("a.hdf5", "infos/wide")]
    with h5py.File(tmp_path / "a.hdf5") as whole, h5py.File(tmp_path / "b.hdf5") as file:
        assert whole["infos/wide"].shape == values.shape
        assert file["observations"].shape[0] == file["actions"].shape[0] == steps
    assert_array_equal(ok.open(tmp_path / "b.hdf5")["infos/other"][:], values)


def test_frames_that_get_another_encoding_are_stored(thin):
    ok.convert(thin, "same.hdf5", thin=True, image_codec="jpeg")
    ok.convert(thin, "other.hdf5", thin=True, image_codec="png")
    assert holders_of("same.hdf5") == [("holder.hdf5", RGB)]
    expected = ok.open(thin)[RGB][:]
    os.remove("holder.hdf5")
    assert_array_equal(ok.open("other.hdf5")[RGB][:], expected)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (os.remove, "is missing"),
        (lambda path: ok.convert("pixels.hdf5", path, image_codec="jpeg:50"), "has changed"),
        (lambda path: shutil.copy("raw.hdf5", path), "cannot be opened"),
        (lambda path: shutil.copy("out/thin.hdf5", path), "has changed"),
        (lambda path: os.truncate(path, 3000), "cannot be opened"),
    ],
)
def test_a_holder_that_is_missing_or_changed_is_refused_by_name(thin, run, spoil, words):
    spoil("holder.hdf5")
    message = run("convert", thin, "-o", "whole.hdf5", status=1).stderr
    assert f"{thin} is thin, and holder.hdf5, which holds some of its rows, {words}" in message
    assert "holder.hdf5" in run("check", thin, status=1).output


@pytest.mark.parametrize("shard_size", [None, "6steps"])
def test_a_holder_that_is_made_again_with_the_same_arrays_serves(cameras, shard_size):
    ok.convert("pixels.hdf5", "holder", shard_size=shard_size)
    ok.convert("holder", "thin.hdf5", thin=True)
    other = ok.derive("pixels.hdf5", returns_to_go=True)
    ok.save(other, "holder", shard_size=shard_size, compression="lzf", tags={"commit": "b"})
    np.testing.assert_equal(ok.load("thin.hdf5"), cameras)


@pytest.mark.parametrize("shard_size", [None, "6steps"])
def test_holders_are_opened_only_for_the_fields_that_are_asked_for(cameras, run, shard_size):
    ok.convert("pixels.hdf5", "thin", thin=True, shard_size=shard_size)
    os.remove("pixels.hdf5")
    run("info", "thin")
    run("convert", "thin", "--drop", RGB, "-o", "rest.hdf5")
    for loaded in (ok.load("rest.hdf5"), ok.load("thin", fields=["actions"])):
        assert_array_equal(loaded["actions"], cameras["actions"])


def test_a_moved_holder_can_be_named_anew(thin, run):
    before = ok.load(thin)
    os.renames("holder.hdf5", "archive/frames.hdf5")
    assert "--holder" in run("convert", thin, "-o", "a.hdf5", status=1).stderr
    places = ["--holder", "pixels.hdf5", "--holder", "archive/frames.hdf5"]
    run("convert", thin, *places, "--thin", "-o", "a.hdf5")
    assert holders_of("a.hdf5") == [("archive/frames.hdf5", RGB)]
    np.testing.assert_equal(ok.load("a.hdf5"), before)


def test_check_reads_the_holder(thin):
    with h5py.File("holder.hdf5", "r+") as file:
        file[f"{RGB}/data"][-9] ^= 1
    assert f"holder.hdf5: {RGB}/data no longer matches" in str(ok.check(thin))


def test_a_holder_is_never_overwritten(thin):
    with pytest.raises(ok.DataError, match="is an input"):
        ok.convert(thin, "holder.hdf5", drop=RGB)


def test_links_to_the_folder_or_the_file_lead_to_the_holder(thin):
    Path("deep/down").mkdir(parents=True)
    Path("link").symlink_to("deep/down")
    ok.convert(thin, "link/a.hdf5", thin=True)
    Path("b.hdf5").symlink_to("deep/down/a.hdf5")
    for path in ("link/a.hdf5", "deep/down/a.hdf5", "b.hdf5"):
        assert_array_equal(ok.open(path)[RGB][:], ok.open(thin)[RGB][:])


RECIPE = """
[steps.convert]
input = "raw.hdf5"
output = "frames.hdf5"
[steps.select]
first = 3
output = "short.hdf5"
[steps.normalize]
output = "ready/train.hdf5"
"""


@pytest.mark.parametrize("shards", [(), ("--shard-size", "9steps")])
def test_later_outputs_of_a_recipe_refer_to_the_first(cameras, run, shards):
    Path("recipe.toml").write_text(RECIPE)
    for _ in range(2):
        run("run", "recipe.toml", "--thin", "--image-codec", "jpeg:80", *shards, "-o", "thin")
    run("run", "recipe.toml", "--image-codec", "jpeg:80", "-o", "whole")
    file = "thin/ready/train.hdf5" + ("/shard-00000.hdf5" if shards else "")
    assert holders_of(file) == [("../../frames.hdf5" if shards else "../frames.hdf5", RGB)]
    np.testing.assert_equal(ok.load("thin/ready/train.hdf5"), ok.load("whole/ready/train.hdf5"))


def test_only_the_first_rule_of_the_tutorials_camera_pipeline_touches_frames(run, no_decoding):
    write_tree("droid_raw", 5, 6, frames=6)
    rules = re.findall(r"^(\S+): (.*)\n\t(.*)", blocks("docs/makefile.md", "make")[1], re.M)
    for target, needs, command in [*rules[1:], rules[0]]:
        first, *_, last = needs.replace("$(RAW)", "droid_raw").split() * 2
        command = command.replace("$<", first).replace("$(word 2,$^)", last).replace("$@", target)
        with nullcontext() if first == "droid_raw" else no_decoding():
            run(*command.split()[1:])
    wrist = "observations/images/wrist"
    assert holders_of("build/train.hdf5", wrist) == [("frames.hdf5", wrist)]
    assert list(frame_numbers(ok.open("build/train.hdf5")[wrist][:6])) == list(range(6))


@pytest.mark.parametrize("shards", [None, "30000steps"])
def test_normalized_rows_stay_in_their_holder(tmp_path, monkeypatch, shards):
    monkeypatch.chdir(tmp_path)
    states = np.random.default_rng(0).normal(3, 2, (40_000, 16)).astype(np.float32)
    ok.save({"observations": states, "timeouts": np.arange(40_000) % 1000 == 999}, "holder")
    chain = [
        lambda d: ok.edit(d, scale={"observations[0]": 0.1}, shift={"observations": 0.3}),
        lambda d: ok.normalize(d, clip=2),
        lambda d: ok.mix(ok.select(d, episodes="::2"), ok.normalize("holder"), per_source=True),
    ]
    whole = last = "holder"
    for number, stage in enumerate(chain):
        ok.save(stage(last), f"thin{number}", thin=True, shard_size=shards)
        whole, last = stage(whole), f"thin{number}"
        np.testing.assert_equal(ok.load(last), ok.load(whole))
    file = f"{last}/shard-00000.hdf5" if shards else last
    assert holders_of(file, "observations")[0][0].endswith("holder")
    assert os.path.getsize(file) < states.nbytes / 10

    with h5py.File("thin0/shard-00000.hdf5" if shards else "thin0", "r+") as damaged:
        damaged["observations/transforms"][0] = '[{"type": "absorb", "style": "dac"}]'
    with pytest.raises(ok.DataError, match="does not fit it"):
        ok.load("thin0", accept_edits=True)
