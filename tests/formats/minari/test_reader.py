import json
import pickle

import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit import DataError
from offlinekit.formats.assemble import episodic
from tests.support.rules import assert_canonical


def with_final(dataset, path, episode):
    rows = dataset[path][slice(*dataset.offsets[episode : episode + 2])]
    final = dataset.final(path)
    return np.concatenate([rows, final.values[[episode]]]) if final.known[episode] else rows


def test_the_real_door_dataset(real, tmp_path):
    offlinekit.convert(real / "minari", tmp_path / "door.hdf5")
    arrays = assert_canonical(tmp_path / "door.hdf5")
    assert (len(arrays["episodes/length"]), len(arrays["rewards"])) == (25, 6729)
    assert (arrays["timeouts"].sum(), arrays["terminals"].sum()) == (25, 0)
    assert arrays["episodes/has_final/infos/success"].all()
    with h5py.File(real / "minari/D4RL/door/human-v2/data/main_data.hdf5") as file:
        seeds = [int(file[f"episode_{index}"].attrs["seed"]) for index in range(25)]
    assert arrays["episodes/seed"].tolist() == seeds
    assert max(seeds) > 2**63


def test_every_space_gives_what_minari_loads(every_space, storage, by_path):
    dataset = offlinekit.open(every_space(storage))
    for index, episode in enumerate(minari.load_dataset("test/made-v0")):
        expected = by_path(episode)
        del expected["terminations"], expected["truncations"]
        assert expected.keys() == dataset.fields.keys() - {"terminals", "timeouts"}
        for path, values in expected.items():
            assert_array_equal(with_final(dataset, path, index), values, path, strict=True)
    known = dataset.spaces
    assert known["observations/box"] == {
        "type": "Box",
        "low": [-1, None],
        "high": [float(np.float32(0.1)), None],
    }
    assert known["observations/dials"] == {
        "type": "MultiDiscrete",
        "nvec": [3, 4],
        "start": [1, -1],
    }
    assert known["observations/many/_index_10"] == {"type": "Discrete", "n": 2, "start": 100}
    assert known["observations/panel"] == {"type": "MultiBinary"}
    assert known["observations/mission"]["charset"] == " aé漢"
    assert known.keys() == {*dataset.paths("observations"), *dataset.paths("actions")}


def test_text_may_change_within_an_episode(create, storage):
    seen = {"say": ["go", "gö", "止"], "x": np.zeros((3, 1), np.float32)}
    space = spaces.Dict(say=spaces.Text(2), x=spaces.Box(0, 1, (1,)))
    folder = create(
        {"steps": 2, "observations": seen}, observation_space=space, data_format=storage
    )
    arrays = offlinekit.load(folder)
    assert arrays["observations/say"].tolist() == ["go", "gö"]
    assert arrays["next_observations/say"].tolist() == ["gö", "止"]
    figures = offlinekit.stats(folder)["fields"]
    assert "observations/x" in figures
    assert "observations/say" not in figures


@pytest.mark.parametrize("shape", [(32, 40, 3), (32, 40)])
def test_jpeg_frames_equal_minaris_own(create, storage, shape, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)
    # Equal frames are stored as a matrix, others as rows of varying length.
    episodes = [{"observations": noise}, {"observations": noise[[0, 0, 0, 0]]}]
    space = spaces.Box(0, 255, shape, np.uint8)
    offlinekit.convert(
        create(*episodes, observation_space=space, data_format=storage), tmp_path / "out.hdf5"
    )
    dataset = offlinekit.open(tmp_path / "out.hdf5")
    for index, episode in enumerate(minari.load_dataset("test/made-v0")):
        assert_array_equal(
            with_final(dataset, "observations", index), episode.observations, strict=True
        )


def test_bytes_that_only_resemble_jpeg_stay_bytes(create):
    rows = np.tile(np.uint8([0xFF, 0xD8, 0xFF, 0, 0xFF, 0xD9]), (4, 1))
    space = spaces.Box(0, 255, (6,), np.uint8)
    folder = create({"observations": rows, "infos": {"raw": rows}}, observation_space=space)
    arrays = offlinekit.load(folder)
    assert arrays["observations"].tolist() == arrays["infos/raw"].tolist() == rows[:3].tolist()


