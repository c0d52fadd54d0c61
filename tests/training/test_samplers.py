import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import offlinekit
from offlinekit import DataError, UsageError
from offlinekit.training import (
    DiceSampler,
    PrioritizedSampler,
    Transitions,
    UniformSampler,
    WeightedSampler,
    Windows,
)
from tests.support.data import GOLDEN, read_hdf5

DRAWS = 40_000
SAMPLERS = [UniformSampler, DiceSampler, WeightedSampler, PrioritizedSampler]


def assert_drawn(values, weights):
    """Frequencies lie within four standard errors of the weights, so a zero is never drawn."""
    chances = np.array(weights) / np.sum(weights)
    shares = np.bincount(values.astype(int).ravel(), minlength=len(chances)) / len(values)
    assert (np.abs(shares - chances) <= 4 * np.sqrt(chances * (1 - chances) / len(values))).all()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_last_row_is_skipped_unless_it_is_terminal_or_its_successor_is_known(make, sampler):
    columns = {"source_weight": [1.0, 1.0, 1.0]}
    path = make([2, 3, 1], terminated=[0], finals=False, columns=columns)
    batch = sampler(path, DRAWS).sample()
    assert_drawn(batch["rewards"], [1, 1, 1, 1, 0, 0])
    assert_equal(batch["has_next"], batch["rewards"] != 1)
    assert_equal(batch["next_observations"][:, 0], batch["rewards"] + batch["has_next"])
    assert_drawn(sampler(make([2, 3, 1], columns=columns), DRAWS).sample()["rewards"], [1] * 6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_seed_fixes_the_batches_and_no_pass_repeats_another(make, sampler):
    path = make([50, 50], columns={"source_weight": [1.0, 2.0]})
    first, again, other = (sampler(path, 32, seed=seed) for seed in (1, 1, 2))
    batches = list(first)
    assert len(batches) == len(first) == 4
    assert_equal(batches, [again[draw] for draw in again.draws])
    resumed, following = pickle.loads(pickle.dumps(first)), first.sample()
    assert_equal(resumed.sample(), following)
    assert len({tuple(b["indices"]) for b in (*batches, following, other.sample())}) == 6


def test_masks_limit_what_is_drawn(make):
    path = make([2, 2, 2], masks={"some": [1, 0, 1]}, step_masks={"moving": [1, 2, 4, 5]})
    batch = UniformSampler(path, DRAWS, mask="some", step_mask="moving").sample()
    assert_drawn(batch["rewards"], [0, 1, 0, 0, 1, 1])


def test_data_with_no_transition_is_refused(make):
    with pytest.raises(DataError, match="no step is terminal or has a known next observation"):
        UniformSampler(make([1, 1], finals=False))


@pytest.mark.parametrize(
    ("style", "terminals"), [("smodice", [1, 1]), ("valuedice", [0, 1]), ("dac", [1, 0])]
)
def test_self_loops_are_drawn_in_every_style(make, style, terminals):
    absorbed = offlinekit.absorb(make([2], terminated=[0], finals=False), style=style)
    everything = Transitions(absorbed)[:]
    assert everything["next_observations"].tolist() == [[1, 0], [0, 1], [0, 1]]
    assert everything["terminals"].tolist() == [0, *terminals]
    assert_drawn(DiceSampler(absorbed, DRAWS).sample()["absorbing"], [2, 1])
    assert_drawn(DiceSampler(absorbed, DRAWS, self_loops=False).sample()["rewards"], [1, 1])


def test_dice_batches_flag_experts_and_start_only_at_resets(make):
    columns = {"expert": [True, False, False], "initial": [True, False, True]}
    batch = DiceSampler(make([1, 2, 5], columns=columns), DRAWS).sample()
    assert_drawn(batch["initial_observations"], [1, 0, 0, 1, 0, 0, 0, 0])
    assert_equal(batch["experts"], batch["rewards"] == 0)
    assert {batch[name].dtype.name for name in ("experts", "terminals", "actions")} == {"float32"}
    with pytest.raises(DataError, match="no initial observations"):
        DiceSampler(make([2], columns={"initial": [False]}))


def test_dice_batches_hold_the_rows_of_the_dice_export(tmp_path):
    mixture = offlinekit.mix(expert=GOLDEN / "expert.hdf5", offline=GOLDEN / "offline.hdf5")
    prepared = offlinekit.absorb(offlinekit.normalize(mixture))
    offlinekit.export(prepared, tmp_path / "dice.hdf5", to="dice")
    exported, batch = read_hdf5(tmp_path / "dice.hdf5"), DiceSampler(prepared, DRAWS).sample()
    transition = ("observations", "actions", "next_observations", "rewards", "terminals", "experts")
    for names in (transition, ["initial_observations"]):
        ours, theirs = (np.column_stack([each[n] for n in names]) for each in (batch, exported))
        assert_equal(np.unique(ours, axis=0), np.unique(theirs, axis=0))


def test_sample_weights_are_followed(make):
    weights = np.array([0, 1, 0, 2, 5, 0], np.float32)
    dataset = offlinekit.open(make([3, 3], arrays={"infos/w": weights}))
    stored = offlinekit.edit(dataset, rename={"infos/w": "sample_weights"})
    assert_drawn(WeightedSampler(stored, DRAWS).sample()["rewards"], weights)


def test_a_source_weight_is_that_of_each_of_the_episodes_rows(make):
    path = make([1, 2, 3, 1], columns={"source_weight": [4.0, 0.0, 1.0, 0.0]})
    assert_drawn(WeightedSampler(path, DRAWS).sample()["rewards"], [4, 0, 0, 1, 1, 1, 0])


def test_source_weights_hold_under_a_step_mask(make):
    columns = {"source_weight": [9.0, 3.0, 9.0, 1.0, 9.0]}
    path = make([1, 2, 1, 2, 1], columns=columns, step_masks={"on": [2, 4, 5]})
    batch = WeightedSampler(path, DRAWS, step_mask="on").sample()
    assert_drawn(batch["rewards"], [0, 0, 3, 0, 1, 1, 0])


def test_stored_weights_multiply_unless_one_is_named(make):
    path = make([1, 1], columns={"source_weight": [3.0, 1.0]})
    both = offlinekit.derive(path, sample_weights="return", temperature=1.0)
    for by, weights in (
        (None, [3, np.e]),
        ("sample_weights", [1, np.e]),
        ("source_weight", [3, 1]),
    ):
        assert_drawn(WeightedSampler(both, DRAWS, by=by).sample()["rewards"], weights)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"weights": [1, 3, 0]}, [1 * 8, 3 * 2, 0]),
        ({"weights": [1, 3, 0], "balance": True}, [1, 3, 0]),
        ({"balance": True}, [1, 1, 1]),
    ],
)
def test_datasets_are_weighted_and_optionally_divided_by_their_windows(make, options, shares):
    windows = Windows([make([9]), make([2, 2]), make([4])], seq_length=2, pad_seq_length=False)
    batch = WeightedSampler(windows, DRAWS, **options).sample()
    assert batch["observations"].shape == (DRAWS, 2, 1)
    assert_drawn(batch["label_id"].argmax(axis=1), shares)


