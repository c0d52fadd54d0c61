import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offlinekit import UsageError
from offlinekit.measure.operands import Value
from offlinekit.measure.syntax import Expression

VALUES = {
    "return": Value(np.array([10.0, 20.0, np.nan])),
    "length": Value(np.array([5, 2, 1])),
    "seed": Value(np.array([2**64 - 1, 2**64 - 2, 0], np.uint64), np.array([False, False, True])),
    "attrs/lab": Value(np.array(["a/b", "return", ""], object)),
    "odd name": Value(np.array([True, False, True])),
    "actions": Value(np.array([[3, -4], [0, 0], [0, 1]], np.float32), names=("x", "arm.grip")),
    "reward": Value(np.float32([0.1, 0.2, 0])),
    "pixel": Value(np.uint8([200, 100, 0])),
    "time": Value(1_700_000_000_000_000_001 + np.arange(3)),
    "end": Value(np.uint8([0, 1, 4]), codes={"source": 0, "unflagged": 1, "cut": 4}),
}


def passing(text):
    expression = Expression.parse(text, "--where", VALUES)
    return np.flatnonzero(expression.evaluate(VALUES, 3, single=True).truth()).tolist()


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
        ("(9 ** 64) ** 64 > 0", [0, 1, 2]),
        ("seed % 2 == 0", [1]),
        ("seed % 2 ** 32 == 2 ** 32 - 1", [0]),
        ("seed not in [1, 2]", [0, 1]),
        ("-seed < -18446744073709551614", [0]),
        ("time - 1700000000000000001 < 2", [0, 1]),
        ("time % 1e9 == 2", [1]),
        ("time > 1.7e18", [0, 1, 2]),
        ("abs(-time) == 1700000000000000002", [1]),
        ("sum([time, time]) == 3400000000000000004", [1]),
        ("pixel + pixel == 400 or pixel - 1 == -1", [0, 2]),
        ("length % (length - 1) == 1", [0]),
        ("2 ** -length == 0.5", [2]),
        ("norm(actions - [3, -4]) < 0.1", [0]),
        ("all(actions == [0, 1])", [2]),
        ("sum([actions, length, 1]) == 3", [1, 2]),
        ("where(length > 1, length, 9) > 2", [0, 2]),
        ("where(seed >= 0, seed % 2, 1) == 1", [0, 2]),
        ("where(length > 1, 0, seed) == 0", [0, 1]),
        ("where(`odd name`, 'a', attrs/lab) == 'return'", [1]),
        ("sum(where(actions > 0, actions, 10)) == 13", [0]),
        ("clip(length, 2, 3) == 2", [1, 2]),
        ("floor(exp(log(sqrt(pixel)) + 1e-9)) == 10", [1]),
        ("mean(actions) == -0.5", [0]),
        ("actions['x'] == 3 or actions[arm.grip] == 1", [0, 2]),
        ("abs(actions)[['arm.grip', 0]]['arm.grip'] == 4", [0]),
        ("sum(actions['x':'arm.grip']) == 3", [0]),
        ("end != 'unflagged'", [0, 2]),
        ("end in ['cut', 1]", [1, 2]),
    ],
)
def test_expressions(text, rows):
    assert passing(text) == rows


@pytest.mark.parametrize(
    "text",
    [
        *("", "return >", "length = 3", "__import__('os').system('true')", "(lambda: 1)()"),
        *("[x for x in length]", "(length).real", "length & 1", "attrs/lab > 3", "attrs/lab * 9"),
        *(
            "actions > 0",
            "actions[5]",
            "actions[length]",
            "[]",
            "actions['z']",
            "end == 'cutt'",
            "where(1, 2)",
            "discounted(reward, 2)",
            "1j",
            "min(1, 2)",
        ),
        *("(" * 500 + "1" + ")" * 500, "-" * 1500 + "1", "1+" * 1500 + "1"),
    ],
    ids=lambda text: text[:30],
)
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="where"):
        passing(text)


@pytest.mark.parametrize(
    "text",
    [
        *("reward == 0.1", "abs(reward) == 0.1", "-reward == -0.1", "reward * 1 == 1 / 10"),
        *("reward in [0.1]", "reward - 0.1 == 0", "norm(reward) == 0.1", "sum(reward) == 0.1"),
        *("max([reward, 0]) == 0.1", "where(true, reward, 0.5) == 0.1", "clip(reward, 0, 1) == .1"),
    ],
)
def test_a_float32_equals_the_number_that_it_was_stored_from(text):
    assert passing(text) == [0]


@given(
    st.integers(-(2**63), 2**63 - 1),
    st.integers(1, 2**64 - 1),
    st.sampled_from(["a + b", "a - b", "a * b", "a // b", "a % b", "a ** 3"]),
)
def test_whole_numbers_are_as_exact_as_pythons(a, b, text):
    expected = {"+": a + b, "-": a - b, "*": a * b, "//": a // b, "%": a % b, "**": a**3}
    wanted = expected[text.split()[1]]
    inputs = {"a": Value(np.int64([a])), "b": Value(np.uint64([b]))}
    expression = Expression.parse(f"({text}) - ({wanted})", "--where")
    assert expression.evaluate(inputs, 1).values.tolist() == [0]
