import json
import pickle

import h5py
import numpy as np
import pytest

import offlinekit
from tests.support.data import GOLDEN, counting, rollouts


@pytest.fixture
def compare(tmp_path):
    """Compare two arrays, and return the differences by kind."""

    def invoke(a, b, **options):
        for name, values in (("a", a), ("b", b)):
            np.savez(tmp_path / name, x=values)
        result = offlinekit.diff(tmp_path / "a.npz", tmp_path / "b.npz", arrays=True, **options)
        assert result["same"] == (not result["differences"])
        json.dumps(result, allow_nan=False)
        return {entry["kind"]: entry for entry in result["differences"]}

    return invoke


def kinds(first, second, **options):
    return {
        (d["path"], d["kind"]) for d in offlinekit.diff(first, second, **options)["differences"]
    }


def test_what_differs_where_first_and_by_how_much(flat):
    arrays = counting(10, terminals=[3, 9])
    before = flat(arrays)
    arrays["actions"][[5, 8], 0] += [0.5, -2]
    (entry,) = offlinekit.diff(before, flat(arrays))["differences"]
    assert (entry["path"], entry["count"], entry["total"]) == ("actions", 2, 10)
    first = {"index": [5, 0], "episode": 1, "step": 1, "a": 5.0, "b": 5.5, "difference": 0.5}
    largest = {"index": [8, 0], "episode": 1, "step": 4, "a": 8.0, "b": 6.0, "difference": 2.0}
    assert (entry["first"], entry["largest"]) == (first, largest)


def test_differences_are_merged_across_blocks(compare):
    a = np.zeros((700_000, 4), np.float32)
    b = a.copy()
    b[[100_000, 400_000, 699_999], 2] = 1, 3, 2
    entry = compare(a, b)["values"]
    assert entry["count"] == 3
    assert (entry["first"]["index"], entry["largest"]["index"]) == ([100_000, 2], [400_000, 2])


@pytest.mark.parametrize(
    ("a", "b", "options", "same"),
    [
        (1.0, 1.5, {"atol": 0.5}, True),
        (1.0, 1.5, {"atol": 0.49}, False),
        (1.0, 2.0, {"rtol": 0.5}, True),
        (2.0, 1.0, {"rtol": 0.5}, False),
        (1.0, 2.0, {"atol": 0.5, "rtol": 0.25}, True),
        (np.nan, np.nan, {}, True),
        (np.nan, 1.0, {"atol": 9}, False),
        (np.inf, np.inf, {}, True),
        (1.0, np.inf, {"rtol": 9}, False),
        (-1e308, 1e308, {}, False),
        (True, np.float32(1), {}, True),
        (True, False, {}, False),
        (np.float32(0.1), 0.1, {}, False),
        (np.uint8(1), np.uint8(255), {"atol": 2}, False),
        (np.uint64(2**63 + 1), np.uint64(2**63 + 3), {"atol": 1}, False),
        (np.uint64(2**63), np.int64(2**63 - 1), {"atol": 1}, True),
        ("left", "left", {}, True),
        ("left", "right", {"atol": 9}, False),
    ],
)
def test_when_values_agree(compare, a, b, options, same):
    assert (compare(a, b, **options) == {}) == same
    assert (compare([[a]] * 3, [[b]] * 3, **options) == {}) == same


def test_shapes_and_types(compare):
    assert compare([1, 2, 3], [1, 2]).keys() == {"shape"}
    assert compare([1, 2, 3], [1, 5])["values"]["first"]["index"] == [1]
    assert compare([1, 2], [[1], [5]]).keys() == {"shape", "values"}
    assert compare(np.zeros((2, 3)), np.ones((2, 4))).keys() == {"shape"}
    assert compare(1, [1]).keys() == {"shape"}
    assert compare(np.zeros(0), [1]).keys() == {"shape"}
    assert compare(["1"], [1]).keys() == {"type"}
    assert compare(np.zeros((0, 2)), np.zeros((0, 2))) == {}


