"""Arrow columns as NumPy arrays."""

from typing import Any

import numpy as np

from offlinekit.core.types import Array


def regular_numbers(column: Any) -> Array | None:
    """Return a column of numbers, or of nested lists of them, as one array.

    None if it holds anything else, if a value is missing, or if its lists differ in length.
    """
    import pyarrow as pa

    shape = [len(column)]
    while isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if column.null_count or len(sizes := np.unique(column.value_lengths())) != 1:
            return None
        shape.append(int(sizes[0]))
        column = column.flatten()
    is_number = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if column.null_count or not any(test(column.type) for test in is_number):
        return None
    values: Array = column.to_numpy(zero_copy_only=False, writable=True)
    return values.reshape(shape)
