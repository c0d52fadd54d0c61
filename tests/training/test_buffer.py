import numpy as np
import pytest
from numpy.testing import assert_allclose

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.fields.nesting import flatten, nest
from offlinekit.training import MixedSampler, ReplayBuffer, Transitions, UniformSampler


def recording():
    rng = np.random.default_rng(0)
    episodes = []
    for length, is_terminal in [(4, True), (3, False)]:
        is_last = np.arange(length) == length - 1
        episodes.append(
            {
                "observations": {"pose": rng.normal(size=(length + 1, 2))},
                "actions": {"move": rng.normal(size=(length, 2)), "grip": rng.random(length)},
                "rewards": rng.normal(size=length),
                "terminals": is_last & is_terminal,
                "timeouts": is_last & (not is_terminal),
            }
        )
    return offlinekit.from_episodes(episodes)


def play(buffer, dataset, rows):
    arrays = offlinekit.load(dataset)
    for row in rows:
        step = nest({path: values[row] for path, values in arrays.items()})
        names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
        buffer.add(*(step[name] for name in names))


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_steps_that_are_played_again_are_the_offline_ones(dtype):
    raw = recording()
    edited = offlinekit.edit(raw, delta="actions/move=observations/pose", scale="rewards=10")
    ready = offlinekit.derive(edited, returns_to_go=True, discount=0.9)
    offline = Transitions(
        offlinekit.edit(ready, scale="returns_to_go=0.5"),
        fields=["rewards", "terminals", "timeouts", "returns_to_go"],
        normalize={"observations": "standard", "actions": "min-max"},
        discount=0.9,
        dtype=dtype,
    )
    buffer = ReplayBuffer(offline, capacity=7, raw=True)
    play(buffer, raw, [0, 1, 2, 3, 4, 5, 6, 0, 1])
    assert buffer.size == 5  # Two were replaced, and two wait for their episode's end.
    batch, expected = flatten(buffer.sample(), ""), flatten(offline[:], "")
    rows = np.abs(batch["rewards"][:, None] - expected["rewards"]).argmin(axis=1)
    assert set(rows) == {2, 3, 4, 5, 6}
    assert batch.keys() == expected.keys()
    for path, values in expected.items():
        assert_allclose(batch[path], values[rows], atol=1e-6)
        assert batch[path].dtype == values.dtype


def test_it_is_a_part_of_a_mixed_sampler(make):
    offline = UniformSampler(make([4]), normalize={"observations": "min-max"})
    buffer = ReplayBuffer(offline, capacity=2)
    mixed = MixedSampler([offline, buffer], 64)
    with pytest.raises(DataError, match="no step to draw"):
        mixed.sample()
    for reward in (7, 8, 9):
        buffer.add([3.0], [1.0], reward, [6.0], False)
    _, online = mixed.split(mixed.sample())
    assert set(online["rewards"]) == {8, 9}
    assert_allclose([online["observations"][0], online["next_observations"][0]], [[1], [3]], 1e-5)
    with pytest.raises(DataError, match="one step"):
        buffer.add([[3.0], [4.0]], [1.0], 0, [6.0], False)
    with pytest.raises(DataError, match="normalized differently"):
        MixedSampler([make([4]), buffer])


def test_offline_data_that_it_cannot_match_is_refused(make):
    with pytest.raises(UsageError, match="single steps"):
        ReplayBuffer(Transitions(make([4]), n_step=2))
    with pytest.raises(DataError, match="absorbing"):
        ReplayBuffer(Transitions(offlinekit.absorb(make([4]))))