@pytest.mark.parametrize("to", ["d4rl", "minari", "robomimic"])
def test_an_export_agrees_with_its_source(tmp_path, to):
    dataset = offlinekit.mask(GOLDEN / "offline.hdf5", name="best", top="3")
    offlinekit.export(dataset, tmp_path / "hopper-v0", to=to)
    assert kinds(dataset, tmp_path / "hopper-v0") == set()
    assert ("rewards", "values") in kinds(
        offlinekit.edit(dataset, scale={"rewards": 2}), tmp_path / "hopper-v0"
    )


def test_padding_is_no_difference_but_a_lost_final_observation_is(flat, tmp_path):
    whole, lacking = flat(rollouts([5, 7])), flat(rollouts([5, 7], next_observations=False))
    assert ("episodes/final/observations", "values") in kinds(whole, lacking)
    assert kinds(whole, lacking, drop=["next_observations"]) == set()
    mixture = offlinekit.open([whole, lacking])
    offlinekit.export(mixture, tmp_path / "padded.hdf5", to="d4rl")
    assert kinds(mixture, tmp_path / "padded.hdf5") == set()


def test_the_same_rows_in_other_episodes(flat):
    found = kinds(flat(counting(6, [2, 5])), flat(counting(6, [3, 5])), keep=["episodes/length"])
    assert found == {("episodes/length", "values")}


def test_a_mask_is_a_difference_only_within_a_format():
    source = GOLDEN / "offline.hdf5"
    masked = offlinekit.mask(source, name="best", top="3")
    assert kinds(offlinekit.open(source), masked) == {("masks/episodes/best", "only-in-b")}
    across = offlinekit.diff(source, masked)
    assert across["same"]
    assert "masks/episodes/best" in across["notes"][0]
    other = offlinekit.mask(source, name="best", top="4")
    assert kinds(masked, other) == {("masks/episodes/best", "values")}


def test_reading_options_go_to_the_foreign_input(run):
    source = GOLDEN / "offline.hdf5"
    run("convert", source, "--qlearning", "-o", "kept.hdf5")
    assert "agree" in run("diff", source, "kept.hdf5", "--qlearning").stdout
    assert "episodes/length: 6 of 30" in run("diff", source, "kept.hdf5", status=1).stdout
    refused = run("diff", "kept.hdf5", "kept.hdf5", "--cameras", "wrist", status=2)
    assert "does not apply" in refused.stderr


@pytest.mark.parametrize("name", ["train.npz", "train.hdf5"])
def test_a_dice_export_against_an_old_script(run, name):
    expert, offline = (
        offlinekit.open(GOLDEN / f"{each}.hdf5", qlearning=True) for each in ("expert", "offline")
    )
    mixture = offlinekit.mix(expert=expert, offline=offline, expert_episodes=5)
    methods = {"observations": "standard", "rewards": "standard"}
    dataset = offlinekit.absorb(offlinekit.normalize(mixture, field=methods, eps=1e-10))
    offlinekit.export(dataset, name, to="dice")
    old = GOLDEN / "mixture.npz"

    result = json.loads(run("diff", name, old, "--atol", "1e-4", "--json", status=1).stdout)
    (entry,) = result["differences"]
    assert (entry["path"], entry["a"], entry["b"]) == ("experts", [783], [757])
    assert result["compared"] == 15
    assert 0 < result["largest_tolerated"] < 1e-4
    run("diff", name, old, "--atol", "1e-4", "--drop", "experts")
    assert "reward_mean: 0.80" in run("diff", name, old, "--keep", "*_mean", status=1).stdout

    with open("old.pkl", "wb") as file:
        pickle.dump({**np.load(old), "N": 756, "extra": [1, 2]}, file)
    found = kinds(name, "old.pkl", atol=1e-4, drop="experts")
    assert found == {("N", "values"), ("extra", "only-in-b")}


def test_a_dataset_against_an_old_script():
    dataset = offlinekit.open(GOLDEN / "offline.hdf5", qlearning=True)
    shared = ["observations", "actions", "rewards", "terminals", "next_observations"]
    result = offlinekit.diff(dataset, GOLDEN / "single-raw.npz", keep=shared)
    assert (result["same"], result["compared"]) == (True, 5)


def test_lone_arrays_are_compared_whatever_their_files_are_called(run):
    np.save("a.npy", [1, 2])
    np.save("b.npy", [1, 3])
    assert "2 against 3" in run("diff", "a.npy", "b.npy", "--arrays", status=1).stdout


