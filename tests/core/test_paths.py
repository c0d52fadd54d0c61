from hypothesis import given
from hypothesis import strategies as st

from offlinekit.fields import paths


@given(st.lists(st.sampled_from(["/", ".", "%", "2F", "2E", "25", "00", "\0", "a"])).map("".join))
def test_any_key_becomes_one_component_and_comes_back(key):
    escaped = paths.escape(key)
    assert escaped not in ("", ".", "..") and "/" not in escaped and "\0" not in escaped
    assert paths.unescape(escaped) == key


def test_natural_order():
    names = ["ep10", "ep2", "ep1b", "ep1"]
    assert sorted(names, key=paths.natural_key) == ["ep1", "ep1b", "ep2", "ep10"]


def test_a_pattern_covers_a_name_a_group_or_a_glob():
    fields = ["observations/images/wrist", "observations/state", "observations_x", "infos/a[0]"]
    assert paths.matching(fields, "observations", "") == fields[:2]
    assert paths.matching(fields, "*/images", "") == fields[:1]
    assert paths.matching(fields, "infos/a[0]", "") == fields[3:]


def test_a_bar_parts_alternatives_of_which_one_is_enough():
    fields = ["observations/x", "actions", "infos/a|b"]
    assert paths.matching(fields, "observations|rewards|act*", "in") == fields[:2]
    assert paths.matching(fields, "infos/a|b", "in") == fields[2:]
