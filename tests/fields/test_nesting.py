import pytest
from hypothesis import given
from hypothesis import strategies as st

from offlinekit import DataError
from offlinekit.fields import paths
from offlinekit.fields.nesting import flatten, nest


def dicts_of(values):
    return st.dictionaries(st.text("ab/%.2F", max_size=4), values, min_size=1, max_size=3)


@given(dicts_of(st.recursive(st.integers() | st.none(), dicts_of, max_leaves=8)))
def test_any_keys_come_back(tree):
    assert nest(flatten(tree, "tree", name_of=paths.escape)) == tree


def test_two_values_with_one_path_are_both_kept():
    assert flatten({"a/b": 1, "a": {"b": 2}}, "tree") == {"a/b": 1, "a/b_": 2}


def test_a_dict_that_holds_itself_is_refused():
    tree = {}
    tree["inner"] = tree
    with pytest.raises(DataError, match="holds itself"):
        flatten(tree, "tree")
