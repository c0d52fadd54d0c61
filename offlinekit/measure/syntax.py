"""Expressions such as `return > 100 and length >= 50`. They are parsed, never passed to `eval`.

This module knows the syntax. `operands` has the arithmetic, and `variables` gives the
names their values.
"""

import ast
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import count, pairwise
from typing import Any

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import UsageError, listing
from offlinekit.measure import operands
from offlinekit.measure.operands import Value

_TOKEN = re.compile(
    r"""
      '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*"                  # text
    | \d[\w.]* | \.\d\w*                                     # a number
    | `(?P<quoted>[^`]+)`                                    # any name, in backticks
    | (?P<name>[^\W\d]\w*(?:[/.]\w+)*) (?P<call>\s*\()?      # a name, a path or a function
    """,
    re.VERBOSE,
)
_WORDS = {"and": "and", "or": "or", "not": "not", "in": "in", "true": "True", "false": "False"}
_ARITHMETIC: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
_COMPARISONS: dict[type, np.ufunc] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
# Functions that need only the row in hand.
_ROW_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": operands.absolute,
    "sqrt": partial(operands.each, np.sqrt),
    "exp": partial(operands.each, np.exp),
    "log": partial(operands.each, np.log),
    "floor": partial(operands.each, np.floor),
    "clip": operands.clip,
    "where": operands.where,
    "normal": operands.normal,
    "uniform": operands.uniform,
    "norm": partial(operands.summed, np.linalg.norm),
    "sum": partial(operands.summed, np.sum),
    "mean": partial(operands.summed, np.mean),
    "min": partial(operands.over_columns, np.min),
    "max": partial(operands.over_columns, np.max),
    "any": partial(operands.over_columns, np.any),
    "all": partial(operands.over_columns, np.all),
}
# Those of them that draw at random. Each gets one more argument, which has a key for each row.
_DRAWS = ("normal", "uniform")
# Functions that need a whole episode, or all episodes. Whoever has the dataset works them out.
ACROSS_EPISODES = ("overall_min", "overall_max", "overall_std", "count_equal")
_EPISODE_FUNCTIONS = (
    *("total", "discounted", "average", "lowest", "highest"),
    *("first", "last", "ever", "always", "steps_until", *ACROSS_EPISODES),
)
_FUNCTIONS = (*_ROW_FUNCTIONS, *_EPISODE_FUNCTIONS)
# Every other function takes one argument.
_PARAMETERS = {
    "clip": ("x", "low", "high"),
    "where": ("condition", "a", "b"),
    "normal": ("mean", "std"),
    "uniform": ("low", "high"),
    "discounted": ("x", "discount"),
}
_ALLOWED: tuple[type, ...] = (
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.UAdd, ast.BinOp),
    *(ast.Compare, ast.In, ast.NotIn, ast.Call, ast.Subscript, ast.Slice),
    *(ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, *_ARITHMETIC, *_COMPARISONS),
)
_MOST_NESTING = 100


@dataclass(frozen=True)
class EpisodeCall:
    """A call such as `total(infos/costs)`, whose argument is an expression of its own."""

    function: str
    argument: "Expression"
    discount: float = 1.0


@dataclass(frozen=True)
class Expression:
    """A parsed expression. `evaluate` needs a value for its `variables`, `calls` and `draws`."""

    text: str
    # The option that it was given to, for messages.
    option: str
    tree: ast.expr
    variables: Sequence[str] = ()
    # Each call of an episode function, by the name that stands for it in the tree.
    calls: Mapping[str, EpisodeCall] = field(default_factory=dict)
    # The names that stand for the keys of its random draws. No two in a text are alike.
    draws: Sequence[str] = ()

    @classmethod
    def parse(cls, text: str, option: str, known: Collection[str] = ()) -> "Expression":
        """Check the syntax. `a/b` is one name if it is among the `known`, else a division."""
        if len(text) > limits.MAX_EXPRESSION_LENGTH:
            raise UsageError(
                option + f": the expression has {len(text):,} characters, and the limit is "
                f"{limits.MAX_EXPRESSION_LENGTH:,}. Build it in steps, with masks."
            )
        translator = _Translator(known)
        source = translator.to_python(" ".join(text.splitlines())).strip()
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source, mode="eval").body
            _require_allowed(tree, 0)
            return _Builder(text, option, translator.names, count()).build(tree)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise UsageError(
                option + f": cannot read {text!r}: {getattr(error, 'msg', error)}. "
                "Write it like: return > 100 and (success or label == 'expert')"
            ) from error

    @property
    def all_variables(self) -> set[str]:
        """Its variables, and those inside its calls."""
        names = set(self.variables)
        for call in self.calls.values():
            names |= call.argument.all_variables
        return names

    def evaluate(self, inputs: Mapping[str, Value], rows: int, *, single: bool = False) -> Value:
        """Return the value of each of `rows` rows. With `single`, it must have no columns."""
        try:
            with np.errstate(all="ignore"):
                prepared = {name: operands.from_stored(value) for name, value in inputs.items()}
                result = operands.to_stored(_evaluate(self.tree, prepared))
                values = operands.single(result.values) if single else result.values
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise UsageError(self.option + f": cannot work out {self.text!r}: {error}.") from error
        return result._replace(
            values=np.broadcast_to(values, (rows, *values.shape[1:])),
            missing=np.broadcast_to(result.missing, rows),
        )


