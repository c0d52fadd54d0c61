import numpy as np
import pytest

from offlinekit import DataError, UsageError, derive, mask, mix, select
from offlinekit.fields import field as fields
from offlinekit.measure.resets import first_copies
from offlinekit.stages.mask import groups_of
from tests.support.data import set_rows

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
    dataset = derive(episodes([1] * 100), compute="episodes/expert=episode < 10")
    valid = mask(dataset, split=SPLIT, stratify="expert", seed=seed).episode_masks["valid"]
    assert (valid[:10].sum(), valid[10:].sum()) == (1, 9)


def test_duplicates_stay_on_one_side(episodes):
    dataset = mix(*(episodes([2] * 20) for _ in range(3)))
    valid = mask(dataset, split=SPLIT).episode_masks["valid"].reshape(3, 20)
    assert (valid == valid[0]).all() and valid[0].sum() == 2
    parted = mask(dataset, split=SPLIT, part_duplicates=True).episode_masks["valid"].reshape(3, 20)
    assert (parted != parted[0]).any()


def test_episodes_that_only_their_frames_tell_apart_are_no_duplicates(episodes):
    frames = np.uint8([1, 2, 1, 1])[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    dataset = episodes([1] * 4, observations=frames, actions=[[0.0], [0], [5], [0]])
    assert first_copies(dataset).tolist() == [0, 1, 2, 0]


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
        {"split": SPLIT, "stable": True, "stratify": "expert"},
    ],
    ids=ascii,
)
def test_bad_options(options):
    with pytest.raises(UsageError):
        mask("unused", **options)


def sides(dataset, keys):
    """Return the sides that each key is on."""
    found = {}
    for key, is_valid in zip(keys, dataset.episode_masks["valid"].tolist(), strict=True):
        found.setdefault(key, set()).add(is_valid)
    return found


@pytest.mark.parametrize("stable", [False, True])
def test_pieces_and_copies_stay_on_one_side(episodes, stable):
    pieces = select(episodes([5] * 50), where_step="step != 2")
    for dataset in (pieces, mix(select(pieces, episodes="::2"), select(pieces, episodes="1::2"))):
        result = mask(dataset, split=SPLIT, stable=stable)
        found = list(sides(result, dataset.columns["source_episode"]).values())
        assert found.count({True}) + found.count({False}) == 50
        assert stable or found.count({True}) == 5


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("key", ["attrs/scene", "[episode % 8, episode % 5]"])
def test_a_group_stays_on_one_side(episodes, stable, key):
    scenes = [f"scene {number % 40}" for number in range(200)]
    dataset = derive(episodes([1] * 200), attach={"episodes/scene": scenes})
    found = list(sides(mask(dataset, split=SPLIT, group_by=key, stable=stable), scenes).values())
    assert found.count({True}) + found.count({False}) == 40
    assert stable or found.count({True}) == 4


def test_groups_that_share_a_duplicate_are_one():
    scenes, copies = np.array([0, 0, 1, 1, 2, 3]), np.array([5, 6, 7, 6, 7, 8])
    assert groups_of([scenes, copies]).tolist() == [0, 0, 0, 0, 0, 5]


def test_a_stable_split_holds_as_episodes_come_and_go(episodes):
    old = episodes([2] * 1000)
    new = episodes([3] * 200, observations=np.arange(600.0)[:, None] / 7)

    def valid(dataset, seed=0):
        return mask(dataset, split=SPLIT, stable=True, seed=seed).episode_masks["valid"]

    assert 70 < valid(old).sum() < 130 and (valid(old) != valid(old, seed=1)).any()
    assert (valid(mix(old, new))[:1000] == valid(old)).all()
    assert (valid(mix(new, select(old, episodes="500:")))[200:] == valid(old)[500:]).all()


def test_stable_sides_never_change_between_releases(episodes):
    options = {"split": {"a": 0.5, "b": 0.5}, "stable": True}
    dataset = episodes([2] * 12)
    assert set_rows(mask(dataset, **options).episode_masks["a"]) == [0, 2, 3, 4, 6, 7, 9, 10, 11]
    assert set_rows(mask(dataset, **options, group_by="episode").episode_masks["a"]) == [
        3,
        4,
        5,
        6,
        9,
    ]


def test_a_stable_split_that_leaves_a_side_empty_is_refused(episodes):
    with pytest.raises(DataError, match="puts none of its 1 distinct episode in"):
        mask(episodes([3]), split=SPLIT, stable=True)


def rows_by_mask(dataset):
    return {name: set_rows(flags) for name, flags in dataset.episode_masks.items()}


def test_existing_masks_can_be_kept_in_any_spelling(episodes):
    dataset = mask(episodes([1] * 20), split={"train": 0.8, "val": 0.2}, seed=5)
    assert rows_by_mask(mask(dataset, split=SPLIT, keep_existing=True)) == rows_by_mask(dataset)
    only_held_out = mask(episodes([1] * 4), name="validation", episodes=0)
    completed = mask(only_held_out, split=SPLIT, keep_existing=True)
    assert rows_by_mask(completed) == {"validation": [0], "train": [1, 2, 3]}


def test_held_out_episodes_and_their_copies_are_not_dealt_unless_again(episodes):
    dataset = mask(mix(episodes([2] * 12), episodes([2])), name="test", episodes="0:2")
    found = rows_by_mask(mask(dataset, split=SPLIT))
    assert found["test"] == [0, 1] and sorted(found["train"] + found["valid"]) == [*range(2, 12)]
    anew = rows_by_mask(mask(dataset, split=SPLIT, again=True))
    assert list(anew) == ["train", "valid"] and len(anew["train"] + anew["valid"]) == 13
    with pytest.raises(DataError, match="again=True"):
        mask(dataset, mask="test", split=SPLIT)


@pytest.mark.parametrize(
    "options",
    [
        {"split": SPLIT, "seed": 1},
        {"split": {"test": 0.25}},
        {"split": {"test": 0.5, "eval": 0.5}, "mask": "valid"},
        {"name": "test", "episodes": ":10"},
        {"name": "train", "episodes": ":"},
    ],
    ids=str,
)
def test_no_later_mask_puts_a_held_out_episode_in_train(episodes, options):
    dataset = mask(episodes([1] * 20), split=SPLIT)
    masks = dict(mask(dataset, **options).episode_masks)
    train = masks.pop("train")
    assert masks["valid"][dataset.episode_masks["valid"]].all()
    assert train.any() and not any((train & held).any() for held in masks.values())


def test_each_fold_deals_all_but_what_is_held_out_of_every_fold(episodes):
    dataset = mask(episodes([1] * 9), name="test", episodes=0)
    for fold in (1, 2):
        dataset = mask(
            dataset, split={f"fold{fold}_train": 0.5, f"fold{fold}_valid": 0.5}, seed=fold
        )
    found = rows_by_mask(dataset)
    for fold in (1, 2):
        assert sorted(found[f"fold{fold}_train"] + found[f"fold{fold}_valid"]) == [*range(1, 9)]


def test_too_few_episodes_can_all_go_to_the_largest_split(episodes):
    masks = mask(episodes([3]), split={"valid": 0.1, "train": 0.9}, allow_empty=True).episode_masks
    assert (masks["train"].tolist(), masks["valid"].tolist()) == ([True], [False])
