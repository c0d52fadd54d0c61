"""Which episodes are held out, and what joining does to the sides of a split."""

from dataclasses import replace

import numpy as np
import pytest

import offlinekit as ok
from offlinekit import DataError, mix
from offlinekit.dataset import splits


def logged(seed, count=4):
    rng = np.random.default_rng(seed)
    return [
        {"observations": rng.normal(size=(4, 2)), "actions": rng.normal(size=(3, 1))}
        for _ in range(count)
    ]


def masked(episodes, **masks):
    flags = {name: np.isin(np.arange(len(episodes)), chosen) for name, chosen in masks.items()}
    return replace(ok.from_episodes(episodes), episode_masks=flags)


def members(flags):
    return np.flatnonzero(flags).tolist()


@pytest.mark.parametrize(
    "name", ["valid", "val_unseen", "fold1_valid", "Test", "ood-eval", "test2"]
)
def test_the_usual_names_are_held_out(name):
    assert members(splits.training_side(masked(logged(0), **{name: [1]}))) == [0, 2, 3]


@pytest.mark.parametrize("name", ["invalid", "latest", "interval", "valuable", "20_percent_train"])
def test_other_names_make_no_split(name):
    assert splits.training_side(masked(logged(0), **{name: [1]})).all()


def test_a_mask_called_train_is_the_training_side_whatever_else_there_is():
    dataset = masked(logged(0), train=[0, 1], valid=[3], fold1_train=[2], fold2_train=[3])
    assert members(splits.training_side(dataset)) == [0, 1]


@pytest.mark.parametrize("with_training_masks", [False, True])
def test_one_of_several_folds_must_be_named(with_training_masks):
    masks = {"fold1_valid": [0], "fold2_valid": [1]}
    if with_training_masks:
        masks |= {"fold1_train": [1, 2, 3], "fold2_train": [0, 2, 3]}
    dataset = masked(logged(0), **masks)
    with pytest.raises(DataError, match="split in several ways"):
        splits.training_side(dataset)
    assert splits.side(dataset, "all", "Using").all()
    if with_training_masks:
        assert splits.fitting_mask(dataset, "fold2_valid") == "fold2_train"


def test_an_input_without_a_training_mask_brings_its_own_training_side():
    split, plain = masked(logged(0), train=[0, 1, 2], valid=[3]), masked(logged(1))
    mixture = mix(split, plain, masked(logged(2), test=[0]))
    assert members(~mixture.episode_masks["train"]) == [3, 8]
    assert members(splits.held_out(mixture)) == [3, 8]


@pytest.mark.parametrize("join", [mix, lambda *parts: ok.open(list(parts))])
def test_a_copy_of_a_held_out_episode_is_not_trained_on(join):
    episodes = logged(0)
    split = masked(episodes, train=[0, 1, 2], valid=[3])
    for other in (masked([*logged(1), episodes[3]]), ok.edit(split, drop="masks")):
        with pytest.raises(DataError, match="holds out 1 episode"):
            join(split, other)
        assert not mix(split, other, drop="masks").episode_masks
    assert join(split, split).episodes == 8
    assert join(split, masked(episodes[:3])).episodes == 7


def test_a_piece_of_a_held_out_episode_is_not_trained_on():
    split = masked(logged(0), train=[0, 1, 2], valid=[3])
    with pytest.raises(DataError, match="holds out 1 episode"):
        mix(split, ok.select(ok.edit(split, drop="masks"), first=2))


def test_any_other_mask_must_be_in_every_input():
    best, plain = masked(logged(0), best=[0]), masked(logged(1))
    with pytest.raises(DataError, match=r'drop=\["masks/best"\]'):
        mix(best, plain)
    assert mix(best, plain, drop="masks/best").episode_masks == {}
