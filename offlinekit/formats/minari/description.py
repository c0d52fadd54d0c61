"""What a Minari dataset says of itself: metadata.json, or before 0.5 the root attributes."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import source_metadata
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text, held
from offlinekit.formats.minari.layout import ABSENT, DESCRIBED
from offlinekit.formats.minari.spaces import Declared, declared_fields
from offlinekit.storage.inputs import parse_json

SPACE_KEYS = {"observations": "observation_space", "actions": "action_space"}
SCORE_KEYS = ("ref_min_score", "ref_max_score")
# These describe the files, not the data, so they would be wrong for any copy.
_STORAGE_KEYS = ("total_episodes", "total_steps", "dataset_size", "data_format", "jpeg_encoding")
_ELSEWHERE_KEYS = (*SPACE_KEYS.values(), *SCORE_KEYS, "minari_version", ABSENT, DESCRIBED)
_NOT_METADATA = (*_STORAGE_KEYS, *_ELSEWHERE_KEYS)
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
        """Return the kind, column names, units and timing that an export noted for a field."""
        match self.values.get(DESCRIBED):
            case {"fields": dict(fields)} if isinstance(stated := fields.get(path), dict):
                return {k: stated[k] for k in ("kind", "names", "units", "timing") if k in stated}
        return {}

    def declared(self, component: Callable[[str], str]) -> dict[str, Declared]:
        """Return what the spaces say of each field. `component` names a Dict's member."""
        fields: dict[str, Declared] = {}
        for group, key in SPACE_KEYS.items():
            try:
                if (space := self.nested(key)) is not None:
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
    used = np.unique(dataset.columns["source"]).tolist()
    stated = [_stated_values(dataset, index) for index in used]
    agreed = {
        key: value
        for key, value in stated[0].items()
        if all(key in other and json.dumps(other[key]) == json.dumps(value) for other in stated)
    }
    carried = [f"minari/{paths.escape(key)}" for key in (*agreed, "dataset_id")]
    lost = dict.fromkeys(
        name
        for index in used
        for name in source_metadata(dataset, index)
        if name.removesuffix(JSON_ENDING) not in carried
    )
    return agreed, list(lost)


def _stated_values(dataset: Dataset, index: int) -> Json:
    """Return the keys of metadata.json that one source brought."""
    values = {}
    for name, array in source_metadata(dataset, index).items():
        group, _, key = name.partition("/")
        if group == "minari" and key not in _NOT_METADATA and array.dtype.kind != "S":
            is_json = key.endswith(JSON_ENDING)
            value = (
                parse_json(array.item(), f"{dataset.name}: {name}") if is_json else array.tolist()
            )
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
