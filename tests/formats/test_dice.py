from pathlib import Path

import h5py
import numpy as np
import pytest

import offlinekit
from offlinekit.training import DiceSampler, Normalizer
from tests.support.data import GOLDEN, assert_golden, counting, read_hdf5


def test_the_commands_reproduce_smodices_mixture(run):
    for name in ("expert", "offline"):
        run("convert", GOLDEN / f"{name}.hdf5", "--qlearning", "-o", name)
    run("mix", "--expert", "expert", "--offline", "offline", "--expert-episodes", 5, "-o", "mixed")
    fields = ["--field", "observations=standard", "--field", "rewards=standard"]
    run("normalize", "mixed", *fields, "--eps", "1e-10", "-o", "normalized")
    run("absorb", "normalized", "-o", "absorbed")
    run("export", "absorbed", "--to", "dice", "-o", "dice.hdf5")
    assert_golden(read_hdf5("dice.hdf5"), "mixture.npz")


@pytest.mark.parametrize("compression", ["auto", "gzip"])
def test_the_commands_reproduce_smodices_raw_arrays(run, compression):
    run("convert", GOLDEN / "offline.hdf5", "--qlearning", "-o", "offline")
    run("export", "offline", "--to", "dice", "-o", "dice.NPZ", "--compression", compression)
    assert_golden(dict(np.load("dice.NPZ")), "single-raw.npz")


def exported(dataset, tmp_path):
    offlinekit.export(dataset, tmp_path / "dice.h5", to="dice")
    return read_hdf5(tmp_path / "dice.h5")


def test_self_loops_come_last_with_their_labels(episodes, tmp_path):
    mixture = offlinekit.mix(expert=episodes([2], [0]), offline=episodes([1, 2], [1]))
    arrays = exported(offlinekit.absorb(mixture), tmp_path)
    assert arrays["observations"][:, 1].tolist() == [0, 0, 0, 0, 0, 1, 1]
    assert arrays["next_observations"].tolist() == [[1, 0], [0, 1], [0.5, 0], [2, 0], *[[0, 1]] * 3]
    assert arrays["experts"].tolist() == [1, 1, 0, 0, 0, 1, 0]
    assert (arrays["N"], arrays["observation_dim"], arrays["N_initial_observations"]) == (5, 1, 3)


