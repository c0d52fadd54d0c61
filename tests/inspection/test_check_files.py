"""What `check` finds in canonical files: nothing in those the tool writes, and any damage."""

import json
import shutil

import h5py
import numpy as np
import pytest

import offlinekit
from tests.support.data import GOLDEN, read_hdf5, rollouts, write_hdf5


def errors(path):
    found = offlinekit.check(path)["findings"]
    return [(f["code"], f["field"]) for f in found if f["severity"] == "error"]


def rich_dataset(folder):
    """A dataset with every kind of array: images, text, finals, columns, masks and metadata."""
    arrays = rollouts([9, 14, 6]) | {
        "infos/camera": np.random.default_rng(0).integers(0, 9, (29, 8, 8, 3), np.uint8),
        "infos/note": np.array([f"note {row:02}" for row in range(29)], h5py.string_dtype()),
        "metadata/algorithm": np.bytes_("SAC"),
        "metadata/weights": np.eye(3),
    }
    plain = offlinekit.open(write_hdf5(folder / "in.hdf5", arrays))
    mixture = offlinekit.mix(expert=plain, offline=plain, label=["best", "rest"])
    dataset = offlinekit.open([mixture, offlinekit.select(plain, first=3)])
    dataset = offlinekit.mask(dataset, name="good", top="2")
    return offlinekit.absorb(offlinekit.mask(dataset, name="early", first=2))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rich")
    offlinekit.save(rich_dataset(folder), folder / "rich.hdf5")
    return folder / "rich.hdf5"


@pytest.fixture
def path(original, tmp_path):
    return shutil.copy(original, tmp_path / "copy.hdf5")


def stored_byte(path, name):
    """Return the place in the file of a byte in the middle of an array's data."""
    with h5py.File(path) as file:
        array = file[name]
        if array.dtype.kind == "O":
            return path.read_bytes().index(array[0])
        if array.chunks:
            chunk = array.id.get_chunk_info(0)
            return chunk.byte_offset + chunk.size // 2
        return array.id.get_offset() + array.id.get_storage_size() // 2


def flip(path, place, bits):
    data = bytearray(path.read_bytes())
    data[place] ^= bits
    path.write_bytes(data)


@pytest.mark.parametrize(("compression", "bits"), [("auto", 1), ("none", 0x80), ("gzip", 0xFF)])
def test_one_flipped_byte_in_any_array_is_caught(original, tmp_path, compression, bits):
    path = tmp_path / "damaged.hdf5"
    offlinekit.save(original, path, compression=compression)
    assert errors(path) == []
    names = [name for name in read_hdf5(path) if not name.startswith("digests/")]
    assert {"episodes/missing/label", "masks/steps/early", "episodes/final/observations"} < {*names}
    for name in names:
        place = stored_byte(path, name)
        flip(path, place, bits)
        assert ("digest-mismatch", name) in errors(path)
        flip(path, place, bits)


def test_a_flipped_byte_is_caught_in_a_shard_and_through_a_stage(original, path, tmp_path):
    folder = tmp_path / "shards"
    offlinekit.save(original, folder, shard_size="8KB")
    assert errors(folder) == []
    _, *others = sorted(folder.glob("*.hdf5"))
    for file in (others[-1], path):
        flip(file, stored_byte(file, "actions"), 1)
    assert ("digest-mismatch", "actions") in errors(folder)
    assert errors(offlinekit.select(path, top="1")) == [("digest-mismatch", "actions")]


def put(name, values):
    def edit(file):
        file.pop(name, None)
        file[name] = values

    return edit


def flipped(name, row):
    def edit(file):
        file[name][row] = not file[name][row]

    return edit


def in_manifest(change):
    def edit(file):
        manifest = json.loads(file.attrs["manifest"])
        change(manifest)
        file.attrs["manifest"] = json.dumps(manifest)

    return edit


def virtual(file):
    layout = h5py.VirtualLayout(file["rewards"].shape, "f4")
    layout[:] = h5py.VirtualSource(".", "rewards", file["rewards"].shape)
    file.create_virtual_dataset("infos/twin", layout)


TOO_WIDE = {"type": "normalize", "field": "actions", "method": "standard", "eps": 0}
TOO_WIDE |= {"offset": [0, 0, 0], "scale": 1}
BREAKS = {
    "before an episode's end": flipped("timeouts", 2),
    "absorbing is set on": flipped("absorbing", 2),
    # Episode 0 has nine steps and a self-loop; episode 1 times out after 14.
    "no flag is set": flipped("timeouts", 23),
    "notes has a name that is reserved": put("notes", [1]),
    "episodes/score has a name": put("episodes/score", np.zeros(9)),
    "masks/other/x has a name": put("masks/other/x", [True]),
    "infos/twin is a link": put("infos/twin", h5py.SoftLink("/rewards")),
    "is virtual": virtual,
    "not uint64": put("episodes/seed", np.zeros(9, np.int32)),
    "needs episodes/task": put("episodes/missing/task", np.zeros(9, bool)),
    "is negative": put("episodes/first_step", np.full(9, -1)),
    "each at least 1": put("episodes/length", np.zeros(9, np.int64)),
    "rewards is missing": lambda file: file.pop("rewards"),
    "strict JSON": in_manifest(lambda m: m["tags"].update(x=float("nan"))),
    "kind float, not text": in_manifest(lambda m: m["fields"][0].update(kind="text")),
    "space for nothing": in_manifest(lambda m: m["spaces"].update(nothing={"type": "Box"})),
    "transform, number 0": in_manifest(lambda m: m["transforms"][0].update(style=None)),
    "transform, number 1": in_manifest(lambda m: m["transforms"].append(TOO_WIDE)),
    "no options": in_manifest(lambda m: m["history"][-2].pop("options")),
    "not valid JSON": lambda file: file.attrs.modify("manifest", "{"),
}


