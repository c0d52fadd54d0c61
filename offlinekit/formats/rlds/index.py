"""One pass over a shard, which tests its CRCs and notes where each feature of each episode lies.

Every later read goes straight to one feature, so a shard is parsed once however many it has.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array
from offlinekit.formats.rlds import records
from offlinekit.formats.rlds.features import Feature
from offlinekit.storage.inputs import InputFile, reading

LANGUAGE_KEYS = (
    "steps/language_instruction",
    "steps/observation/natural_language_instruction",
    "steps/natural_language_instruction",
)
_AGAIN = "Copy or download the shard again."


class Record(NamedTuple):
    """A sound episode."""

    # Where its Example starts in the shard.
    offset: int
    rows: int
    # (features, 2): the start and stop of each one's list, within the Example.
    spans: Array
    # Whether its instruction differs from step to step.
    language_varies: bool

    def stored(self, file: InputFile, number: int, most: int | None = None) -> bytes:
        """Read the list of one feature, or its first bytes."""
        start, stop = self.spans[number].tolist()
        data = bytearray(min(stop - start, most or stop))
        file.read_into(memoryview(data), self.offset + start)
        return bytes(data)


def index_shard(
    features: Sequence[Feature], file: InputFile, declared: int, wanted: int | None
) -> list[Record | str]:
    """Return each of the first `wanted` records, or what is wrong with it.

    Where the framing breaks, one last fault stands for all the rest of the shard.
    """
    found: list[Record | str] = []
    try:
        for offset, example in _examples(file):
            try:
                found.append(_record(features, offset, example))
            except (IndexError, KeyError, ValueError) as error:
                found.append(f"does not fit features.json: {error}. {_AGAIN}")
            if len(found) == wanted:
                return found
        if len(found) < declared:
            raise EOFError("the shard ends there")
    except EOFError as error:
        found.append(
            f"cannot be read, nor can any later one of its {declared:,}: {error}. {_AGAIN}"
        )
    except DataError as error:
        found.append(f"cannot be read: {error.message.removeprefix(file.name).lstrip(': ')}")
    return found


def _examples(file: InputFile) -> Iterator[tuple[int, bytes | None]]:
    """Yield each record's offset and content, which is None if its CRC fails."""
    with reading(file.name):
        stream = file.path.open("rb")
    with stream:
        for header in iter(partial(stream.read, records.HEADER_BYTES), b""):
            if len(header) < records.HEADER_BYTES:
                raise EOFError("the shard is cut short")
            (size,), offset = struct.unpack("<Q", header[:8]), stream.tell()
            if records.checksum(header[:8]) != header[8:] or size > records.MOST_RECORD_BYTES:
                raise EOFError("its header is damaged")
            if offset + size + records.FOOTER_BYTES > file.size:
                raise EOFError("the shard is cut short")
            example = stream.read(size)
            is_sound = stream.read(records.FOOTER_BYTES) == records.checksum(example)
            yield offset, example if is_sound else None


def _record(features: Sequence[Feature], offset: int, example: bytes | None) -> Record | str:
    if example is None:
        return f"is damaged: its CRC fails. {_AGAIN}"
    lists = {key: (kind, start, stop) for key, kind, start, stop in records.lists_in(example)}
    spans, rows, varies = [], {}, False
    for feature in features:
        if not feature.is_readable:
            spans.append((0, 0))
            continue
        # An optional feature may be left out, and an empty list may have no kind.
        kind, start, stop = lists.get(feature.stored_key, (feature.list_kind, 0, 0))
        if kind != feature.list_kind:
            raise ValueError(f"{feature.key} is stored as another type")
        spans.append((start, stop))
        if feature.is_per_step and stop > start and 0 not in feature.shape:
            items = [span for _, *span in records.fields_in(example, start, stop)]
            rows[feature.key] = _rows(feature, example, items)
            if feature.key in LANGUAGE_KEYS:
                varies |= len({example[low:high] for low, high in items}) > 1
    counts = set(rows.values())
    if len(counts) > 1:
        (first, count), *_ = rows.items()
        other = next(key for key in rows if rows[key] != count)
        raise ValueError(f"it has {count:g} steps of {first} and {rows[other]:g} of {other}")
    return Record(offset, int(max(counts, default=0)), np.array(spans, np.uint32), varies)


def _rows(feature: Feature, example: bytes, items: list[list[int]]) -> float:
    """Count the steps in a list, given the start and stop of each of its items."""
    if feature.is_image or feature.encoding in ("bytes", "zlib"):
        return len(items) / feature.shape[0] if feature.is_ragged else len(items)
    if feature.list_kind == records.BYTES:
        values = len(items)
    elif feature.list_kind == records.FLOATS:
        values = sum(stop - start for start, stop in items) // 4
    else:  # Each varint has just one byte under 0x80, its last.
        packed = (np.frombuffer(example, np.uint8, stop - start, start) for start, stop in items)
        values = sum(int(np.count_nonzero(part < 0x80)) for part in packed)
    return values / math.prod(feature.shape)
