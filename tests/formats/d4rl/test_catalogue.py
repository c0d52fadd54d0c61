import ast
import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import offlinekit
from offlinekit.formats.d4rl import catalogue
from offlinekit.formats.d4rl.catalogue import entries, entry_for_file
from offlinekit.formats.d4rl.ids import urls_of
from tests.support.data import counting, write_hdf5


@pytest.fixture(scope="module")
def d4rl_folder():
    if (spec := find_spec("d4rl")) is None:
        pytest.skip("d4rl is not installed")
    return Path(spec.origin).parent


@pytest.fixture
def named(tmp_path):
    """Write a file whose state stands still, under a name, with D4RL's widths for that name."""

    def write(name, steps, xy=0.0, **flags):
        observed, acted = entry_for_file(name).widths
        arrays = counting(steps, **flags) | {"actions": np.zeros((steps, acted))}
        arrays["observations"] = np.zeros((steps, observed))
        arrays["observations"][:, 0] = xy
        return write_hdf5(tmp_path / name, arrays)

    return write


def test_every_dataset_in_d4rl_infos_has_its_address_and_scores(d4rl_folder):
    infos = runpy.run_path(str(d4rl_folder / "infos.py"))
    assert len(infos["DATASET_URLS"]) > 150
    for id, url in infos["DATASET_URLS"].items():
        assert urls_of(entries()[id], None)[0] == url
    for id in infos["REF_MIN_SCORE"]:
        assert entries()[id].scores == (infos["REF_MIN_SCORE"][id], infos["REF_MAX_SCORE"][id]), id


def registrations(folder):
    """Yield what each `register` call spells out. Importing them would need the simulators."""
    for file in folder.glob("*/__init__.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "register":
                given = {keyword.arg: keyword.value for keyword in call.keywords}
                if inner := given.get("kwargs"):
                    given |= {k.value: v for k, v in zip(inner.keys, inner.values, strict=True)}
                yield {k: v.value for k, v in given.items() if isinstance(v, ast.Constant)}


def test_limits_and_the_ids_that_infos_lacks_agree_with_the_registrations(d4rl_folder):
    infos = runpy.run_path(str(d4rl_folder / "infos.py"))["REF_MIN_SCORE"]
    registered = {r["id"]: r for r in registrations(d4rl_folder) if r.get("id") in entries()}
    assert {r.get("id") for r in registrations(d4rl_folder) if r.get("dataset_url")} <= {
        *registered
    }
    unchecked = entries().keys() - infos.keys() - registered.keys()
    assert all(id.endswith("-human-longhorizon-v1") for id in unchecked)
    for id, stated in registered.items():
        entry = entries()[id]
        assert entry.step_limit == stated.get("max_episode_steps", entry.step_limit), id
        if id not in infos:
            spelled = {"dataset_url": urls_of(entry, None)[0]}
            spelled |= dict(
                zip(("ref_min_score", "ref_max_score"), entry.scores or (None,) * 2, strict=True)
            )
            assert all(stated.get(key, value) == value for key, value in spelled.items()), id


def test_each_published_sum_belongs_to_a_file_of_the_catalogue():
    sums = {entry.file_name: entry.sha256 for entry in entries().values() if entry.sha256}
    assert sums == catalogue._published_sums()
    assert len({digest for digest in sums.values() if len(bytes.fromhex(digest)) == 32}) == 86
    assert entries()["hopper-medium-v2"].sha256.startswith("5bdf1bc4a713c829")


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("hopper_medium-v2.hdf5", "hopper-medium-v2"),
        ("Hopper-Medium-v2.H5", "hopper-medium-v2"),
        ("walker_mixed.hdf5", "walker2d-medium-replay-v0"),
        ("door-human-v1.hdf5", "door-human-v1"),
        ("kitchen_microwave_kettle_light_slider-v0.hdf5", "kitchen-partial-v0"),
        ("mini_kitchen_microwave_kettle_light_slider-v0.hdf5", "kitchen-complete-v0"),
        ("my_hopper_medium-v2.hdf5", None),
    ],
)
def test_file_names(name, id):
    assert getattr(entry_for_file(name), "id", None) == id


