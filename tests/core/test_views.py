import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, origins, rebuilt, walk
from offlinekit.fields.meaning import default_kind


class ReadOnly(Field):
    """Has only `read`, so that the general gather is what is tested."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def read(self, start, stop):
        return self.values[start:stop]


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.sampled_from([0, 2048]))
def test_any_stack_of_views_equals_numpy(monkeypatch, seed, many_rows):
    monkeypatch.setattr(views, "_MANY_ROWS", many_rows)
    rng = np.random.default_rng(seed)
    expected = rng.integers(100, size=(rng.integers(1, 60), 2))
    field = ReadOnly(expected)
    for operation in rng.integers(5, size=5):
        rows = rng.integers(len(expected), size=rng.integers(1, 60))
        if operation == 0:
            field, expected = views.take(field, rows), expected[rows]
        elif operation == 1:
            field, expected = views.take(field, np.unique(rows)), expected[np.unique(rows)]
        elif operation == 2:
            parts = [field, ArrayField(expected[:0]), ArrayField(expected[:3])]
            field, expected = views.concatenate(parts), np.concatenate([expected, expected[:3]])
        elif operation == 3:
            field, expected = views.filled(field, np.unique(rows), -1), expected.copy()
            expected[rows] = -1
        else:
            field, expected = views.Mapped(np.negative, field), -expected
    field = pickle.loads(pickle.dumps(field))
    start, stop = sorted(rng.integers(len(expected) + 1, size=2))
    rows = rng.integers(len(expected), size=rng.integers(30))
    np.testing.assert_array_equal(field.read(start, stop), expected[start:stop], strict=True)
    for wanted in (rows, np.sort(rows), np.unique(rows)):
        np.testing.assert_array_equal(field.take(wanted), expected[wanted], strict=True)
        followed = np.full_like(expected[wanted], 1000)
        for places, origin, inner in origins(field, wanted):
            assert isinstance(origin, views.Mapped) or not origin.below
            followed[places] = origin.take(inner)
        np.testing.assert_array_equal(followed, expected[wanted])


def test_views_can_be_rebuilt_over_other_leaves():
    leaf = ReadOnly(np.arange(4))
    leaf.description = views.Meaning(units="m")
    field = views.concatenate([views.take(leaf, np.array([3, 1])), views.Mapped(np.negative, leaf)])
    doubled = rebuilt(field, lambda each: ArrayField(each[:] * 2))
    assert doubled[:].tolist() == [6, 2, 0, -2, -4, -6]
    assert field[:].tolist() == [3, 1, 0, -1, -2, -3]
    assert doubled.description.units == "m"
    assert sum(each is leaf for each in walk(field)) == 2


@pytest.mark.parametrize(
    "index",
    [
        *(3, -1, (), ..., np.s_[2:5], np.s_[::-2], np.s_[7:2], np.s_[:, 1], np.s_[..., 0]),
        *([4, 0, 4], [], [[1, 2], [3, -4]], np.s_[[1, 2], [0, 1]], np.s_[2, 1], np.arange(8) > 4),
    ],
    ids=str,
)
def test_fields_index_like_arrays(index):
    values = np.arange(16).reshape(8, 2)
    np.testing.assert_array_equal(ReadOnly(values)[index], values[index], strict=True)


def test_rows_out_of_range_are_refused():
    with pytest.raises(IndexError):
        ReadOnly(np.arange(3))[[3]]


def test_writing_into_what_was_read_changes_nothing():
    field = ArrayField(np.zeros(3))
    field[:][0] = 1
    assert field[:].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((64, 64, 3), "u1", "image"),
        ((4, 84, 84), "u1", "image"),
        ((48, 64), "f4", "image"),
        ((7, 7, 3), "u1", "integer"),
        ((4, 4), "f8", "float"),
        ((), "?", "bool"),
        ((), "O", "text"),
    ],
)
def test_kinds(shape, dtype, kind):
    assert default_kind(shape, np.dtype(dtype)) == kind