def test_infos_have_the_same_tree_in_every_storage(create, storage):
    squares = np.arange(16, dtype=np.int16).reshape(4, 2, 2)
    infos = {
        "a": {"b": squares},
        "flat": np.float32([0, 1, 2, 3]),
        "lists": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "pair": ([True] * 4, list("wxyz")),
    }
    if storage == "hdf5":
        infos["lists"] = np.array(infos["lists"])
    dataset = offlinekit.open(create({"infos": infos}, data_format=storage))
    expected = {
        "infos/a/b": squares,
        "infos/flat": infos["flat"],
        "infos/lists": np.arange(8).reshape(4, 2),
        "infos/pair/_index_0": np.ones(4, bool),
        "infos/pair/_index_1": np.array(list("wxyz"), object),
    }
    assert dataset.paths("infos") == list(expected)
    for path, values in expected.items():
        assert_array_equal(with_final(dataset, path, 0), values, strict=True)


def test_infos_are_stored_unshifted(create):
    infos = {"before": [0, 1, 2, 3], "after": [1, 2, 3], "level": 9}
    dataset = offlinekit.open(create({"infos": infos}))
    assert dataset["infos/before"][:].tolist() == [0, 1, 2]
    assert dataset["infos/after"][:].tolist() == [1, 2, 3]
    assert list(dataset.finals) == ["observations", "infos/before"]
    assert dataset.columns["attrs/infos/level"].tolist() == [9]


def test_infos_of_another_length_are_refused_until_dropped(create):
    folder = create({"infos": {"rare": [5], "usual": [1, 2, 3]}})
    with pytest.raises(DataError, match=r"episode_0 has 1 rows of infos/rare.*drop.*infos/rare"):
        offlinekit.open(folder)
    assert offlinekit.open(folder, drop="infos/rare").paths("infos") == ["infos/usual"]


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        ([[1], [2], [3, 4], [5]], "varying length"),
        ([1, None, 3, 4], "no value"),
        ([None] * 4, "no value"),
    ],
)
def test_irregular_arrow_infos_are_refused(create, values, fault):
    folder = create({"infos": {"odd": values}}, data_format="arrow")
    with pytest.raises(DataError, match=f"episode 0: infos/odd has .*{fault}"):
        offlinekit.load(folder)
    assert offlinekit.open(folder, drop="infos").steps == 3


def test_seeds_and_options(create, storage):
    options = {"goal": {"xy": np.array([1.5, 2.5])}, "name": "é"}
    episodes = [{"seed": 2**64 - 1, "options": options}, {"seed": 3}, {}]
    dataset = offlinekit.open(create(*episodes, data_format=storage))
    assert_array_equal(dataset.columns["seed"], np.uint64([2**64 - 1, 3, 0]), strict=True)
    assert dataset.missing["seed"].tolist() == [False, False, True]
    assert dataset.columns["attrs/options/goal/xy"][0].tolist() == [1.5, 2.5]
    assert dataset.columns["attrs/options/name"][0] == "é"
    assert dataset.missing["attrs/options/name"].tolist() == [False, True, True]


def test_episodes_come_in_numeric_order(create, storage):
    folder = create(*({"steps": n} for n in range(1, 13)), data_format=storage)
    assert offlinekit.open(folder).lengths.tolist() == list(range(1, 13))


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_long_episodes_are_read_whole(create, storage):
    folder = create({"steps": 40_000}, {"steps": 3}, data_format=storage)
    dataset = pickle.loads(pickle.dumps(offlinekit.open(folder)))
    assert dataset.lengths.tolist() == [40_000, 3]
    assert dataset["observations"][:, 0].tolist() == [*range(40_000), 0, 1, 2]
    assert dataset["rewards"][39_998:].tolist() == [39_999, 40_000, 1, 2, 3]


def test_a_tail_batch_stored_first_is_put_back(create):
    folder = create({"steps": 70_000}, data_format="arrow")
    path = folder / "data/0/part-0.arrow"
    reader = pa.ipc.open_file(path.read_bytes())
    batches = sorted(map(reader.get_batch, range(3)), key=lambda b: b["rewards"][0].as_py())
    with pa.ipc.new_file(path, reader.schema) as writer:
        for index in (2, 0, 1):
            writer.write_batch(batches[index])
    with pytest.raises(offlinekit.DataError, match="episode 0 out of order"):
        offlinekit.open(folder)
    observations = offlinekit.open(folder, trust_order=True)["observations"]
    assert observations[:, 0].tolist() == list(range(70_000))


def test_any_way_of_naming_it_gives_the_same_dataset(create, root):
    folder = create({}, {})
    names = [folder, folder / "data", folder / "data/main_data.hdf5", "test/made-v0", root]
    first, *others = map(offlinekit.open, names)
    for other in others:
        np.testing.assert_equal(offlinekit.load(other), offlinekit.load(first))
        assert other.manifest.sources[0].name == first.manifest.sources[0].name


def test_a_lone_file_is_read_without_its_spaces(recorded, tmp_path):
    lone = (recorded("0.5.3/hdf5-v0") / "data/main_data.hdf5").rename(tmp_path / "läuft 1.H5")
    dataset = offlinekit.open(lone)
    assert dataset["observations/camera"].shape == (5, 32, 32, 3)
    assert (dataset.spaces, dataset.manifest.sources[0].name) == ({}, "läuft 1.H5")