def test_only_terminal_rows_may_lack_a_successor(flat, tmp_path, caplog):
    caplog.set_level("INFO")
    arrays = counting(6, [2], [5])
    del arrays["rewards"], arrays["actions"]
    arrays = exported(flat(arrays), tmp_path)
    assert arrays["observations"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert arrays["next_observations"].ravel().tolist() == [1, 2, 2, 4, 5]
    assert not arrays.keys() & {"rewards", "actions", "reward_mean", "action_dim"}
    assert "Left out 1 last row" in caplog.text and "After 1 terminal" in caplog.text
    assert "holds 5 transitions" in caplog.text and "WARNING" not in caplog.text


def test_the_mean_and_std_repeat_the_normalization(episodes, tmp_path):
    raw = np.float32([[1, 5], [3, 5], [8, 5]])
    dataset = episodes([3], [0], observations=raw)
    twice = offlinekit.normalize(offlinekit.edit(dataset, scale="observations=3"), eps=0.25)
    arrays = exported(twice, tmp_path)
    replayed = (raw - arrays["observation_mean"]) / (arrays["observation_std"] + 0.25)
    np.testing.assert_allclose(replayed, arrays["observations"], atol=1e-6)


def test_grouped_observations_are_refused(episodes, tmp_path):
    dataset = offlinekit.edit(episodes([2]), rename="observations=observations/x")
    with pytest.raises(offlinekit.DataError, match="one numeric array"):
        exported(dataset, tmp_path)


def test_it_says_what_it_loses_and_refuses_what_float32_cannot_hold(episodes, tmp_path, caplog):
    dataset = offlinekit.derive(
        offlinekit.mask(episodes([2, 2]), name="best", top=1), timesteps=True
    )
    caplog.set_level("INFO", "offlinekit")
    exported(dataset, tmp_path)
    assert "no place for: the fields timesteps; the masks best" in caplog.text
    with pytest.raises(offlinekit.DataError, match=r"actions holds 1e\+300, which float32 cannot"):
        exported(episodes([1], actions=[1e300]), tmp_path)


def test_the_std_repeats_a_scale_that_follows_the_normalization(episodes):
    raw = np.float32([[1], [3], [8]])
    normalized = offlinekit.normalize(episodes([3], [0], observations=raw), eps=0.5)
    arrays = offlinekit.export(offlinekit.edit(normalized, scale={"observations": 2}), to="dice")
    replayed = (raw - arrays["observation_mean"]) / (arrays["observation_std"] + 0.5)
    np.testing.assert_allclose(replayed, arrays["observations"], atol=1e-6)


@pytest.mark.parametrize("to", ["dice", "d4rl"])
def test_the_arrays_with_no_file_are_those_of_the_file(tmp_path, to):
    offlinekit.export(GOLDEN / "expert.hdf5", tmp_path / "out", to=to)
    stored = {k: v for k, v in read_hdf5(tmp_path / "out").items() if "metadata" not in k}
    np.testing.assert_equal(offlinekit.export(GOLDEN / "expert.hdf5", to=to), stored)


@pytest.mark.parametrize("name", ["out.hdf5", "out.npz"])
@pytest.mark.parametrize("style", [None, "smodice", "valuedice", "dac", "indicator"])
def test_an_export_opens_as_the_dataset_that_it_was_made_from(episodes, tmp_path, name, style):
    expert = episodes([2, 3], [0], actions=np.arange(5))
    mixture = offlinekit.mix(expert=expert, offline=episodes([1, 2, 1], [1, 2], actions=[7] * 4))
    dataset = offlinekit.normalize(mixture)
    dataset = offlinekit.absorb(dataset, style=style) if style else dataset
    offlinekit.export(dataset, tmp_path / name, to="dice")
    again = offlinekit.open(tmp_path / name)
    np.testing.assert_equal(offlinekit.load(again), offlinekit.load(dataset))
    np.testing.assert_equal(dict(again.columns), dict(dataset.columns))
    assert (
        again["actions"].dtype == np.int64
        and again.manifest.transforms == dataset.manifest.transforms
    )
    np.testing.assert_equal(
        offlinekit.export(again, to="dice"), offlinekit.export(dataset, to="dice")
    )


def test_the_manifest_adds_no_array(episodes, tmp_path):
    offlinekit.export(episodes([2]), tmp_path / "out.npz", to="dice")
    assert np.load(tmp_path / "out.npz").files == list(offlinekit.export(episodes([2]), to="dice"))


def test_rows_that_were_left_out_end_their_episodes_in_a_timeout(flat, tmp_path):
    offlinekit.export(flat(counting(6, [1], [2, 5])), tmp_path / "out", to="dice")
    arrays = offlinekit.load(tmp_path / "out")
    assert arrays["observations"].ravel().tolist() == [0, 1, 3, 4]
    assert arrays["next_observations"].ravel().tolist() == [1, 1, 4, 5]
    assert arrays["timeouts"].tolist() == [0, 0, 0, 1] and arrays["has_next"].tolist() == [
        1,
        0,
        1,
        1,
    ]


def test_everything_that_reads_takes_a_recipes_own_output(run):
    inputs = [f"--set={name}={GOLDEN / name}.hdf5" for name in ("expert", "offline")]
    run("run", "smodice", *inputs, "--set", "expert_episodes=5", "-o", "out")
    run("info", "out/dataset.hdf5")
    run("report", "out/dataset.hdf5", "-o", "report.html")
    stored = read_hdf5("out/dataset.hdf5")
    first = read_hdf5(GOLDEN / "expert.hdf5")["observations"][0]
    normalized = Normalizer.from_file("out/dataset.hdf5").observation(first)
    np.testing.assert_allclose(normalized, stored["observations"][0], atol=1e-6)
    batch = DiceSampler("out/dataset.hdf5", batch_size=32).sample()
    assert np.isin(batch["observations"][:, 0], stored["observations"][:, 0]).all()


def test_an_export_that_was_changed_or_has_no_manifest_is_refused_with_advice_that_works(run):
    run("export", GOLDEN / "expert.hdf5", "--to", "dice", "-o", "out.npz")
    np.savez("repacked.npz", **np.load("out.npz"))
    run("export", GOLDEN / "expert.hdf5", "--to", "dice", "-o", "edited.hdf5")
    with h5py.File("edited.hdf5", "r+") as file:
        for name in ("observations", "next_observations", "actions", "rewards", "terminals"):
            file[name] = file.pop(name)[:100]
    for name in ("repacked.npz", "edited.hdf5"):
        assert "--from arrays" in run("info", name, status=1).stderr
        run("info", name, "--from", "arrays")


@pytest.mark.parametrize("to", ["dice", "d4rl"])
def test_any_field_or_expression_is_carried_under_any_name(flat, to):
    dataset = flat(counting(6, [1], [5], **{"infos/costs": np.arange(6) * 10}))
    field = {"costs": "infos/costs", "dones_float": "last_step", "masks": "not terminals"}
    arrays = offlinekit.export(dataset, to=to, field=field | {"rewards": ""})
    rows = 5 if to == "dice" else 6  # The last has no next observation.
    assert arrays["costs"].tolist() == [0, 10, 20, 30, 40, 50][:rows]
    assert np.flatnonzero(arrays["dones_float"]).tolist() == [1, rows - 1]
    assert arrays["masks"].tolist() == [1, 0, 1, 1, 1, 1][:rows] and "rewards" not in arrays


def test_carried_fields_come_back(episodes, tmp_path):
    dataset = offlinekit.derive(episodes([2, 2], [0]), returns_to_go=True)
    field = {"mc_returns": "returns_to_go", "masks": "not terminals"}
    offlinekit.export(offlinekit.absorb(dataset), tmp_path / "out", to="dice", field=field)
    arrays = offlinekit.load(tmp_path / "out")
    assert arrays["returns_to_go"].tolist() == [1, 1, 0, 5, 3]
    assert arrays["infos/masks"].tolist() == [1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"N": "rewards"}, "has a use for"),
        ({"rewarsd": ""}, "Did you mean rewards"),
        ({"x": "costs"}, "does not have"),
    ],
)
def test_a_field_that_cannot_be_carried(episodes, field, message):
    with pytest.raises(offlinekit.OfflinekitError, match=message):
        offlinekit.export(episodes([2]), to="dice", field=field)


