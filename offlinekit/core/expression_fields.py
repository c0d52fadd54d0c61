"""An expression as a lazy field, which works it out block by block.

The `Value`s here hold fields in place of arrays. Their `missing` is a bool field, or False.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from offlinekit.core import views
from offlinekit.core.errors import DataError
from offlinekit.core.expressions import Expression
from offlinekit.core.fields import Field
from offlinekit.core.operands import Value
from offlinekit.core.types import Array, IndexArray

Inputs: TypeAlias = Mapping[str, Value]


def lazy_value(expression: Expression, inputs: Inputs, rows: int) -> Value:
    """Return what an expression gives in each of `rows` rows."""
    sample = expression.evaluate(_without_rows(inputs), 0)
    values = _mapped(partial(_values, expression, sample.values.dtype), inputs, rows)
    if sample.names:
        values = views.described(values, names=sample.names)
    may_be_missing = any(value.missing is not False for value in inputs.values())
    missing = _mapped(partial(_missing, expression), inputs, rows) if may_be_missing else False
    return sample._replace(values=values, missing=missing)


def lazy_truth(expression: Expression, inputs: Inputs, rows: int) -> Field:
    """Return whether an expression holds in each of `rows` rows."""
    return _mapped(partial(_truth, expression), inputs, rows)


def with_fields(value: Value, to_field: Callable[[Array], Field]) -> Value:
    """Turn a `Value` of arrays into one of fields."""
    missing = to_field(value.missing) if np.any(value.missing) else False
    return value._replace(values=to_field(value.values), missing=missing)


def _without_rows(inputs: Inputs) -> Inputs:
    return {
        name: value._replace(values=value.values.empty(0), missing=False)
        for name, value in inputs.items()
    }


def _mapped(function: Callable[[Inputs, int], Array], inputs: Inputs, rows: int) -> Field:
    """Return the field whose blocks are `function(the inputs' blocks, their number of rows)`."""
    none_missing = views.Constant((rows,), False, bool)
    # The row numbers give a block its length, even where the expression is a constant.
    fields: list[Field] = [views.RowNumbers(rows)]
    for value in inputs.values():
        fields += [value.values, none_missing if value.missing is False else value.missing]
    return views.Mapped(partial(_on_blocks, function, _without_rows(inputs)), *fields)


def _on_blocks(
    function: Callable[[Inputs, int], Array], templates: Inputs, rows: IndexArray, *blocks: Array
) -> Array:
    pairs = zip(templates.items(), blocks[::2], blocks[1::2], strict=True)
    inputs = {
        name: template._replace(values=values, missing=missing)
        for (name, template), values, missing in pairs
    }
    return function(inputs, len(rows))


def _values(expression: Expression, dtype: np.dtype[Any], inputs: Inputs, rows: int) -> Array:
    values: Array = expression.evaluate(inputs, rows).values
    if values.dtype == dtype:
        return values
    # Whole numbers outgrew int64 in this block, or were divided by zero.
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
    if (is_spoiled := result != values).any():
        raise DataError(
            f"{expression.option} {expression.text} gives whole numbers, but also "
            f"{values[is_spoiled][0]}, which {dtype} cannot hold. Multiply it by 1.0 for floats."
        )
    return result


def _missing(expression: Expression, inputs: Inputs, rows: int) -> Array:
    return np.asarray(expression.evaluate(inputs, rows).missing)


def _truth(expression: Expression, inputs: Inputs, rows: int) -> Array:
    return expression.evaluate(inputs, rows, single=True).truth()