def test_bad_usage(run, flat):
    path = flat(counting(4, [3]))
    assert "Did you mean rewards?" in run("diff", path, path, "--drop", "reward", status=2).stderr
    assert "nothing to compare" in run("diff", path, path, "--drop", "*", status=2).stderr
    assert "--atol" in run("diff", path, path, "--atol", "nan", status=2).stderr
    run("diff", path, path, "--arrays", "--qlearning", status=2)
    assert "no such file" in run("diff", path, "absent.npz", status=2).stderr


def test_text_from_the_data_stays_text(run, flat):
    a, b = (
        flat(counting(2, [1], **{"infos/note": np.array(["", text], h5py.string_dtype())}))
        for text in ("\x1b[2J", "[red]é")
    )
    assert '"\\x1b[2J" against "[red]é"' in run("diff", a, b, status=1).stdout


def test_real_recordings_agree_with_their_conversions(real, tmp_path):
    for name in ("minari/D4RL/door/human-v2", "droid", "flat/soccer.hdf5"):
        offlinekit.convert(real / name, tmp_path / "out.hdf5")
        result = offlinekit.diff(real / name, tmp_path / "out.hdf5")
        assert (result["same"], result["notes"]) == (True, [])


def test_two_ted_exports(flat, tmp_path):
    arrays = counting(4, [3])
    offlinekit.export(flat(arrays), tmp_path / "a", to="ted")
    arrays["rewards"][2] = 9
    offlinekit.export(flat(arrays), tmp_path / "b", to="ted")
    assert kinds(tmp_path / "a", tmp_path / "b") == {("next/reward", "values")}


def test_a_ted_export_agrees_with_its_source(run, flat):
    run("export", path := flat(counting(4, [3])), "--to", "ted", "-o", "a")
    run("diff", path, "a")
    run("diff", flat(counting(4, [1, 3])), "a", status=1)


def test_a_robomimic_export_is_compared_under_the_names_of_its_source(tmp_path):
    def dataset(grip):
        rows = np.arange(8.0).reshape(4, 2)
        arrays = {"obs/arm/q": rows, "obs/grip": grip, "acts": rows}
        np.savez(tmp_path / "a.npz", rewards=np.ones(4), **arrays)
        offlinekit.convert(tmp_path / "a.npz", tmp_path / "a.hdf5")
        return tmp_path / "a.hdf5"

    offlinekit.export(same := dataset(np.ones(4)), export := tmp_path / "b.hdf5", to="robomimic")
    assert kinds(same, export) == kinds(export, same) == set()
    found = kinds(dataset(np.array([0.0, 1, 1, 1])), export)
    assert found == {("observations/grip", "values")}


def test_the_exit_status_tells_a_difference_from_trouble(flat, run):
    first, second = flat(rollouts([3, 4])), flat(rollouts([3, 4], seed=1))
    run("diff", first, first, status=0)
    run("diff", first, second, status=1)
    run("diff", first, "absent.hdf5", status=2)


def test_an_array_that_cannot_be_compared_is_not_passed_over(flat):
    first, second = (flat({"x": np.ones(3), "z": np.full(3, 1j * n)}) for n in (1, 2))
    with pytest.raises(offlinekit.DataError, match="z has type complex"):
        offlinekit.diff(first, second, arrays=True)
    assert offlinekit.diff(first, second, arrays=True, drop="z")["same"]


def test_the_id_of_a_minari_export_is_no_difference(flat, tmp_path):
    path = flat(rollouts([3, 4]))
    for name in ("a-v0", "b-v0"):
        offlinekit.export(path, tmp_path / name, to="minari")
    assert kinds(tmp_path / "a-v0", tmp_path / "b-v0") == set()
    assert "dataset_id" not in str(offlinekit.diff(path, tmp_path / "a-v0"))


def test_files_that_agree_only_as_read_get_a_note(run):
    np.savez("a.npz", obs=np.arange(3.0), timeouts=[0, 0, 0])
    np.savez("b.npz", obs=np.arange(3.0), timeouts=[0, 0, 1])
    assert "use --arrays" in run("diff", "a.npz", "b.npz").stdout
    assert "timeouts: 1 of 3" in run("diff", "a.npz", "b.npz", "--arrays", status=1).stdout