def test_a_folder_of_several_datasets_names_them(create, root):
    create({}, id="test/one-v0")
    create({}, id="test/two-v0")
    with pytest.raises(DataError, match=r"holds 2 Minari datasets.*one-v0.*two-v0"):
        offlinekit.open(root)


def test_scores_and_other_keys(create):
    folder = create({}, description="Zählt", algorithm_name="none")
    file = folder / "data/metadata.json"
    extra = {"ref_min_score": -1, "ref_max_score": 9.5, "a/b": {"deep": [1, "x"]}, "void": None}
    file.write_text(json.dumps(json.loads(file.read_text()) | extra))
    dataset = offlinekit.open(folder)
    (source,) = dataset.manifest.sources
    assert (source.ref_min_score, source.ref_max_score, source.env_id) == (-1, 9.5, None)
    assert {key: value.tolist() for key, value in dataset.metadata.items()} == {
        "minari/a%2Fb.json": '{"deep": [1, "x"]}',
        "minari/algorithm_name": "none",
        "minari/dataset_id": "test/made-v0",
        "minari/description": "Zählt",
    }


@pytest.mark.warns("unfitting-space")
def test_a_space_that_the_data_contradicts_is_left_out(create, caplog):
    dataset = offlinekit.open(create({}, observation_space=spaces.Box(0, 9, (2,))))
    assert list(dataset.spaces) == ["actions"]
    assert "left out the space of observations" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": ["observations/count"]}, ["observations/count"]),
        ({"keep": ["*count", "rewards"]}, ["observations/count", "rewards", "infos/count"]),
        ({"keep": ["*/_index_1"]}, ["observations/pair/_index_1"]),
        (
            {"drop": ["observations/[cg]*", "infos", "infos/count", "actions"]},
            ["observations/pair/_index_0", "observations/pair/_index_1", "rewards"],
        ),
    ],
)
def test_keep_and_drop(recorded, storage, options, expected):
    dataset = offlinekit.open(recorded(f"0.5.3/{storage}-v0"), **options)
    assert [path for path in dataset.fields if path not in ("terminals", "timeouts")] == expected
    assert dataset.spaces.keys() <= {*expected}
    assert dataset.lengths.tolist() == [3, 2]


def test_early_column_rewards_and_unflagged_ends(create):
    unflagged = {"rewards": np.ones((3, 1)), "terminations": np.zeros((3, 1), bool)}
    dataset = offlinekit.open(create(unflagged))
    assert dataset["rewards"][:].tolist() == [1, 1, 1]
    assert dataset["timeouts"][:].tolist() == [False, False, True]
    assert dataset.columns["end"].tolist() == [1]


def test_members_that_minari_does_not_define_are_kept(create, caplog, monkeypatch):
    folder = create({"infos": {"clock": [1, 2, 3]}})
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file["episode_0"].update({"state/qpos": [4, 5, 6, 7], "clock": [8, 9, 10], "goal": [1, 2]})
    monkeypatch.setattr(episodic, "_KEPT_BYTES", 0)
    dataset = offlinekit.open(folder)
    assert with_final(dataset, "infos/state/qpos", 0).tolist() == [4, 5, 6, 7]
    assert dataset["infos/clock"][:].tolist() == [1, 2, 3]
    assert dataset["infos/clock_"][:].tolist() == [8, 9, 10]
    assert dataset.columns["attrs/infos/goal"].tolist() == [[1, 2]] and not caplog.text


def test_infos_say_whether_they_are_from_before_or_after_the_step(create):
    dataset = offlinekit.open(create({"infos": {"from_reset": [0, 1, 2, 3], "stepped": [1, 2, 3]}}))
    timings = [dataset[f"infos/{name}"].description.timing for name in ("from_reset", "stepped")]
    assert timings == ["before", "after"]


def test_jpeg_frames_are_copied_unless_pixels_are_asked_for(create, storage, run):
    noise = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    space = spaces.Box(0, 255, noise.shape[1:], np.uint8)
    folder = create({"observations": noise}, observation_space=space, data_format=storage)
    run("convert", folder, "-o", "pixels.hdf5", "--image-codec", "pixels")
    run("convert", folder, "-o", "copied.hdf5")
    pixels, copied = offlinekit.open("pixels.hdf5"), offlinekit.open("copied.hdf5")
    assert (pixels["observations"].encoding, copied["observations"].encoding) == (None, "jpeg")
    assert_array_equal(*(with_final(each, "observations", 0) for each in (pixels, copied)))
