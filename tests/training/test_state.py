"""A run that is resumed draws what the whole one would."""

import pickle
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_equal

from offlinekit import DataError, UsageError, training
from offlinekit.fields.nesting import flatten
from offlinekit.training import (
    DiceSampler,
    Goal,
    MixedSampler,
    Pairs,
    PrioritizedSampler,
    ReplayBuffer,
    Transitions,
    UniformSampler,
    WeightedSampler,
    Windows,
)

BUILDERS = {
    "UniformSampler": lambda path, **o: UniformSampler(path, 4, goals={"g": Goal()}, **o),
    "DiceSampler": lambda path, **o: DiceSampler(path, 4, **o),
    "WeightedSampler": lambda path, **o: WeightedSampler([path, path], 4, weights=[1, 2], **o),
    "PrioritizedSampler": lambda path, **o: PrioritizedSampler(path, 4, **o),
    "Pairs": lambda path, **o: Pairs(Windows(path, seq_length=2), 4, noise=0.5, **o),
    "ReplayBuffer": lambda path, **o: ReplayBuffer(Transitions(path), 4, capacity=5, **o),
    "MixedSampler": lambda path, **o: MixedSampler(
        [PrioritizedSampler(path), ReplayBuffer(Transitions(path), capacity=5)], 4, **o
    ),
}


def train(sampler, steps):
    batches = []
    for step in steps:
        for part in getattr(sampler, "parts", [sampler]):
            if isinstance(part, PrioritizedSampler):
                part.update([step], 50.0 * step)
            if isinstance(part, ReplayBuffer):
                part.add([step], [step], step, [step + 1], False)
        batches.append(sampler.sample())
    return batches


@pytest.mark.parametrize(
    "name", [n for n in training.__all__ if hasattr(getattr(training, n), "draws")]
)
@pytest.mark.parametrize("job", [{}, {"rank": 1, "world_size": 2}])
def test_every_sampler_resumes_from_the_state_of_rank_0(make, name, job):
    path, build = make([9, 11]), BUILDERS[name]
    saver = build(path, **job | {"rank": 0})
    train(saver, range(7))
    resumed = build(path, **job)
    resumed.load_state_dict(pickle.loads(pickle.dumps(saver.state_dict())))
    assert_equal(train(resumed, range(7, 12)), train(build(path, **job), range(12))[7:])


@pytest.mark.parametrize("used", [5, 7, 10])
def test_a_pass_goes_on_from_the_last_batch_that_was_trained_on(make, used):
    path = make([20])
    whole, ahead, resumed = (UniformSampler(path, 4) for _ in range(3))
    expected = [batch["indices"] for _ in range(3) for batch in whole]
    list(ahead.draws)
    list(islice(ahead.draws, used - 5 + 2))
    resumed.load_state_dict(ahead.state_dict(after=used))
    rest = [batch["indices"] for batch in resumed]
    assert_equal(rest, expected[used : 15 if used == 10 else 10])
    assert len(list(resumed)) == 5
    with pytest.raises(UsageError, match="has drawn"):
        ahead.state_dict(after=99)


def test_the_state_of_another_sampler_is_refused(make):
    state = UniformSampler(make([5])).state_dict()
    for other in (
        UniformSampler(make([6])),
        UniformSampler(make([5]), seed=1),
        DiceSampler(make([5])),
    ):
        with pytest.raises(DataError, match="as it was made then"):
            other.load_state_dict(state)


def test_dtype_holds_for_every_float_of_a_batch_and_of_the_normalizer(robot):
    sampler = DiceSampler(robot, n_step=2, scale_images=True, dtype=np.float16, goals={"g": Goal()})
    dtypes = {values.dtype.name for values in flatten(sampler.sample(), "").values()}
    assert dtypes == {"float16", "bool", "int64"}
    live = {"arm": {"joints": [1.0, 10], "width": 0.1}, "camera": np.full((8, 8, 3), 51, np.uint8)}
    seen = pickle.loads(pickle.dumps(sampler.data.normalizer)).observation(live)
    assert_equal(seen, sampler.data[1]["observations"])
    assert seen["camera"].dtype == np.float16
