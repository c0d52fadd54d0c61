import numpy as np
import pytest

from offlinekit import DataError, UsageError, mask, mix, select
from offlinekit.core import fields
from offlinekit.statistics.duplicates import first_copies

SPLIT = {"train": 0.9, "valid": 0.1}


@pytest.mark.parametrize(("count", "valid"), [(200, 20), (29, 2), (5, 1), (2, 1)])
def test_a_split_is_disjoint_and_whole(episodes, count, valid):
    masks = mask(episodes([1] * count), split=SPLIT).episode_masks
    assert masks["valid"].sum() == valid and (masks["train"] ^ masks["valid"]).all()


def test_a_split_follows_the_seed_and_stays_within_a_mask(episodes):
    dataset = mask(episodes([1] * 100), name="half", episodes=":50")
    first, again, other = (
        mask(dataset, mask="half", split={"a": "20%", "b": 0.5}, seed=seed).episode_masks
        for seed in (0, 0, 1)
    )
    assert (first["a"][:50].sum(), first["b"][:50].sum(), (first["a"] | first["b"]).sum()) == (
        10,
        25,
        35,
    )
    assert (first["a"] == again["a"]).all() and (first["a"] != other["a"]).any()


@pytest.mark.parametrize("seed", range(5))
def test_a_stratified_split_gives_each_stratum_its_share(episodes, seed):
    dataset = mix(expert=episodes([1] * 10), offline=episodes([1] * 90))
    valid = mask(dataset, split=SPLIT, stratify="expert", seed=seed).episode_masks["valid"]
    assert (valid[:10].sum(), valid[10:].sum()) == (1, 9)


def test_duplicates_stay_on_one_side(episodes):
    dataset = mix(*[episodes([2] * 20)] * 3)
    valid = mask(dataset, split=SPLIT, group_duplicates=True).episode_masks["valid"].reshape(3, 20)
    assert (valid == valid[0]).all() and valid[0].sum() == 2


@pytest.mark.parametrize("block_bytes", [8, 1 << 20])
def test_duplicates_have_the_same_rows_in_the_same_order(episodes, monkeypatch, block_bytes):
    monkeypatch.setattr(fields, "BLOCK_BYTES", block_bytes)
    observations = np.float32([1, 2, 3, 3, 2, 1, 1, 2, 1, 2, 3, 1, 2, 3])[:, None]
    dataset = episodes([3, 3, 2, 3, 3], observations=observations, actions=np.arange(14) == 13)
    assert first_copies(dataset).tolist() == [0, 1, 2, 0, 4]


def test_a_name_stands_for_one_mask(episodes):
    dataset = mask(mask(episodes([2, 2]), name="m", top=1), name="m", first=1)
    assert (list(dataset.episode_masks), list(dataset.step_masks)) == ([], ["m"])


def test_a_missing_mask_lists_those_there_are(episodes):
    with pytest.raises(DataError, match=r"no mask 'test'. Its masks: train, valid"):
        select(mask(episodes([1, 1]), split=SPLIT), mask="test")


def test_one_episode_cannot_be_split(episodes):
    with pytest.raises(DataError, match="1 distinct episode cannot fill 2 splits"):
        mask(episodes([3]), split=SPLIT)


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name, "top": 1} for name in ("../x", "a/b", "", "..", "\x1b[2J")),
        *({"name": "m"}, {"top": 1}, {"split": {"a": 0.9, "b": 0.2}}, {"split": "a"}),
        {"name": "m", "top": 1, "stratify": "expert"},
    ],
    ids=ascii,
)
def test_bad_options(options):
    with pytest.raises(UsageError):
        mask("unused", **options)
