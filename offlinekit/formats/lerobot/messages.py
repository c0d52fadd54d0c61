"""Features of the type `language`: a list of messages in each row, which a field holds as JSON."""

import json
from typing import Any

import numpy as np

from offlinekit.base.types import TEXT, Array, FloatArray

# The messages under this key hold from their own `timestamp` on, and stand in every row.
PERSISTENT = "language_persistent"


def as_texts(column: Any) -> Array:
    rows = (json.dumps(messages or [], ensure_ascii=False) for messages in column.to_pylist())
    return np.fromiter(rows, TEXT, len(column))


def as_column(key: str, texts: Array, seconds_cut: FloatArray) -> Any:
    """Return an Arrow column. `seconds_cut` is how much earlier each row now is in its episode."""
    import pyarrow as pa

    rows = [json.loads(text) for text in texts]
    members = [(name, pa.string()) for name in ("role", "content", "style")]
    if key == PERSISTENT:
        members.append(("timestamp", pa.float32()))
        for messages, seconds in zip(rows, seconds_cut.tolist(), strict=True):
            for message in messages:
                message["timestamp"] -= seconds
    members += [("camera", pa.string()), ("tool_calls", pa.list_(pa.string()))]
    return pa.array(rows, pa.list_(pa.struct(members)))
