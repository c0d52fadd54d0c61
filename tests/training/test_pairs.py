import numpy as np
import pytest
from numpy.testing import assert_equal

from offlinekit import DataError, UsageError
from offlinekit.training import Pairs, Windows

HEADER = "first_episode,first_step,second_episode,second_step,preference\n"


@pytest.fixture
def windows(make):
    """Each reward is its row's number. Episode 1, rows 4 to 6, is held out."""
    path = make([4, 3, 5], masks={"valid": [0, 1, 0]})
    return Windows(path, seq_length=2, pad_mask=True, positions=True)


def returns(side):
    return (side["rewards"] * side["pad_mask"][..., 0]).sum(axis=1)


def test_a_window_is_found_by_its_episode_and_step(windows):
    batch = windows[:]
    assert_equal(windows.at(batch["episode"], batch["step"]), batch)
    assert windows.at(2, 1)["rewards"].tolist() == [8, 9]
    for episode, step in [(1, 0), (0, 4), (2, -1), (2, 5), (3, 0), (-1, 0)]:
        with pytest.raises(DataError, match=f"step {step} of episode {episode}"):
            windows.at(episode, step)


@pytest.mark.parametrize("tie", [0, 2.5])
def test_the_window_with_the_larger_return_is_preferred(windows, tie):
    batch = Pairs(windows, 500, tie=tie).sample()
    lead = returns(batch["second"]) - returns(batch["first"])
    expected = [0.5 if abs(each) <= tie else int(each > 0) for each in lead]
    assert batch["preference"].tolist() == expected
    assert set(expected) == {0, 0.5, 1}


def test_returns_are_compared_before_they_are_normalized(make):
    path = make([4, 5])
    plain, scaled = (
        Pairs(Windows(path, seq_length=2, normalize=methods), tie=2).sample()["preference"]
        for methods in (None, {"rewards": "standard"})
    )
    assert_equal(plain, scaled)


def test_noise_gives_each_other_label_half_of_its_chance(windows):
    true, noisy = (Pairs(windows, count=20000, noise=noise).table for noise in (0, 0.3))
    for label in (0, 0.5, 1):
        given = noisy["preference"][true["preference"] == label]
        for other in (0, 0.5, 1):
            assert abs((given == other).mean() - (0.7 if other == label else 0.15)) < 0.03


def test_a_budget_of_pairs_is_the_same_on_every_rank_and_can_be_given_back(windows, tmp_path):
    pairs = Pairs(windows, 200, count=5, noise=0.5, rank=0, world_size=2)
    assert_equal(pairs.table, Pairs(windows, count=5, noise=0.5, rank=1, world_size=2).table)
    batch, rows = pairs.sample(), np.column_stack(list(pairs.table.values()))
    drawn = [batch[side][key] for side in ("first", "second") for key in ("episode", "step")]
    assert {*zip(*drawn, batch["preference"], strict=True)} == set(map(tuple, rows))

    lines = [";".join(f"{cell:g}".replace(".", ",") for cell in row) for row in rows]
    text = "Rated on Monday\n" + HEADER.replace(",", ";").replace("_", " ").title()
    (tmp_path / "labels.csv").write_text(text + "\n".join(lines))
    for given in (pairs.table, tmp_path / "labels.csv"):
        assert_equal(Pairs(windows, preferences=given).table, pairs.table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "0,0,2,1,1\n0,1,2,1,2\n", "pair 2 needs"),
        (HEADER + "0,0,2,1,\n", "pair 1 needs"),
        (HEADER + "0,0.5,2,1,1\n", "pair 1 needs"),
        (HEADER + "0,0,2,1,left\n", "line 2: preference holds text"),
        (HEADER + "0,0,1,1,1\n", "on the chosen side"),
        ("first_episode,first_step\n0,0\n", "no column second_episode"),
    ],
)
def test_bad_labels_are_refused(windows, tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        Pairs(windows, preferences=tmp_path / "labels.csv")


def test_what_cannot_be_compared_is_refused(make):
    with pytest.raises(UsageError, match="compares windows"):
        Pairs(make([2]))
    with pytest.raises(DataError, match="no rewards"):
        Pairs(Windows(make([2]), fields=[]))