class _Translator:
    """Rewrites an expression so that Python can parse it: `return` and `a/b` are no names there."""

    def __init__(self, known: Collection[str]) -> None:
        self.known = known
        # The name that each stand-in replaces.
        self.names: dict[str, str] = {}

    def to_python(self, text: str) -> str:
        return _TOKEN.sub(self._token, text)

    def _token(self, match: re.Match[str]) -> str:
        name, call = match["name"], match["call"] or ""
        if match["quoted"]:
            return self._stand_in(match["quoted"])
        if not name or (call and name in _FUNCTIONS):
            return match[0]
        if name.lower() in _WORDS:
            return _WORDS[name.lower()] + call
        variable, rest = self._split(name, is_call=bool(call))
        return self._stand_in(variable) + self.to_python(rest + call)

    def _split(self, name: str, *, is_call: bool) -> tuple[str, str]:
        """Part `infos/cost/length` into the longest known name, and the `/length` that divides it.

        What follows must be a number, a known name or a function. Otherwise the whole is taken
        for one mistyped name, which makes the better message.
        """
        slashes = [place for place, letter in enumerate(name) if letter == "/"]
        for cut in (len(name), *reversed(slashes)):
            variable, rest = name[:cut].replace(".", "/"), name[cut:]
            if variable in self.known and (not rest or self._can_divide(rest[1:])):
                return variable, rest
            if is_call and slashes and cut == slashes[-1]:
                return variable, rest
        return name, ""

    def _can_divide(self, text: str) -> bool:
        word = re.split(r"[/.]", text)[0]
        return word[:1].isdigit() or any(name.partition("/")[0] == word for name in self.known)

    def _stand_in(self, name: str) -> str:
        stand_in = f"v{len(self.names)}"
        self.names[stand_in] = name
        return stand_in


def _require_allowed(node: ast.AST, depth: int) -> None:
    if depth > _MOST_NESTING:
        raise ValueError(f"it is nested over {_MOST_NESTING} deep")
    if not isinstance(node, _ALLOWED):
        raise ValueError("it may hold only comparisons, arithmetic, and, or, not and in")
    if isinstance(node, ast.Call):
        function = getattr(node.func, "id", "")
        if function not in _FUNCTIONS:
            raise ValueError(f"the functions are {', '.join(_FUNCTIONS)}")
        parameters = _PARAMETERS.get(function, ("x",))
        if len(node.args) != len(parameters):
            raise ValueError(f"the form is {function}({', '.join(parameters)})")
    if isinstance(node, ast.Constant) and not isinstance(node.value, int | float | str):
        raise ValueError(f"{node.value!r} is neither a number nor text")
    for child in ast.iter_child_nodes(node):
        _require_allowed(child, depth + 1)


class _Builder(ast.NodeTransformer):
    """Puts the real names back in a tree, and takes the calls of episode functions out of it."""

    def __init__(
        self, text: str, option: str, names: Mapping[str, str], numbers: Iterator[int]
    ) -> None:
        self.text, self.option, self.names, self.numbers = text, option, names, numbers
        self.variables: list[str] = []
        self.calls: dict[str, EpisodeCall] = {}
        self.draws: list[str] = []
        self.is_in_index = False

    def build(self, tree: ast.expr) -> Expression:
        tree = self.visit(tree)
        variables = tuple(dict.fromkeys(self.variables))
        return Expression(self.text, self.option, tree, variables, self.calls, tuple(self.draws))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = self.names.get(node.id, node.id)
        if self.is_in_index:
            # A column's name needs no quotes.
            return ast.Constant(name)
        self.variables.append(name)
        return ast.Name(name)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        target = self.visit(node.value)
        self.is_in_index = True
        index = self.visit(node.slice)
        self.is_in_index = False
        return ast.Subscript(target, index)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = ast.unparse(node.func)
        if function in _ROW_FUNCTIONS:
            arguments = [self.visit(argument) for argument in node.args]
            if function in _DRAWS:
                # No variable has such a name.
                self.draws.append(f"{function}({next(self.numbers)})")
                arguments.append(ast.Name(self.draws[-1]))
            return ast.Call(node.func, arguments, [])
        argument = _Builder(self.text, self.option, self.names, self.numbers).build(node.args[0])
        # No variable has such a name, and the dots tell one call from another.
        name = f"{function}(...{'.' * len(self.calls)})"
        self.calls[name] = EpisodeCall(function, argument, *map(_discount, node.args[1:]))
        return ast.Name(name)