def test_priorities_set_frequencies_and_importance_weights(make):
    sampler = PrioritizedSampler(make([4]), DRAWS, alpha=0.5, beta=1.0)
    assert (sampler.sample()["importance_weights"] == 1).all()
    sampler.update([0, 1, 3], [4.0, 0.0, 16.0])
    batch = sampler.sample()
    assert_drawn(batch["rewards"], [2, 0, 1, 4])
    assert_allclose(batch["importance_weights"], np.array([1 / 2, 0, 1, 1 / 4])[batch["indices"]])
    sampler.beta = 0.5
    assert sampler.sample()["importance_weights"].min() == 0.5


def test_a_zero_priority_is_not_drawn_even_with_alpha_zero(make):
    sampler = PrioritizedSampler(make([3]), DRAWS, alpha=0)
    sampler.update([0, 1], [0.0, 9.0])
    assert_drawn(sampler.sample()["rewards"], [0, 1, 1])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: UniformSampler(p, 0), UsageError, "batch_size must be"),
        (lambda p: UniformSampler(p, seed=-1), UsageError, "must be at least 0"),
        (lambda p: UniformSampler(Windows(p), mask="a"), UsageError, "Give mask to Windows"),
        (lambda p: DiceSampler(Windows(p)), UsageError, "single steps"),
        (lambda p: WeightedSampler(p), DataError, "no weights to draw by"),
        (
            lambda p: WeightedSampler(p, by="sample_weights"),
            DataError,
            "there is no sample_weights",
        ),
        (lambda p: WeightedSampler(p, balance=True), UsageError, "needs a list of datasets"),
        (lambda p: WeightedSampler([p, p], weights=[1]), UsageError, "1 value for 2 datasets"),
        (lambda p: WeightedSampler([p, p], weights=[1, -1]), UsageError, "not -1"),
        (lambda p: WeightedSampler([p, p], weights=[0, 0]), DataError, "every weight is 0"),
        (lambda p: PrioritizedSampler(p).update([0], [np.nan]), UsageError, "holds nan"),
    ],
)
def test_bad_options_are_refused(make, build, error, message):
    with pytest.raises(error, match=message):
        build(make([2]))


