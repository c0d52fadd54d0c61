"""The real TensorFlow Datasets loads our RLDS exports, and we read what it writes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from tests.support.rlds import robot_dataset

pytestmark = pytest.mark.peers


@pytest.fixture
def tfds(monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    tfds = pytest.importorskip("tensorflow_datasets")
    assert tfds.core.utils.gcs_utils._is_gcs_disabled, "it would look for the data in the cloud"
    return tfds


def flattened(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {k: v for key in tree for k, v in flattened(tree[key], f"{prefix}{key}/").items()}


def episodes_of(tfds, builder, split="train", **options):
    """Yield each episode's steps as arrays by key, and the rest of it."""
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    for episode in tfds.as_numpy(builder.as_dataset(split, read_config=in_order, **options)):
        steps = episode.pop("steps")
        if not isinstance(steps, dict):
            rows = [flattened(step) for step in steps]
            steps = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        yield flattened(steps), flattened(episode)


@pytest.mark.parametrize("final_row", [False, True])
def test_tfds_loads_an_export(tfds, tmp_path, final_row):
    dataset = robot_dataset()
    offlinekit.export(dataset, tmp_path / "my_robot", to="rlds", final_row=final_row)
    builder = tfds.builder_from_directory(tmp_path / "my_robot/1.0.0")
    loaded = episodes_of(tfds, builder)
    for number, (ours, (steps, rest)) in enumerate(
        zip(dataset.iter_episodes(), loaded, strict=True)
    ):
        count = len(ours["actions"])
        keys = {"actions": "action", "rewards": "reward"}
        keys |= {p: p.replace("observations", "observation") for p in dataset.paths("observations")}
        keys |= {p: p.removeprefix("infos/") for p in dataset.paths("infos") if p != "infos/note"}
        for path, key in keys.items():
            assert_array_equal(steps[key][:count], ours[path], strict=True, err_msg=key)
            if final_row and key.startswith("observation"):
                assert_array_equal(steps[key][1:], ours[f"next_{path}"])
        assert [text.decode() for text in steps["note"][:count]] == ours["infos/note"].tolist()
        assert set(steps["language_instruction"]) == {f"pick up block {number}".encode()}
        assert steps["is_last"].tolist() == [False] * (count - 1 + final_row) + [True]
        assert steps["is_terminal"].tolist() == (steps["is_last"] & (number == 1)).tolist()
        assert rest["episode_metadata/seed"] == 2**63 + number
        assert_array_equal(rest["episode_metadata/goal"], dataset.columns["attrs/goal"][number])


def test_openvlas_way_of_loading_finds_the_real_jpegs_unchanged(tfds, real, tmp_path):
    source = real / "rlds/bridge_dataset/1.0.0"
    offlinekit.export(source, tmp_path / "my_bridge", to="rlds")
    builders = tfds.builder_from_directory(source), tfds.builder("my_bridge", data_dir=tmp_path)
    undecoded = {"steps": tfds.decode.SkipDecoding()}
    theirs, ours = (list(episodes_of(tfds, b, "val", decoders=undecoded)) for b in builders)
    assert len(ours) == 25
    for steps, _ in (*theirs, *ours):
        del steps["is_last"]  # The source never sets it.
    np.testing.assert_equal(ours, theirs)
    actions = np.concatenate([steps["action"] for steps, _ in theirs])
    assert_array_equal(offlinekit.open(source)["actions"][250:], actions)


def test_we_read_what_tfds_writes(tfds, tmp_path, caplog):
    features, rng = tfds.features, np.random.default_rng(0)
    tensor = features.Tensor

    def step(number):
        return {
            "observation": {
                "rgb": rng.integers(0, 256, (8, 12, 3), "u1"),
                "any_size": rng.integers(0, 256, (9, 9, 1), "u1"),
                "clip": rng.integers(0, 256, (2, 8, 8, 3), "u1"),
                "sound": rng.integers(-99, 99, 4),
                "depth": rng.integers(0, 2**16, (8, 8, 1), "u2"),
                "metres": rng.random((8, 8, 1), "f4"),
                "state": rng.normal(size=3),
                "packed": rng.integers(-9, 9, (2, 2), "i2"),
                "natural_language_instruction": "wipe the table",
            },
            "action": {"move": rng.normal(size=2).astype("f4"), "grip": number % 2},
            "fingers": rng.integers(-5, 500, 3),
            "contacts": [1] * number,
            "rounded": rng.normal(),
            "reward": np.float32(1),
            "is_first": number == 0,
            "is_last": False,
            "is_terminal": False,
        }

    described = {
        "observation": {
            "rgb": features.Image(shape=(8, 12, 3)),
            "any_size": features.Image(shape=(None, None, 1)),
            "clip": features.Video(shape=(2, 8, 8, 3)),
            "sound": features.Audio(shape=(4,)),
            "depth": features.Image(shape=(8, 8, 1), dtype=np.uint16),
            "metres": features.Image(shape=(8, 8, 1), dtype=np.float32),
            "state": tensor(shape=(3,), dtype=np.float64, encoding="bytes"),
            "packed": tensor(shape=(2, 2), dtype=np.int16, encoding="zlib"),
            "natural_language_instruction": tensor(shape=(), dtype=np.str_),
        },
        "action": {
            "move": tensor(shape=(2,), dtype=np.float32),
            "grip": features.ClassLabel(num_classes=2),
        },
        "fingers": features.Sequence(np.int64, length=3),
        "contacts": features.Sequence(np.int64),
        "rounded": np.float64,
        "reward": np.float32,
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_),
    }
    episodes = [
        {"steps": [step(n) for n in range(3 + key)], "id": key, "tags": [7, key]}
        for key in range(5)
    ]

    class Made(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("2.1.0")

        def _info(self):
            whole = {"steps": features.Dataset(described), "id": np.int32}
            whole["tags"] = features.Sequence(np.int64)
            return tfds.core.DatasetInfo(builder=self, features=features.FeaturesDict(whole))

        def _split_generators(self, manager):
            return {"train": self._generate_examples(0, 4), "test": self._generate_examples(4, 5)}

        def _generate_examples(self, start, stop):
            return ((key, episodes[key]) for key in range(start, stop))

    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=1)
    Made(data_dir=tmp_path).download_and_prepare(download_config=config)

    caplog.set_level("INFO", "offlinekit")
    dataset = offlinekit.open(tmp_path / "made")
    keys = dataset.columns["attrs/id"]
    assert sorted(keys[dataset.episode_masks["train"]]) == [0, 1, 2, 3]
    assert dataset.columns["attrs/tags"].tolist() == [[7, key] for key in keys]
    assert set(dataset.columns["language"]) == {"wipe the table"}
    rows = [flattened(row) for key in keys for row in episodes[key]["steps"]]
    compared = [*dataset.paths("observations"), *dataset.paths("actions"), "infos/fingers"]
    assert len(compared) == 11
    for path in compared:
        key = path.replace("s/", "/", 1).removeprefix("info/")
        assert_array_equal(dataset[path][:], np.array([row[key] for row in rows]), strict=True)
    assert dataset["infos/rounded"][:].tolist() == [np.float32(row["rounded"]) for row in rows]
    assert "left out steps/contacts" in caplog.text