@pytest.mark.parametrize(
    ("name", "steps", "given", "lengths"),
    [
        ("hopper_medium.hdf5", 2100, {"terminals": [49], "timeouts": None}, [50, 1000, 1000, 50]),
        ("antmaze-umaze-v2.hdf5", 10, {"terminals": [4, 5, 6], "timeouts": [9]}, [10]),
        ("antmaze-umaze-diverse-v2.hdf5", 10, {"terminals": [2], "timeouts": [5]}, [6, 4]),
        ("antmaze-umaze-v0.hdf5", 7, {"timeouts": [3], "xy": [0, 0, 0, 0, 20, 20, 20]}, [4, 3]),
        ("maze2d-umaze-v1.hdf5", 9, {"timeouts": [2, 3, 8]}, [3, 1, 5]),
        ("maze2d-umaze-v1.hdf5", 400, {"terminals": [349], "timeouts": None}, [350, 50]),
        ("door-human-v1.hdf5", 300, {"timeouts": None}, [300]),
        ("door-expert-v1.hdf5", 300, {"timeouts": None}, [200, 100]),
        ("kitchen-mixed-v0.hdf5", 500, {"terminals": [299, 499], "timeouts": None}, [300, 200]),
    ],
)
def test_each_family_has_its_boundary_rule(named, name, steps, given, lengths):
    assert offlinekit.open(named(name, steps, **given)).lengths.tolist() == lengths


@pytest.mark.parametrize(
    ("id", "lengths", "flagged"),
    [
        ("antmaze-umaze-v0", [701, 701, 701, 90], [699, 1399, 2099]),
        ("antmaze-umaze-diverse-v0", [1001, 1001, 1001, 90], []),
        ("antmaze-eval-large-play-v0", [1001] * 4, None),
        ("antmaze-medium-play-v1", [1001] * 4, [1000, 2001, 3002, 4003]),
        ("antmaze-medium-play-v1", [30, 50, 20, 10], [29, 79, 99]),
    ],
)
def test_an_antmaze_reset_close_to_where_the_ant_was(named, caplog, id, lengths, flagged):
    xy = np.repeat([0, 1, 20, 22], lengths)
    dataset = offlinekit.open(named(f"{id}.hdf5", len(xy), xy=xy, timeouts=flagged))
    assert dataset.lengths.tolist() == lengths
    assert "WARNING" not in caplog.text


def test_antmaze_jumps_that_fit_no_rule_are_refused(named):
    path = named("antmaze-umaze-v0.hdf5", 9, xy=np.repeat([0, 1, 20], 3), timeouts=None)
    with pytest.raises(offlinekit.DataError, match="resets are not known"):
        offlinekit.open(path)
    assert offlinekit.open(path, boundaries="jumps", jump_distance=0.5).lengths.tolist() == [3] * 3


def test_an_option_overrides_the_rule(named):
    path = named("antmaze-umaze-v2.hdf5", 10, terminals=[4, 5, 6], timeouts=[9])
    assert offlinekit.open(path, boundaries="flags").lengths.tolist() == [5, 1, 1, 3]


def test_qlearning_counts_to_the_registered_limit(named):
    path = named("door-human-v1.hdf5", 300, timeouts=None)
    assert offlinekit.open(path, qlearning=True).lengths.tolist() == [199, 99]


def test_info_shows_normalized_scores_also_after_converting(run, named):
    # The rewards are the row numbers, so the returns are 0 + 1 + 2 and 3 + 4.
    run("convert", named("hopper_medium-v2.hdf5", 5, timeouts=[2, 4]), "-o", "out.hdf5")
    scores = json.loads(run("info", "out.hdf5", "--json").stdout)["normalized_scores"]
    expected = [100 * (value + 20.272305) / (3234.3 + 20.272305) for value in (3, 7)]
    assert [scores["min"], scores["max"]] == pytest.approx(expected)
    assert "D4RL score" in run("info", "out.hdf5").stdout


def test_a_file_of_other_shapes_gets_none_of_it(tmp_path, caplog):
    path = write_hdf5(tmp_path / "hopper_medium-v2.hdf5", counting(1500, timeouts=None))
    caplog.set_level("INFO", "offlinekit")
    summary = offlinekit.info(path)
    assert (summary["episodes"], summary["normalized_scores"]) == (1, None)
    assert "not read as D4RL's hopper-medium-v2, whose observations have 11" in caplog.text