def test_initial_observations_come_only_from_episodes_with_a_step_of_the_mask(make):
    path = make([2, 2, 2], step_masks={"on": [1, 4]})
    batch = DiceSampler(path, DRAWS, step_mask="on").sample()
    assert_drawn(batch["initial_observations"], [1, 0, 0, 0, 1, 0])


@pytest.mark.parametrize(
    ("sampler", "indices"),
    [
        (UniformSampler, [[94, 62, 68, 89], [57, 77, 83, 22]]),
        (DiceSampler, [[94, 62, 68, 89], [5, 30, 28, 87]]),
        (WeightedSampler, [[33, 51, 49, 26], [24, 51, 53, 8]]),
        (PrioritizedSampler, [[62, 89, 77, 22], [30, 87, 0, 82]]),
    ],
)
def test_a_seed_gives_the_batches_that_it_gave_in_the_first_release(make, sampler, indices):
    drawing = sampler(make([30, 70], columns={"source_weight": [3.0, 1.0]}), 4, seed=7)
    assert [drawing.sample()["indices"].tolist() for _ in range(2)] == indices


def test_the_weights_of_a_list_of_datasets_compare_as_those_of_their_mixture_do(make):
    def shares(source, **options):
        return WeightedSampler(source, DRAWS, **options).sample()["label_id"].argmax(axis=1)

    small, large = (
        offlinekit.derive(make([1] * count), sample_weights="return", temperature=1.0)
        for count in (2, 5)
    )
    joint = np.exp(np.arange(5) / 4)
    assert_drawn(shares([small, large], fields=[]), [joint[:2].sum(), joint.sum()])
    assert_drawn(shares([small, large], balance=True), [1, 1])

    balanced = offlinekit.mix(make([2]), make([10]), balance=True)
    assert_drawn(shares([balanced, make([4])], labels=["old", "new"]), [12, 4])


@pytest.mark.parametrize("name", ["dataset.hdf5", "dataset.npz"])
def test_a_dice_export_gives_the_transitions_of_its_source(tmp_path, name):
    mixture = offlinekit.mix(expert=GOLDEN / "expert.hdf5", offline=GOLDEN / "offline.hdf5")
    prepared = offlinekit.absorb(offlinekit.normalize(mixture))
    offlinekit.export(prepared, tmp_path / name, to="dice")
    exported, source = (
        DiceSampler(each, n_step=3).sample() for each in (tmp_path / name, prepared)
    )
    assert_equal(exported, source)
