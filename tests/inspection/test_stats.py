"""Which rows `stats` covers. The figures themselves are tested with `measure`."""

from dataclasses import replace

import numpy as np
import pytest

import offlinekit as ok


@pytest.fixture
def split(episodes):
    """Three episodes of two steps, whose actions are 0 to 5. The last is held out."""
    masks = {"train": np.array([True, True, False]), "valid": np.array([False, False, True])}
    return ok.mask(replace(episodes([2, 2, 2]), episode_masks=masks), name="start", first=1)


@pytest.mark.parametrize(
    ("mask", "mean"),
    [([], 1.5), (["valid"], 4.5), (["all"], 2.5), (["start"], 1), (["start", "all"], 2)],
)
def test_figures_come_from_the_training_side_unless_another_is_named(split, mask, mean):
    assert ok.stats(split, mask=mask)["fields"]["actions"]["mean"] == [mean]
    assert ok.stats(split, mask=mask, layout="octo")["action"]["mean"] == [mean]
    openpi = ok.stats(split, mask=mask, layout="openpi")
    assert openpi["norm_stats"]["actions"]["mean"] == [mean]


def test_an_input_that_is_not_split_is_pooled_whole(split, episodes):
    other = episodes([4], actions=np.full((4, 1), 10, np.float32))
    assert ok.stats([split, other])["fields"]["actions"]["mean"] == [(6 + 40) / 8]