def _discount(node: ast.expr) -> float:
    match node:
        case ast.Constant(int(number) | float(number)) if 0 <= number <= 1:
            return float(number)
    raise ValueError("a discount is a number between 0 and 1, as in discounted(reward, 0.99)")


def _evaluate(node: ast.expr, inputs: Mapping[str, Value]) -> Value:
    def all_of(nodes: Sequence[ast.expr]) -> list[Value]:
        return [_evaluate(each, inputs) for each in nodes]

    match node:
        case ast.Constant(int() | float() | str() as value):
            return operands.constant(value)
        case ast.Name(name):
            return inputs[name]
        case ast.List(members) | ast.Tuple(members):
            return operands.side_by_side(all_of(members))
        case ast.BoolOp(operator, parts):
            join = np.logical_and if isinstance(operator, ast.And) else np.logical_or
            return Value(reduce(join, (part.truth() for part in all_of(parts))))
        case ast.UnaryOp(ast.Not(), operand):
            return Value(~_evaluate(operand, inputs).truth())
        case ast.UnaryOp(ast.USub(), operand):
            return operands.negative(_evaluate(operand, inputs))
        case ast.UnaryOp(ast.UAdd(), operand):
            return _evaluate(operand, inputs)
        case ast.BinOp(left, operator, right):
            return operands.arithmetic(_ARITHMETIC[type(operator)], *all_of([left, right]))
        case ast.Compare():
            return reduce(partial(operands.comparison, np.logical_and), _comparisons(node, inputs))
        case ast.Call(ast.Name(function), arguments):
            return _ROW_FUNCTIONS[function](*all_of(arguments))
        case ast.Subscript(target, index):
            return _columns(_evaluate(target, inputs), index)
    raise ValueError("a range such as 0:3 can only pick columns, as in x[0:3]")


def _comparisons(node: ast.Compare, inputs: Mapping[str, Value]) -> Iterator[Value]:
    """Yield the result of each link of a chain such as `0 < x <= 1`."""
    sides = pairwise([node.left, *node.comparators])
    for operator, (left, right) in zip(node.ops, sides, strict=True):
        value = _evaluate(left, inputs)
        if type(operator) in _COMPARISONS:
            yield operands.comparison(_COMPARISONS[type(operator)], value, _evaluate(right, inputs))
            continue
        if isinstance(right, ast.List | ast.Tuple):
            members = (_evaluate(member, inputs) for member in right.elts)
            matches = (operands.comparison(np.equal, value, member) for member in members)
            either = partial(operands.comparison, np.logical_or)
            found, missing = reduce(either, matches, operands.constant(False)), value.missing
        else:
            text = _evaluate(right, inputs)
            found, missing = operands.contains(value, text), value.missing | text.missing
        # `not in` is a comparison too, and so false of a missing value.
        wanted = operands.constant(isinstance(operator, ast.In))
        yield operands.comparison(np.equal, found._replace(missing=missing), wanted)


def _columns(value: Value, index: ast.expr) -> Value:
    """Apply `x[0]`, `x[1:3]`, `x[[0, 2]]` or `x['gripper']`. Commas part the axes, as in NumPy."""
    axes = index.elts if isinstance(index, ast.Tuple) else [index]
    # Only the last axis has names. A scalar's one name is no column to pick.
    last_axis = value.values.ndim - 2
    picks = [_index(axis, value.names if n == last_axis else None) for n, axis in enumerate(axes)]
    if len(picks) > last_axis + 1:
        raise ValueError(f"it indexes more axes than rows of shape {value.values.shape[1:]} have")
    values, names = value.values, value.names
    # From the last axis back, so that an axis that goes does not renumber those still to do.
    for axis, pick in reversed(list(enumerate(picks, 1))):
        width = values.shape[axis]
        if not isinstance(pick, slice) and not all(-width <= n < width for n in np.ravel(pick)):
            raise ValueError(f"there is no column {pick} among {width}")
        values = values[(slice(None),) * axis + (pick,)]
    if names and len(picks) > last_axis:
        names = None if isinstance(picks[-1], int) else np.array(names)[picks[-1]].tolist()
    return value._replace(values=values, names=names)


def _index(node: ast.expr, names: Sequence[str] | None) -> Any:
    if isinstance(node, ast.Slice):
        parts = (node.lower, node.upper, node.step)
        return slice(*(part and _column_number(part, names) for part in parts))
    if isinstance(node, ast.List):
        return [_column_number(member, names) for member in node.elts]
    return _column_number(node, names)


def _column_number(node: ast.expr, names: Sequence[str] | None) -> int:
    match node:
        case ast.Constant(int(number)):
            return int(number)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.Constant(str(name)) if name and names and name in names:
            if names.count(name) > 1:
                raise ValueError(f"several columns are named {name!r}; pick one by its number")
            return names.index(name)
        case ast.Constant(str(name)):
            known = listing(filter(None, names or ()), 40)
            raise ValueError(f"no column is named {name!r} (the names: {known})")
    raise ValueError("a column is picked by a whole number or by its name")