def test_it_says_when_initial_observations_are_no_resets(episodes, tmp_path, caplog):
    caplog.set_level("INFO", "offlinekit")
    exported(offlinekit.select(episodes([5, 2]), last=2), tmp_path)
    assert "1 of the initial_observations are no resets" in caplog.text


def test_a_d4rl_export_with_terminals_inside_episodes_reads_back(episodes, tmp_path):
    absorbed = offlinekit.absorb(episodes([3, 3], [0, 1]), style="dac")
    offlinekit.export(absorbed, tmp_path / "out", to="d4rl")
    assert offlinekit.open(tmp_path / "out").lengths.tolist() == [4, 4]


@pytest.mark.parametrize("name", ["dice.hdf5", "dice.npz"])
@pytest.mark.parametrize(("observed", "totals"), [(4, [7, 70.5]), (3, [3, 30])])
def test_an_info_with_a_row_for_the_reset_keeps_its_last(tmp_path, name, observed, totals):
    """With 3 observations for 3 steps the last step is no transition, and is not exported."""
    dataset = offlinekit.from_episodes(
        {
            "observations": np.zeros((observed, 2)),
            "actions": np.zeros((3, 1)),
            "infos": {"costs": np.array(costs)},
        }
        for costs in ([0.0, 1, 2, 4], [0, 10, 20, 40.5])
    )
    offlinekit.export(dataset, tmp_path / name, to="dice", field={"costs": "infos/costs"})
    for episode, total in enumerate(totals):
        chosen = offlinekit.select(tmp_path / name, where=f"total(infos/costs) == {total}")
        assert chosen.columns["source_episode"].tolist() == [episode]


@pytest.mark.parametrize("name", ["0.1.0.npz", "0.1.0.hdf5"])
def test_an_export_of_the_first_release_opens_whole(name):
    path = Path(__file__).parents[1] / "fixtures/dice" / name
    dataset = offlinekit.open(path)
    assert dataset.lengths.tolist() == [4, 2]
    assert dataset["observations"][:].tolist() == [[0, 0], [2, 0], [4, 0], [0, 1], [20, 0], [22, 0]]
    assert dataset.successors("observations")[-1].tolist() == [24, 0]
    assert dataset["observations"].description.names[0] == "x"
    assert dataset["actions"].dtype == np.int64 and dataset["actions"].kind == "integer"
    assert dataset.successors("infos/costs")[-1] == 120
    assert dataset["infos/masks"][:3].tolist() == [1, 1, 0]
    assert dataset["returns_to_go"].description.origin.setting == 0.5
    assert Normalizer.from_file(path).observation(np.float32([3])).tolist() == [6, 0]
