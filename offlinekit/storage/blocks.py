"""Splits a set of arrays into pieces of bounded size, in an order that reads each source once."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import TypeAlias

from offlinekit.base import runner
from offlinekit.base.types import Array
from offlinekit.fields.field import Field, walk
from offlinekit.storage.hdf5.fields import GzipField

# (name of the array, start, stop)
Span: TypeAlias = tuple[str, int, int]

PIECE_BYTES = 6 << 20
# Decoding makes a piece of images slow however small it is, and several are held at once.
_PIECE_BYTES_WITH_IMAGES = 1 << 20
_NARROW_ROW_BYTES = 16 << 10
# With more arrays in one piece, each would be read in stretches too short to pay for the call.
_MOST_ARRAYS = 24


def pieces_of(
    arrays: Mapping[str, Field],
    multiples: Mapping[str, int] | None = None,
    most_bytes: int | None = None,
) -> list[list[Span]]:
    """Return the pieces: lists of spans that together cover every array, each array's in order.

    A piece takes the same stretch, such as the second tenth, of all the arrays that are not images,
    so an episode is opened once for them all. Each image array has pieces of its own, sorted in
    among the others by how far through the dataset they start. Hundreds of arrays that are stored
    apart take turns, each with a longer stretch.

    Args:
        multiples: By name, a number of rows, such as a chunk's, at whose multiples spans start.
        most_bytes: The size of a piece, where that is to be less than usual.
    """
    images = {name: field for name, field in arrays.items() if field.kind == "image"}
    others = {name: field for name, field in arrays.items() if field.kind != "image"}
    piece_bytes = PIECE_BYTES
    if images:
        piece_bytes = min(piece_bytes, _PIECE_BYTES_WITH_IMAGES)
    if most_bytes:
        piece_bytes = min(piece_bytes, most_bytes)

    groups = [others] + [{name: field} for name, field in images.items()]
    placed = []
    for group in groups:
        pieces = _cut_together(group, multiples or {}, piece_bytes)
        for index, piece in enumerate(pieces):
            how_far = index / len(pieces)
            placed.append((how_far, piece))
    placed.sort(key=lambda entry: entry[0])
    return [piece for _, piece in placed if piece]


def _cut_together(
    arrays: Mapping[str, Field], multiples: Mapping[str, int], piece_bytes: int
) -> list[list[Span]]:
    """Cut each array into the same number of stretches, of about `piece_bytes` in all."""
    size = sum(len(field) * field.row_bytes for field in arrays.values())
    count = math.ceil(size / piece_bytes)
    if count == 0:
        return []
    turns = min(count, math.ceil(len(arrays) / _MOST_ARRAYS))
    count = turns * math.ceil(count / turns)
    pieces: list[list[Span]] = [[] for _ in range(count)]
    for place, (name, field) in enumerate(arrays.items()):
        rows, multiple = len(field), multiples.get(name, 1)
        every = 1
        if multiple == 1 and _is_free_of_order(field):
            every = 1 if field.holds_gil else turns
            multiple = _stored_multiple(field, most=2 * every * rows // count)
        even_starts = [rows * index // count for index in range(0, count, every)]
        starts = [start - start % multiple for start in even_starts]
        for number, (start, stop) in enumerate(pairwise([*starts, rows])):
            if stop > start:
                pieces[number * every + place % every].append((name, start, stop))
    return pieces


def _is_free_of_order(field: Field) -> bool:
    """Whether it may be cut as suits its source, being narrow rows of numbers.

    The order in which others are written shows in the output's bytes, which must not depend on how
    the input is stored.
    """
    return field.is_numeric and field.kind != "image" and field.row_bytes <= _NARROW_ROW_BYTES


def _stored_multiple(field: Field, most: int) -> int:
    """Return the rows in a chunk of the gzip array that a field is read from, if it is one.

    A span that ends inside a chunk has it inflated by two threads, and copied once more.
    """
    for part in walk(field):
        if isinstance(part, GzipField):
            return part.chunk[0] if part.chunk[0] <= most else 1
    return 1


def read_whole(fields: Mapping[str, Field]) -> dict[str, Array]:
    """Read fields into memory, in threads."""
    arrays = {path: field.empty(len(field)) for path, field in fields.items()}

    def fill(piece: list[Span]) -> None:
        for path, start, stop in piece:
            arrays[path][start:stop] = fields[path].read(start, stop)

    list(runner.in_threads(fill, pieces_of(fields), "Loading"))
    return arrays
