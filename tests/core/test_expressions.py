import numpy as np
import pytest

from offlinekit import DataError, UsageError
from offlinekit.core.expressions import Expression, Value

VALUES = {
    "return": Value(np.array([10.0, 20.0, np.nan])),
    "length": Value(np.array([5, 2, 1])),
    "seed": Value(np.array([2**64 - 1, 2**64 - 2, 0], np.uint64), np.array([False, False, True])),
    "attrs/lab": Value(np.array(["a/b", "return", ""], object)),
    "odd name": Value(np.array([True, False, True])),
    "actions": Value(np.array([[3, -4], [0, 0], [0, 1]], np.float32)),
}


def passing(text):
    expression = Expression.over(text, "--where", VALUES, "in.hdf5")
    return np.flatnonzero(expression.evaluate(VALUES, 3).truth()).tolist()


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("return > 10 and length >= 2", [1]),
        ("return<15 OR length==1", [0, 2]),
        ("1 < length <= 2", [1]),
        ("return/length == 2", [0]),
        ("100/return/2 == 5", [0]),
        ("return/abs(length) > 5", [1]),
        ("-return < -15", [1]),
        ("return", [0, 1]),
        ("not(length > 1)", [2]),
        ("true", [0, 1, 2]),
        ("length % 2 == 1 and 1e1 ** 2 == 100", [0, 2]),
        ("seed == 18446744073709551615", [0]),
        ("seed >= 0", [0, 1]),
        ("not seed", [2]),
        ("attrs/lab == 'return'", [1]),
        ('attrs.lab in ["a/b", ""]', [0, 2]),
        ("'turn' not in attrs/lab", [0, 2]),
        ("`odd name`", [0, 2]),
        ("actions[-1] < 0", [0]),
        ("norm(actions) == 5", [0]),
        ("any(abs(actions[0:2]) >= length)", [2]),
        ("max(abs(actions)) == 0", [1]),
        ("9 ** 9 ** 9 ** 9 > 0", [0, 1, 2]),
    ],
)
def test_expressions(text, rows):
    assert passing(text) == rows


@pytest.mark.parametrize(
    "text",
    [
        *("", "return >", "length = 3", "__import__('os').system('true')", "(lambda: 1)()"),
        *("[x for x in length]", "(length).real", "length & 1", "attrs/lab > 3", "attrs/lab * 9"),
        *("actions > 0", "actions[5]", "actions[length]", "[1]", "1j", "min(1, 2)"),
        *("(" * 500 + "1" + ")" * 500, "-" * 1500 + "1", "1+" * 1500 + "1"),
    ],
    ids=lambda text: text[:30],
)
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="--where"):
        passing(text)


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(DataError, match=r"in.hdf5: --where uses lenght.*Did you mean length"):
        passing("lenght > 3")
    with pytest.raises(DataError, match="uses actions/arm, which"):
        passing("actions/arm > 3")
