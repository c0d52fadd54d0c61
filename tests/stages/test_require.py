import pytest

from offlinekit import DataError, mask, require


def test_a_dataset_is_passed_on_or_refused_at_its_first_fault(episodes):
    dataset = episodes([2, 3], rewards=[0, 1, 1, 5, 7])
    assert require(dataset, every_step="reward >= 0") is dataset
    with pytest.raises(DataError, match=r"at 2 steps, first at step 1 of episode 1\. Use flags\.$"):
        require(dataset, every_step="reward <= 1", because="Use flags.")


def test_held_out_episodes_are_not_looked_at(episodes):
    dataset = mask(episodes([2, 3], rewards=[0, 1, 1, 5, 7]), name="test", episodes="1")
    assert require(dataset, every_step="reward <= 1") is dataset
