"""Minari's nested spaces, to and from the space of each field (see `core.spaces`)."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.types import TEXT, Json, Shape
from offlinekit.fields import spaces
from offlinekit.fields.field import Field
from offlinekit.formats.minari.layout import tuple_member


class Declared(NamedTuple):
    """What a dataset says of one field."""

    row_shape: Shape
    space: Json


def declared_fields(
    space: Json, path: str, component: Callable[[str], str]
) -> Iterator[tuple[str, Declared]]:
    """Yield the leaves of a Minari space by path. `component` names a Dict's member."""
    match space["type"]:
        case "Dict":
            for key, member in space["subspaces"].items():
                yield from declared_fields(member, f"{path}/{component(key)}", component)
        case "Tuple":
            for index, member in enumerate(space["subspaces"]):
                yield from declared_fields(member, f"{path}/{tuple_member(index)}", component)
        case "Box":
            shape = tuple(map(int, space["shape"]))
            yield path, Declared(shape, spaces.box(*(_bound(space, e) for e in ("low", "high"))))
        case "Discrete":
            ours = {"type": "Discrete", "n": int(space["n"]), "start": int(space.get("start", 0))}
            yield path, Declared((), ours)
        case "MultiDiscrete":
            nvec = np.array(space["nvec"], np.int64)
            start = np.broadcast_to(np.array(space.get("start", 0), np.int64), nvec.shape)
            ours = {"type": "MultiDiscrete", "nvec": nvec.tolist(), "start": start.tolist()}
            yield path, Declared(nvec.shape, ours)
        case "MultiBinary":
            shape = tuple(map(int, np.atleast_1d(space["n"])))
            yield path, Declared(shape, {"type": "MultiBinary"})
        case "Text":
            lengths = {name: int(space[name]) for name in ("min_length", "max_length")}
            yield path, Declared((), {"type": "Text", **lengths, "charset": str(space["charset"])})


def _bound(space: Json, end: str) -> Any:
    values = np.array(space[end])
    if values.dtype.kind not in "biuf" or values.shape not in ((), tuple(space["shape"])):
        raise ValueError(f"{end} is not numbers of shape {space['shape']}")
    return values


def nested_space(group: str, fields: Mapping[str, Field], known: Mapping[str, Json]) -> Json:
    """Return Minari's space for the fields at or under `group`."""
    if group in fields:
        return _leaf_space(fields[group], known.get(group, {}))
    below = (path.removeprefix(f"{group}/") for path in fields if path.startswith(f"{group}/"))
    names = dict.fromkeys(path.partition("/")[0] for path in below)
    members = {name: nested_space(f"{group}/{name}", fields, known) for name in names}
    indexed = [tuple_member(index) for index in range(len(members))]
    if members.keys() == set(indexed):
        return {"type": "Tuple", "subspaces": [members[name] for name in indexed]}
    return {"type": "Dict", "subspaces": members}


def _leaf_space(field: Field, space: Json) -> Json:
    """Return the known space if the field still suits it, and otherwise a Box or Text that does."""
    shape, is_integer = field.row_shape, field.dtype.kind in "iu"
    match space:
        case {"type": "Text"} if field.dtype == TEXT:
            return space
        case _ if field.dtype == TEXT:
            return _text_space(field)
        case {"type": "Discrete"} if is_integer and not shape:
            return {**space, "dtype": "int64"}
        case {"type": "MultiDiscrete"} if is_integer and shape:
            return {**space, "dtype": field.dtype.name}
        case {"type": "MultiBinary"} if shape:
            return {"type": "MultiBinary", "n": shape[0] if len(shape) == 1 else list(shape)}
    low, high = (_typed(bound, field.dtype) for bound in _box_bounds(space, field))
    return {"type": "Box", "dtype": field.dtype.name, "shape": shape, "low": low, "high": high}


def _box_bounds(space: Json, field: Field) -> list[Any]:
    if space.get("type") == "Box" and field.dtype.kind in "iu":
        stated = [np.array(space[end]) for end in ("low", "high")]
        if all(bound.dtype.kind in "iu" for bound in stated):  # Floats would round the largest.
            return [np.broadcast_to(bound, field.row_shape) for bound in stated]
    return list(spaces.bounds(space, field.row_shape))


def _typed(bound: Any, dtype: np.dtype[Any]) -> Any:
    """Return a bound as nested lists of values that `dtype` can hold."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bound.astype(dtype).tolist()
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    clipped = np.clip(bound.astype(object), least, most)
    return np.array(clipped, object).astype(dtype).tolist()


def _text_space(field: Field) -> Json:
    characters: set[str] = set()
    lengths: set[int] = set()
    for block in field.blocks():
        texts = set(block.tolist())
        characters.update(*texts)
        lengths.update(map(len, texts))
    return {
        "type": "Text",
        "min_length": min(lengths),
        "max_length": max(lengths),
        "charset": "".join(sorted(characters)),
    }