@pytest.mark.parametrize("words", BREAKS)
def test_a_broken_rule(path, words):
    with h5py.File(path, "r+") as file:
        BREAKS[words](file)
    result = offlinekit.check(path)
    assert not result["ok"]
    assert words in " ".join(
        f["message"] for f in result["findings"] if f["code"] == "broken-format"
    )


def test_an_array_added_by_hand_has_no_digest(path):
    def undigested():
        return [f["field"] for f in offlinekit.check(path)["findings"] if f["code"] == "no-digest"]

    assert undigested() == []
    with h5py.File(path, "r+") as file:
        file["infos/mine"] = np.zeros(len(file["rewards"]))
    assert undigested() == ["infos/mine"]
    assert errors(path) == []


def test_a_wrong_option_is_not_a_fault_of_the_file(path):
    with pytest.raises(offlinekit.DataError, match="no field matches 'nothing'"):
        offlinekit.check(path, drop=["nothing"])


@pytest.mark.parametrize(
    "command",
    [
        "normalize --field observations=quantile --field actions=min-max --field rewards=standard",
        *(f"absorb --style {style}" for style in ("smodice", "valuedice", "dac", "indicator")),
        "select --stride 3 --random-offset",
        "select --first 5",
        "select --last 1",
        "select --where-step rewards>1",
        "mask --split train=0.8 --split valid=0.2",
        "edit --join observations=observations,infos/qpos --cast actions=float16",
        "derive --returns-to-go --timesteps --next-actions --sample-weights return",
        "derive --attach episodes/score=score.npy --time-limit 30",
        "convert --shard-size 16KB",
        *(f"export --to {name}" for name in ("d4rl", "dice", "robomimic", "ted")),
        "export --to ted --split-trajs",
        "export --to minari --dataset-id mine/hopper-v0",
    ],
)
@pytest.mark.parametrize("reading", [[], ["--qlearning"]], ids=["plain", "qlearning"])
@pytest.mark.warns("join-lacks-final-values")
def test_what_the_tool_writes_is_clean(run, command, reading):
    inputs = ["--expert", GOLDEN / "expert.hdf5", "--offline", GOLDEN / "offline.hdf5"]
    run("mix", *inputs, *reading, "-o", "mixture.hdf5")
    np.save("score.npy", np.arange(38.0))
    name, *options = command.split()
    run(name, "mixture.hdf5", *options, "-o", "out")
    run("check", "out", "--strict", "--ignore", "unflagged-tail")


@pytest.mark.parametrize(
    ("name", "to", "array"),
    [
        ("out.npz", "dice", "rewards"),
        ("out.hdf5", "dice", "rewards"),
        ("out", "ted", "next/reward"),
    ],
)
def test_nan_in_an_export_with_no_episodes(flat, tmp_path, name, to, array):
    arrays = rollouts([9, 14])
    offlinekit.export(flat(arrays), tmp_path / name, to=to)
    assert errors(tmp_path / name) == []
    arrays["rewards"][11] = np.nan
    offlinekit.export(flat(arrays), tmp_path / name, to=to, allow_nan=True)
    assert errors(tmp_path / name) == [("not-finite", array)]
    assert "nan in row 11" in offlinekit.check(tmp_path / name)["findings"][0]["message"]


@pytest.mark.parametrize("to", ["d4rl", "robomimic"])
def test_an_export_that_was_changed_is_found(flat, tmp_path, to):
    offlinekit.export(flat(rollouts([9, 14])), tmp_path / "out.hdf5", to=to)
    assert errors(tmp_path / "out.hdf5") == []
    with h5py.File(tmp_path / "out.hdf5", "r+") as file:
        file["rewards" if to == "d4rl" else "data/demo_1/rewards"][3] = 7
    assert errors(tmp_path / "out.hdf5") == [("digest-mismatch", None)]
    assert offlinekit.check(tmp_path / "out.hdf5", accept_edits=True)["ok"]


def test_dice_arrays_of_unequal_length():
    assert errors(GOLDEN / "single-raw.npz") == []
    assert errors(GOLDEN / "mixture.npz") == [("broken-format", "experts")]


def test_a_ted_file_that_is_cut_short_or_missing(flat, tmp_path):
    offlinekit.export(flat(rollouts([9, 14])), tmp_path / "out", to="ted")
    (tmp_path / "out/action.memmap").write_bytes(bytes(8))
    assert errors(tmp_path / "out") == [("digest-mismatch", None)]
    (tmp_path / "out/action.memmap").unlink()
    assert errors(tmp_path / "out") == [("digest-mismatch", None)]


def test_a_thin_file_whose_rewards_are_in_its_holder_is_sound(tmp_path):
    steps = np.arange(300_000, dtype=np.float32)
    arrays = {"observations": steps, "actions": steps, "rewards": steps}
    offlinekit.save(offlinekit.from_arrays(arrays, [150_000] * 2), tmp_path / "whole.hdf5")
    masked = offlinekit.mask(tmp_path / "whole.hdf5", name="best", top=1)
    offlinekit.save(masked, tmp_path / "thin.hdf5", thin=True)
    with h5py.File(tmp_path / "thin.hdf5") as file:
        assert isinstance(file["rewards"], h5py.Group)
    assert errors(tmp_path / "thin.hdf5") == []
