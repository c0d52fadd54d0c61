"""Datasets that past releases recorded. See tests/fixtures/minari/make.py for their values."""

import json
import pickle
import shutil

import h5py
import minari
import numpy as np
import pytest

import offlinekit
from tests.support.rules import assert_canonical

NESTED = ["0.4.0/toy-counter-v0", "0.4.3/toy-counter-v0"]
PICTURES = ["0.5.3/hdf5-v0", "0.5.3/arrow-v0", "0.5.3/parquet-v0"]
ALL = ["0.3.1/toy-counter-v0", *NESTED, *PICTURES]
COUNTS, FINAL_COUNTS = np.array([0, 1, 2, 10, 11]), np.array([3, 12])


@pytest.mark.parametrize("name", ALL)
def test_steps_and_ends(name, recorded, tmp_path):
    offlinekit.convert(recorded(name), tmp_path / "out.hdf5")
    arrays = assert_canonical(tmp_path / "out.hdf5")
    assert arrays["episodes/length"].tolist() == [3, 2]
    assert arrays["actions"][:, 0].tolist() == np.float32(COUNTS / 100).tolist()
    assert arrays["rewards"].tolist() == [1, 2, 3, 1, 2]
    assert arrays["terminals"].tolist() == [0, 0, 1, 0, 0]
    assert arrays["timeouts"].tolist() == [0, 0, 0, 0, 1]
    assert arrays["infos/count"][:, 0].tolist() == COUNTS.tolist()
    assert arrays["episodes/final/infos/count"][:, 0].tolist() == FINAL_COUNTS.tolist()
    assert (arrays["episodes/seed"][0], arrays["episodes/seed"].dtype) == (7, np.uint64)
    assert not [path for path in arrays if path.startswith("episodes/attrs")]
    (source,) = offlinekit.open(tmp_path / "out.hdf5").manifest.sources
    assert (source.format, source.env_id, source.step_limit) == ("minari", "Counter-v0", 50)


@pytest.mark.parametrize("name", [*NESTED, *PICTURES])
def test_nested_observations(name, recorded):
    dataset = pickle.loads(pickle.dumps(offlinekit.open(recorded(name))))
    assert dataset["observations/count"][:, 0].tolist() == COUNTS.tolist()
    assert dataset["observations/pair/_index_0"][:].tolist() == (COUNTS % 2).tolist()
    assert dataset.final("observations/pair/_index_1").values[:, 0].tolist() == [-3, -12]
    assert dataset.spaces["observations/count"] == {"type": "Box", "low": 0, "high": 100}


def test_flattened_observations_stay_a_vector(recorded, run):
    result = run("convert", recorded("0.3.1/toy-counter-v0"), "-o", "out.hdf5")
    assert "flattened the observations" in result.stderr
    dataset = offlinekit.open("out.hdf5")
    # The count twice, its parity one-hot, and its negative.
    assert dataset["observations"][3:].tolist() == [[10, 10, 1, 0, -10], [11, 11, 0, 1, -11]]
    assert dataset.missing["seed"].tolist() == [False, True]


@pytest.mark.parametrize("name", PICTURES)
@pytest.mark.parametrize(
    ("path", "side"),
    [("observations/camera", 32), ("observations/grid", 7), ("infos/thumbnail", 8)],
)
def test_frames_are_decoded_whatever_their_space(name, path, side, recorded):
    dataset = offlinekit.open(recorded(name))
    grey = np.ones((side, side, 3), np.uint8)
    np.testing.assert_array_equal(dataset[path][:], [grey * 10 * n for n in COUNTS])
    np.testing.assert_array_equal(
        dataset.final(path).values[:], [grey * 10 * n for n in FINAL_COUNTS]
    )


@pytest.mark.parametrize("name", ALL)
def test_an_export_loads_in_todays_minari(name, recorded, root):
    folder = recorded(name)
    offlinekit.export(folder, root / "again-v0", to="minari")
    loaded = minari.load_dataset("again-v0")
    assert [episode.rewards.tolist() for episode in loaded] == [[1, 2, 3], [1, 2]]
    assert loaded.storage.metadata["author"] == {"offlinekit"}
    assert loaded.spec.env_spec.id == "Counter-v0"
    stored = json.loads((root / "again-v0/data/metadata.json").read_text())
    assert stored["env_spec"] == offlinekit.open(folder).metadata["minari/env_spec"]


def test_a_combined_dataset_is_found_again_under_a_moved_root(recorded, root):
    source = recorded("0.4.0/toy-counter-v0", root / "toy-counter-v0")
    recorded("0.4.0/toy-linked-v0", root / "toy-linked-v0")
    dataset = offlinekit.open("toy-linked-v0")
    assert dataset["observations/count"][:, 0].tolist() == [*COUNTS, *COUNTS]
    with pytest.raises(offlinekit.DataError, match="holds an input"):
        offlinekit.export(dataset, source, to="minari")
    shutil.rmtree(source)
    with pytest.raises(offlinekit.DataError, match=r"counter-v0.*missing"):
        offlinekit.open("toy-linked-v0")


def test_links_that_leave_the_root_need_permission(recorded, run):
    source, linked = recorded("0.4.0/toy-counter-v0"), recorded("0.4.0/toy-linked-v0")
    with h5py.File(linked / "data/main_data.hdf5", "a") as file:
        for index in range(4):
            del file[f"episode_{index}"]
            link = h5py.ExternalLink(source / "data/main_data.hdf5", f"episode_{index % 2}")
            file[f"episode_{index}"] = link
    assert "--allow-links" in run("convert", linked, "-o", "out.hdf5", status=1).stderr
    run("convert", linked, "-o", "out.hdf5", "--allow-links", source)
    assert offlinekit.open("out.hdf5").lengths.tolist() == [3, 2, 3, 2]
