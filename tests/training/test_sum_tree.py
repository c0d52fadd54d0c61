import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offlinekit import UsageError
from offlinekit.training import SumTree


def test_a_point_finds_the_weight_under_it():
    tree = SumTree([1, 0, 2, 1, 0])
    assert tree.find([0, 0.99, 1, 2.99, 3, 3.99]).tolist() == [0, 0, 2, 2, 3, 3]
    assert (len(tree), tree.total, tree.smallest) == (5, 4, 1)


@given(st.lists(st.just(0.0) | st.floats(1e-30, 1e30), min_size=1, max_size=20).filter(any))
def test_no_point_finds_an_empty_leaf(weights):
    tree, edges = SumTree(weights), np.cumsum([0, *weights])
    beside = [np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)]
    found = tree.find(np.concatenate([edges, *beside, [-1, tree.total, 2 * tree.total]]))
    assert (np.array(weights)[found] > 0).all()


@given(st.integers(1, 9), st.lists(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 5)))))
def test_batch_updates_equal_updates_one_by_one(size, updates):
    weights = np.ones(size)
    tree = SumTree(weights)
    for pairs in updates:
        tree.update([index % size for index, _ in pairs], [weight for _, weight in pairs])
        for index, weight in pairs:
            weights[index % size] = weight
    assert tree[np.arange(size)].tolist() == weights.tolist()
    assert (tree.total, tree.smallest) == (weights.sum(), min(weights[weights > 0], default=np.inf))
    if weights.any():
        found = tree.find(np.arange(tree.total) + 0.5)
        assert np.bincount(found, minlength=size).tolist() == weights.tolist()


def test_a_huge_weight_leaves_no_error_behind():
    tree = SumTree([0.1, 0.2])
    tree.update(0, 1e30)
    tree.update(0, 0)
    assert tree.total == 0.2


def test_a_bad_update_changes_nothing():
    tree = SumTree([1, 2, 3])
    for indices in ([0, 3], [0, -1], [0.0, 1.0]):
        with pytest.raises(IndexError):
            tree.update(indices, [5, 5])
    for weights in ([5, -1], [5, np.inf], [5, 5, 5]):
        with pytest.raises(UsageError):
            tree.update([0, 1], weights)
    assert tree[[0, 1, 2]].tolist() == [1, 2, 3]


def test_nothing_is_drawn_from_all_zeros():
    with pytest.raises(UsageError, match="Every weight is 0"):
        SumTree([0, 0]).sample(1, np.random.default_rng(0))
