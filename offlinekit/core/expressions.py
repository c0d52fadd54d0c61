"""Expressions such as `return > 100 and length >= 50`. They are parsed, never passed to `eval`."""

import ast
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from offlinekit.core import limits
from offlinekit.core.errors import DataError, UsageError, suggestion
from offlinekit.core.types import TEXT, Array, BoolArray

_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d[\w.]*|\.\d\w*"""
    r"|`(?P<quoted>[^`]+)`|(?P<name>[^\W\d]\w*(?:[/.]\w+)*)(?P<call>\s*\()?"
)
_WORDS = {"and": "and", "or": "or", "not": "not", "in": "in", "true": "True", "false": "False"}
_ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
_COMPARISONS: dict[type, Any] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
# Each but `abs` reduces the columns of a row to one value.
_FUNCTIONS: dict[str, Callable[[Array], Any]] = {
    "abs": np.abs,
    "norm": lambda rows: np.linalg.norm(rows, axis=1),
    "sum": lambda rows: rows.sum(axis=1),
    "min": lambda rows: rows.min(axis=1),
    "max": lambda rows: rows.max(axis=1),
    "any": lambda rows: rows.any(axis=1),
    "all": lambda rows: rows.all(axis=1),
}
_ALLOWED: tuple[type, ...] = (
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.UAdd, ast.BinOp),
    *(ast.Compare, ast.In, ast.NotIn, ast.Call, ast.Subscript, ast.Slice),
    *(ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, *_ARITHMETIC, *_COMPARISONS),
)
_MOST_NESTING = 100


class Value(NamedTuple):
    """A value per row, or a constant; and the rows for which it is missing."""

    values: Any
    missing: Any = False

    def truth(self) -> BoolArray:
        """Zero, empty text, NaN and a missing value are false."""
        values = _single(self.values)
        truth: BoolArray = values.astype(bool) & (values == values) & np.logical_not(self.missing)
        return truth


@dataclass(frozen=True)
class Expression:
    text: str
    option: str
    tree: ast.expr
    # The variables, by their stand-ins in the tree: `return` and `a/b` are no names to Python.
    variables: Mapping[str, str]

    @classmethod
    def parse(cls, text: str, option: str, known: Collection[str] = ()) -> "Expression":
        """`a/b` is one name if it is among the `known` ones, and otherwise a division."""
        if len(text) > limits.MAX_EXPRESSION_LENGTH:
            raise UsageError(
                f"{option}: the expression has {len(text):,} characters, and the limit is "
                f"{limits.MAX_EXPRESSION_LENGTH:,}. Build it in steps, with masks."
            )
        variables: dict[str, str] = {}
        source = _TOKEN.sub(
            lambda match: _rewritten(match, known, variables), " ".join(text.splitlines())
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source.strip(), mode="eval").body
            _require_allowed(tree, 0)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise UsageError(
                f"{option}: cannot read {text!r}: {getattr(error, 'msg', error)}. "
                "Write it like: return > 100 and (success or label == 'expert')"
            ) from error
        return cls(text, option, tree, {key: name for name, key in variables.items()})

    @classmethod
    def over(cls, text: str, option: str, known: Collection[str], where: str) -> "Expression":
        """Parse, and refuse a variable that is not among the `known` ones."""
        expression = cls.parse(text, option, known)
        for name in expression.variables.values():
            if name not in known:
                raise DataError(
                    f"{where}: {option} uses {name}, which it does not have. "
                    f"{suggestion(name, known)}"
                )
        return expression

    def evaluate(self, values: Mapping[str, Value], rows: int) -> Value:
        """Return one value per row, given each variable's."""
        named = {key: values[name] for key, name in self.variables.items()}
        try:
            with np.errstate(all="ignore"):
                result, missing = _evaluate(self.tree, named)
                return Value(np.broadcast_to(_single(result), rows), np.broadcast_to(missing, rows))
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            cause = "text and numbers do not mix" if isinstance(error, TypeError) else error
            raise UsageError(f"{self.option}: cannot work out {self.text!r}: {cause}.") from error


def _rewritten(match: re.Match[str], known: Collection[str], variables: dict[str, str]) -> str:
    def stand_in(name: str) -> str:
        return variables.setdefault(name, f"v{len(variables)}")

    name, call = match["name"], match["call"] or ""
    if match["quoted"]:
        return stand_in(match["quoted"])
    if not name:
        return match[0]
    if name.lower() in _WORDS:
        return _WORDS[name.lower()] + call
    if call and name in _FUNCTIONS:
        return match[0]
    # The longest known name at the start is the variable, and the rest divides it.
    for cut in (len(name), *reversed([i for i, letter in enumerate(name) if letter == "/"])):
        head = name[:cut].replace(".", "/")
        # Unless what follows is a number or a known name, the whole is a mistyped name.
        after = re.match(r"/\w*", name[cut:])
        divides = (
            not after
            or after[0][1:2].isdigit()
            or any(k.partition("/")[0] == after[0][1:] for k in known)
        )
        if (head in known and divides) or (call and cut == name.rfind("/")):
            rest = _TOKEN.sub(lambda m: _rewritten(m, known, variables), name[cut:] + call)
            return stand_in(head) + rest
    return stand_in(name) + call


