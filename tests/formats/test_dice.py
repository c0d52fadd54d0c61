import numpy as np
import pytest

import offlinekit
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
    arrays = counting(6, [2], [5])
    del arrays["rewards"], arrays["actions"]
    arrays = exported(flat(arrays), tmp_path)
    assert arrays["observations"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert arrays["next_observations"].ravel().tolist() == [1, 2, 2, 4, 5]
    assert not arrays.keys() & {"rewards", "actions", "reward_mean", "action_dim"}
    assert "Left out 1 last row" in caplog.text and "Padded 1 row" in caplog.text


def test_the_mean_and_std_repeat_the_normalization(episodes, tmp_path):
    raw = np.float32([[1, 5], [3, 5], [8, 5]])
    dataset = episodes([3], [0], observations=raw)
    twice = offlinekit.normalize(offlinekit.edit(dataset, scale="observations=3"), eps=0.25)
    arrays = exported(twice, tmp_path)
    replayed = (raw - arrays["observation_mean"]) / (arrays["observation_std"] + 0.25)
    np.testing.assert_allclose(replayed, arrays["observations"], atol=1e-6)


def test_grouped_observations_are_refused(episodes, tmp_path):
    dataset = offlinekit.edit(episodes([2]), rename="observations=observations/x")
    with pytest.raises(offlinekit.DataError, match="edit --join"):
        exported(dataset, tmp_path)


def test_it_says_what_it_loses_and_refuses_what_float32_cannot_hold(episodes, tmp_path, caplog):
    dataset = offlinekit.derive(
        offlinekit.mask(episodes([2, 2]), name="best", top=1), timesteps=True
    )
    exported(dataset, tmp_path)
    assert "no place for: the fields timesteps; the masks best" in caplog.text
    with pytest.raises(offlinekit.DataError, match=r"actions holds 1e\+300, which float32 cannot"):
        exported(episodes([1], actions=[1e300]), tmp_path)
