"""What a Minari dataset says of itself: metadata.json, or before 0.5 the root attributes.

Minari has one nested space for all observations, where we have one for each field.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, Array, Json, Shape
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import source_metadata
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, spaces
from offlinekit.fields.dtypes import as_text, held
from offlinekit.fields.field import Field
from offlinekit.formats.export import used_sources
from offlinekit.formats.minari.layout import ABSENT, DESCRIBED, tuple_member
from offlinekit.storage.inputs import parse_json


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


SPACE_KEYS = {"observations": "observation_space", "actions": "action_space"}
SCORE_KEYS = ("ref_min_score", "ref_max_score")
# These describe the files, not the data, so they would be wrong for any copy.
_STORAGE_KEYS = ("total_episodes", "total_steps", "dataset_size", "data_format", "jpeg_encoding")
_ELSEWHERE_KEYS = (*SPACE_KEYS.values(), *SCORE_KEYS, "minari_version", ABSENT, DESCRIBED)
_NOT_METADATA = (*_STORAGE_KEYS, *_ELSEWHERE_KEYS)
_MEANING_KEYS = ("kind", "names", "units", "timing")
# Ends the name of a value that is no array, and so is held as JSON text.
JSON_ENDING = ".json"


@dataclass(frozen=True)
class Description:
    """The keys and values, and how messages refer to their file."""

    values: Json
    where: str

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        return as_text(value) if isinstance(value, str) else None

    def nested(self, key: str) -> Any:
        """Return a value that Minari stores as a string of JSON."""
        value = self.values.get(key)
        return parse_json(value, f"{self.where}: {key}") if isinstance(value, str) else value

    @property
    def total_episodes(self) -> int | None:
        return _count(self.values.get("total_episodes"))

    @property
    def absent(self) -> tuple[str, ...]:
        """The members that an export filled with stand-ins."""
        listed = self.values.get(ABSENT)
        return tuple(m for m in ("actions", "rewards") if isinstance(listed, list) and m in listed)

    def of_field(self, path: str) -> Json:
        """Return the kind, column names, units and timing that an export of 0.1.0 noted."""
        match self.values.get(DESCRIBED):
            case {"fields": dict(fields)} if isinstance(fields.get(path), dict):
                return {key: value for key, value in fields[path].items() if key in _MEANING_KEYS}
        return {}

    def declared(self, component: Callable[[str], str]) -> dict[str, Declared]:
        """Return what the spaces say of each field. `component` names a Dict's member."""
        fields: dict[str, Declared] = {}
        for group, key in SPACE_KEYS.items():
            try:
                space = self.nested(key)
                if space is not None:
                    fields.update(declared_fields(space, group, component))
            except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
                raise DataError(
                    f"{self.where}: {key} is not a space as Minari writes them ({error!r}). "
                    "Correct it, or download the dataset again."
                ) from error
        return fields

    def source(self, name: str, size: int, storage: str) -> Source:
        spec: Any = None
        with suppress(DataError):  # 0.4 may hold the text "None".
            spec = self.nested("env_spec")
        spec = spec if isinstance(spec, dict) else {}
        details = {key: self.text(key) for key in ("dataset_id", "minari_version")}
        described = self.values.get(DESCRIBED)
        fps = _finite(described.get("fps")) if isinstance(described, dict) else None
        return Source(
            name,
            "minari",
            size,
            env_id=as_text(spec["id"]) if isinstance(spec.get("id"), str) else None,
            step_limit=_count(spec.get("max_episode_steps")),
            ref_min_score=_finite(self.values.get("ref_min_score")),
            ref_max_score=_finite(self.values.get("ref_max_score")),
            fps=fps if fps and fps > 0 else None,
            details={"storage": storage} | {key: text for key, text in details.items() if text},
        )

    def metadata(self) -> dict[str, Array]:
        """Return the keys that have no other place, as `minari/<key>`."""
        arrays = {}
        for key, value in sorted(self.values.items()):
            if key not in _NOT_METADATA and value is not None:
                name, array = f"minari/{paths.escape(as_text(key))}", as_array(value)
                if array is None or key.endswith(JSON_ENDING):
                    name, array = name + JSON_ENDING, held(json.dumps(value))
                arrays[name] = array
        return arrays


def carried_values(dataset: Dataset) -> tuple[Json, list[str]]:
    """Return the keys of metadata.json on which all sources agree, and the metadata left over."""
    used = used_sources(dataset)
    agreed, *others = (_stated_values(dataset, index) for index in used)
    for other in others:
        for key in list(agreed):
            # As text, so that NaN equals NaN.
            if key not in other or json.dumps(other[key]) != json.dumps(agreed[key]):
                del agreed[key]
    carried = [f"minari/{paths.escape(key)}" for key in (*agreed, "dataset_id")]
    lost = []
    for index in used:
        for name in source_metadata(dataset, index):
            if name.removesuffix(JSON_ENDING) not in carried and name not in lost:
                lost.append(name)
    return agreed, lost


def _stated_values(dataset: Dataset, index: int) -> Json:
    """Return the keys of metadata.json that one source brought."""
    values = {}
    for name, array in source_metadata(dataset, index).items():
        group, _, key = name.partition("/")
        if group != "minari" or key in _NOT_METADATA or array.dtype.kind == "S":
            continue
        value = array.tolist()
        if key.endswith(JSON_ENDING):
            value = parse_json(array.item(), f"{dataset.name}: {name}")
        values[paths.unescape(key.removesuffix(JSON_ENDING))] = value
    for key in ("author", "author_email"):
        if isinstance(values.get(key), str):  # As before 0.5. Now it would be split into letters.
            values[key] = [values[key]]
    for key in ("env_spec", "eval_env_spec"):
        if values.get(key) == "None":
            del values[key]
    values |= _specs_at_limit(values, dataset.manifest.sources[index].step_limit)
    if dataset.manifest.rewards_are_original:
        scores = {key: getattr(dataset.manifest.sources[index], key) for key in SCORE_KEYS}
        values |= {key: score for key, score in scores.items() if score is not None}
    return values


def _specs_at_limit(values: Json, limit: int | None) -> Json:
    """Return the specs to replace, if `resample` has changed how many steps an episode may have.

    The environment itself still runs at the old rate, so the one for evaluation keeps its limit.
    """
    with suppress(LookupError, TypeError, ValueError):
        spec = json.loads(values["env_spec"])
        if limit and spec["max_episode_steps"] != limit:
            return {
                "env_spec": json.dumps(spec | {"max_episode_steps": limit}),
                "eval_env_spec": values.get("eval_env_spec", values["env_spec"]),
            }
    return {}


def as_array(value: Any) -> Array | None:
    """Return a JSON value as an array, if one can hold it unchanged."""
    with suppress(ValueError):
        array = held(value)
        if array.tolist() == value or (array.dtype.kind == "f" and np.isnan(array).any()):
            return array
    return None


def _count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None


def _finite(value: Any) -> float | None:
    with suppress(TypeError, OverflowError):
        if math.isfinite(value):
            return float(value)
    return None
