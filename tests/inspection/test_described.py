"""Column names, units, rates, encodings and bytes, as `info`, `check`, `diff` and `report` show."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.dataset.dataset import Variable
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.fields.meaning import Form
from offlinekit.storage.media.pictures import ByteRows, PictureFrames, encode_jpeg
from tests.support import bags
from tests.support.data import rollouts

FRAMES = np.random.default_rng(0).integers(256, size=(30, 16, 16, 3), dtype=np.uint8)
FILES = [encode_jpeg(frame, 90) for frame in FRAMES]


def with_field(dataset, path, field):
    return dataset.with_rows({path: field})


def byte_rows(rows):
    return ByteRows(np.array(rows, object), is_padded=False)


def filmed(dataset, files):
    return with_field(dataset, "infos/camera", PictureFrames.like_first(byte_rows(files), "camera"))


@pytest.fixture
def arm(flat):
    """Episodes of 10 and 20 steps at 4 fps, whose action `grip` is constant."""
    arrays = rollouts([10, 20])
    arrays["actions"][:, 1] = 0
    dataset = offlinekit.open(flat(arrays))
    actions = views.described(dataset["actions"], names=["<lift>", "grip"], units=["m", ""])
    sources = (replace(dataset.manifest.sources[0], fps=4.0),)
    dataset = replace(dataset, manifest=replace(dataset.manifest, sources=sources))
    return with_field(dataset, "actions", actions)


def with_nan(dataset):
    values = dataset["actions"][:]
    values[16, 0] = np.nan
    described = views.with_description(ArrayField(values), dataset["actions"].description)
    return with_field(dataset, "actions", described)


def test_info_shows_names_units_and_the_rate(arm, run):
    offlinekit.save(arm, "arm.hdf5")
    printed = run("info", "arm.hdf5").stdout
    assert "actions  <lift> (m), grip" in printed
    assert "d4rl (4 fps)" in printed
    summary = json.loads(run("info", "arm.hdf5", "--json").stdout)
    assert summary["fields"]["actions"]["units"] == ["m", ""]
    assert "names" not in summary["fields"]["observations"]
    assert offlinekit.info(filmed(arm, FILES))["fields"]["infos/camera"]["encoding"] == "jpeg"


def test_info_and_report_show_forms_and_origins(arm, run):
    derived = offlinekit.derive(arm, returns_to_go=True, discount=0.5)
    offlinekit.save(offlinekit.edit(derived, delta=["actions[0]"]), "a.hdf5")
    fields = offlinekit.info("a.hdf5")["fields"]
    assert fields["actions"]["forms"] == ["per-step", ""]
    assert fields["returns_to_go"]["origin"] == {
        "rule": "to-go",
        "source": "rewards",
        "setting": 0.5,
    }
    assert "origin" not in fields["observations"]
    run("report", "a.hdf5", "-o", "page.html")
    for shown in (run("info", "a.hdf5").stdout, Path("page.html").read_text("utf-8")):
        assert "column 0 per-step; changed" in shown
        assert "sums to go of rewards at the discount 0.5" in shown


def test_diff_notes_other_forms_and_rules(arm):
    def stated(motion, discount):
        dataset = offlinekit.derive(arm, returns_to_go=True, discount=discount)
        actions = views.described(arm["actions"], forms=(Form(), Form(motion=motion)))
        return with_field(dataset, "actions", actions)

    (note,) = offlinekit.diff(stated("absolute", 1), stated("per-step", 0.5))["notes"]
    assert "the form absolute against per-step in column grip" in note
    assert "discount 1.0 against sums to go of rewards at the discount 0.5" in note
    assert offlinekit.diff(stated("absolute", 1), stated("absolute", 1))["notes"] == []


def test_padding_counts_in_no_figure(tmp_path):
    rng = np.random.default_rng(0)
    wide = {"observations": 7 + rng.random((8, 4)), "rewards": np.full(8, 5.0)}
    narrow = {"observations": 7 + rng.random((8, 3)), "rewards": np.full(8, -3.0)}
    parts = (offlinekit.from_arrays(arrays, lengths=[4, 4]) for arrays in (wide, narrow))
    mixture = offlinekit.mix(*parts, pad=True)
    rewards = Variable(mixture["rewards"], real=ArrayField(np.arange(16) < 8))
    mixture = mixture.with_variables({"rewards": rewards})

    assert offlinekit.info(mixture)["returns"] == {"mean": 20, "std": 0, "min": 20, "max": 20}
    assert [row["return"] for row in offlinekit.info(mixture, episodes=True)] == [
        20,
        20,
        None,
        None,
    ]
    offlinekit.report(mixture, tmp_path / "page.html", episodes=[3])
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "always 20" in page and "always 5" in page and "16 states" in page
    assert "always 0" not in page and "always -3" not in page and "<span>0</span>" not in page


def test_a_dataset_without_rewards_has_no_returns(arm, tmp_path):
    bare = offlinekit.edit(arm, drop="rewards")
    assert offlinekit.info(bare)["returns"] is None
    assert [row["return"] for row in offlinekit.info(bare, episodes=True)] == [None, None]
    offlinekit.report(bare, tmp_path / "page.html")
    assert "<h2>Lengths</h2>" in (tmp_path / "page.html").read_text("utf-8")


def test_independent_transitions_have_no_returns(run):
    dataset = offlinekit.from_arrays(rollouts([1] * 12))
    sources = (replace(dataset.manifest.sources[0], independent=True),)
    offlinekit.save(replace(dataset, manifest=replace(dataset.manifest, sources=sources)), "a.hdf5")
    summary = offlinekit.info("a.hdf5")
    assert summary["independent"] and summary["returns"] is None
    assert "independent transitions" in run("info", "a.hdf5").stdout
    assert {row["return"] for row in offlinekit.info("a.hdf5", episodes=True)} == {None}
    for command in (["check"], ["stats"], ["diff", "a.hdf5"], ["report", "-o", "page.html"]):
        run(*command, "a.hdf5")


def test_info_and_report_show_how_streams_were_aligned(arm, run):
    stream = {"stream": "/<joints>", "field": "observations", "rate": 99.5, "messages": 300}
    stream |= {"mean_age": 0.004, "largest_age": 0.25, "dropped": 7, "repeated": 8, "too_old": 9}
    sources = (replace(arm.manifest.sources[0], details={"streams": [stream]}),)
    offlinekit.save(replace(arm, manifest=replace(arm.manifest, sources=sources)), "a.hdf5")
    printed = " ".join(run("info", "a.hdf5").stdout.split())
    assert "/<joints> observations 99.5 Hz 4.0 ms 250.0 ms 7 8 9" in printed
    run("report", "a.hdf5", "-o", "page.html")
    assert "<td>/&lt;joints&gt;</td>" in Path("page.html").read_text("utf-8")


def test_info_lists_the_streams_of_a_bag_and_its_advice_works(run):
    bags.write_bag(Path("my bags/demo"), "mcap", bags.teleoperation())
    printed = run("info", "my bags").stdout
    listed = json.loads(run("info", "my bags", "--json").stdout)
    assert "/joint_states" in printed and len(listed["streams"]) == 3
    run(*shlex.split(printed.partition("Try: offlinekit ")[2]))
    assert set(listed["map"]) <= set(offlinekit.open("demos.hdf5").fields)


def test_check_names_the_column_and_the_time_in_the_recording(arm):
    cut = offlinekit.select(with_nan(arm), last=18)
    messages = {each["code"]: each["message"] for each in offlinekit.check(cut)["findings"]}
    assert "episode 1, step 4 (1.50 s), column 0 (<lift>)" in messages["not-finite"]
    assert "1 constant column of 2: 1 (grip)" in messages["constant-column"]


def test_check_decodes_every_frame(arm):
    damaged = [*FILES[:20], FILES[20][:300], *FILES[21:]]
    (finding,) = offlinekit.check(filmed(arm, damaged), ignore="constant-column")["findings"]
    assert (finding["code"], finding["field"]) == ("unreadable", "infos/camera")
    assert "frame 20" in finding["message"]


def test_the_report_shows_names_units_times_and_encodings(arm, tmp_path):
    offlinekit.report(filmed(arm, FILES), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    for text in (">&lt;lift&gt; (m)<", "<b>7.5</b> seconds", "step 19 (4.75 s)", "uint8 (jpeg)"):
        assert text in page


def test_diff_names_the_column_and_notes_other_units(arm):
    other = with_nan(arm)
    other = with_field(other, "actions", views.described(other["actions"], units="mm"))
    result = offlinekit.diff(arm, other)
    assert "(episode 1, step 6, <lift>)" in result["differences"][0]["message"]
    assert "actions (the units m against mm)" in result["notes"][0]


def test_diff_compares_encoded_frames_by_their_pixels(arm):
    encoded = filmed(arm, FILES)
    decoded = with_field(arm, "infos/camera", ArrayField(encoded["infos/camera"][:]))
    result = offlinekit.diff(encoded, decoded)
    assert result["same"]
    assert "infos/camera (jpeg against pixels)" in result["notes"][0]
    (entry,) = offlinekit.diff(encoded, filmed(arm, [*FILES[:29], FILES[0]]))["differences"]
    assert (entry["first"]["episode"], entry["first"]["step"]) == (1, 19)


def test_diff_tells_bytes_from_their_escapes_and_from_trailing_zeros(arm):
    def differences(field):
        pair = (with_field(arm, "infos/raw", each) for each in (byte_rows([b"\xff"] * 30), field))
        return offlinekit.diff(*pair)["differences"]

    assert differences(byte_rows([b"\xff"] * 30)) == []
    (entry,) = differences(byte_rows([b"\xff"] * 29 + [b"\xff\0"]))
    assert (entry["count"], entry["first"]["a"], entry["first"]["b"]) == (1, "ff", "ff00")
    (entry,) = differences(ArrayField(np.array(["\\xff"] * 30, object)))
    assert (entry["kind"], entry["a"], entry["b"]) == ("type", "bytes", "text")


def test_stored_strings_that_are_no_text_are_compared_as_bytes(tmp_path):
    for name, last in (("a", b"\xfe\xff"), ("b", b"\xfe\\xff")):
        with h5py.File(tmp_path / name, "w") as file:
            file["raw"], file["frames"] = np.array([b"\xff", last], "S9"), np.array(FILES)
    (entry,) = offlinekit.diff(tmp_path / "a", tmp_path / "b", arrays=True)["differences"]
    assert (entry["path"], entry["first"]["index"]) == ("raw", [1])