def _require_allowed(node: ast.AST, depth: int) -> None:
    if depth > _MOST_NESTING:
        raise ValueError(f"it is nested over {_MOST_NESTING} deep")
    if not isinstance(node, _ALLOWED):
        raise ValueError("it may hold only comparisons, arithmetic, and, or, not and in")
    if isinstance(node, ast.Call) and (
        getattr(node.func, "id", "") not in _FUNCTIONS or len(node.args) != 1
    ):
        raise ValueError(f"the functions are {', '.join(_FUNCTIONS)}, each of one argument")
    if isinstance(node, ast.Constant) and not isinstance(node.value, int | float | str):
        raise ValueError(f"{node.value!r} is neither a number nor text")
    for child in ast.iter_child_nodes(node):
        _require_allowed(child, depth + 1)


def _evaluate(node: ast.expr, named: Mapping[str, Value]) -> Value:
    match node:
        case ast.Constant(value):
            return Value(value)
        case ast.Name(name):
            return named[name]
        case ast.BoolOp(operator, operands):
            join = np.logical_and if isinstance(operator, ast.And) else np.logical_or
            return Value(reduce(join, (_evaluate(each, named).truth() for each in operands)))
        case ast.UnaryOp(ast.Not(), operand):
            return Value(~_evaluate(operand, named).truth())
        case ast.UnaryOp(operator, operand):
            values, missing = _evaluate(operand, named)
            number = values if isinstance(values, int | float) else _numeric(values)
            return Value(-number if isinstance(operator, ast.USub) else number, missing)
        case ast.BinOp(left, operator, right):
            (a, lacks_a), (b, lacks_b) = _evaluate(left, named), _evaluate(right, named)
            result = _ARITHMETIC[type(operator)](*_aligned(_numeric(a), _numeric(b)))
            return Value(result, lacks_a | lacks_b)
        case ast.Compare(left, operators, others):
            pairs = zip([left, *others], operators, others, strict=False)
            return Value(reduce(np.logical_and, (_compare(*pair, named) for pair in pairs)))
        case ast.Call(ast.Name(name), [argument]):
            values, missing = _evaluate(argument, named)
            rows = np.atleast_1d(_numeric(values))
            return Value(
                _FUNCTIONS[name](rows.reshape(len(rows), np.prod(rows.shape[1:], dtype=int))),
                missing,
            )
        case ast.Subscript(target, index):
            values, missing = _evaluate(target, named)
            inner = index.elts if isinstance(index, ast.Tuple) else [index]
            return Value(np.asarray(values)[(slice(None), *map(_index, inner))], missing)
    raise ValueError("a list can only follow `in`")


def _compare(
    left: ast.expr, operator: ast.cmpop, right: ast.expr, named: Mapping[str, Value]
) -> Any:
    """A comparison with a missing value is false."""
    a, missing = _evaluate(left, named)
    if not isinstance(operator, ast.In | ast.NotIn):
        b, lacks_b = _evaluate(right, named)
        if _is_text(a) != _is_text(b):
            raise TypeError
        result, missing = _COMPARISONS[type(operator)](*_aligned(a, b)), missing | lacks_b
    elif isinstance(right, ast.List | ast.Tuple):
        equal = (_compare(left, ast.Eq(), member, named) for member in right.elts)
        result = reduce(np.logical_or, equal, np.False_) ^ isinstance(operator, ast.NotIn)
    else:
        b, lacks_b = _evaluate(right, named)
        if not (_is_text(a) and _is_text(b)):
            raise ValueError("`in` looks for text in text, or for a value in a [list]")
        found = np.asarray(np.frompyfunc(str.__contains__, 2, 1)(*_aligned(b, a)), bool)
        result, missing = found ^ isinstance(operator, ast.NotIn), missing | lacks_b
    return np.logical_and(*_aligned(result, np.logical_not(missing)))


def _index(node: ast.expr) -> int | slice:
    if isinstance(node, ast.Slice):
        return slice(*(part and _index(part) for part in (node.lower, node.upper, node.step)))
    try:
        return ast.literal_eval(node).__index__()  # type: ignore[no-any-return]
    except (ValueError, AttributeError):
        raise ValueError("an index must be a whole number") from None


def _is_text(values: Any) -> bool:
    return isinstance(values, str) or getattr(values, "dtype", None) == TEXT


def _numeric(values: Any) -> Array:
    if _is_text(values):
        raise TypeError
    return np.asarray(values, np.float64)


def _aligned(a: Any, b: Any) -> tuple[Any, Any]:
    """Line two operands up by their rows, where NumPy would line up their last axes."""
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (x.reshape(x.shape + (1,) * (rank - x.ndim)) if np.ndim(x) else x for x in (a, b))
    return a, b


def _single(values: Any) -> Array:
    array = np.asarray(values, TEXT if isinstance(values, str) else None)
    if np.prod(array.shape[1:]) != 1:
        raise ValueError("it gives several values per row; pick one, as in x[0], or use any(x)")
    return array.reshape(array.shape[:1])
