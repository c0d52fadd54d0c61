"""A file's recorded transforms, replayed on a live environment."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from offlinekit import io
from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.core.transforms import Absorbing, PictureEdit, Transform, side_by_side
from offlinekit.core.types import Array, Json, PathLike, Shape
from offlinekit.formats import canonical
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import reading
from offlinekit.training import batches
from offlinekit.training.batches import Keys

# The options of a stage that change a field in a way that no transform records.
_NOT_REPLAYED = {
    "edit": ("slice", "rot6d", "join", "rename"),
    "derive": ("attach", "compute"),
    "apply": ("made",),
}


@dataclass(frozen=True, eq=False)
class _Replay:
    """All that was done to one field. `shape` is that of a row, less any indicator column."""

    where: str
    shape: Shape
    dtype: np.dtype[Any]
    steps: list[Transform]

    @classmethod
    def of(cls, dataset: Dataset, path: str) -> Self:
        field = dataset[path]
        steps = [step for step in dataset.manifest.transforms if step.field == path]
        has_indicator = any(isinstance(step, Absorbing) for step in steps)
        shape = (field.row_shape[0] - 1,) if has_indicator else field.row_shape
        return cls(f"{dataset.name}: {path}", shape, field.dtype, steps)

    def apply(self, values: Array) -> Array:
        given = values.shape
        # Picture edits come first, and only after them have frames the shape of the file's.
        pictures = [step for step in self.steps if isinstance(step, PictureEdit)]
        try:
            for picture_edit in pictures:
                values = picture_edit.apply(values)
        except ValueError as error:
            raise DataError(
                f"{self.where} was given the shape {given}, but {error}. Give frames as they were "
                "before `edit`."
            ) from error
        self._require_rows(values, given)
        for step in self.steps[len(pictures) :]:
            values = step.apply(values)
        return values.astype(self.dtype) if self.dtype.kind == "f" else values

    def invert(self, values: Array) -> Array:
        self._require_rows(values, values.shape)
        for step in reversed(self.steps):
            values = step.invert(values)
        return values

    def _require_rows(self, values: Array, given: Shape) -> None:
        leading = values.ndim - len(self.shape)
        if leading < 0 or values.shape[leading:] != self.shape:
            raise DataError(
                f"{self.where} has rows of shape {self.shape}, but was given {given}. Give one "
                "row or a batch, with the columns that the file has."
            )


class Normalizer:
    """Does to an environment's live values what was done to a file's.

    It replays normalizations, scales, shifts, clips, picture edits and the absorbing column. Each
    method takes one value, or a batch with any leading axes. It holds no data and no open file, so
    it can be pickled beside a policy.

    Args:
        dataset: The data that the policy was trained on. `from_file` takes a path too.
        observations: The fields, groups or globs that the policy sees. Default: all but text.
        actions: The members of a group of actions that the policy gives, in the order in which
            they were joined. Default: all but text.
        scale_images: Whether the policy sees uint8 images as float32 from 0 to 1.
    """

    def __init__(
        self,
        dataset: Dataset,
        observations: Keys = None,
        actions: Keys = None,
        scale_images: bool = False,
    ) -> None:
        seen = batches.chosen_paths(dataset, "observations", observations)
        given = batches.action_paths(dataset, actions)
        self._name = dataset.name
        self._observations = {path: _Replay.of(dataset, path) for path in seen}
        self._actions = {path: _Replay.of(dataset, path) for path in given}
        self._rewards = _Replay.of(dataset, "rewards") if "rewards" in dataset else None
        self._scaled = {p for p in seen if scale_images and batches.holds_pixels(dataset[p])}

    @classmethod
    def from_file(
        cls,
        source: io.Data,
        *,
        observations: Keys = None,
        actions: Keys = None,
        scale_images: bool = False,
    ) -> Self:
        """Read what was done to the data that a policy was trained on.

        Args:
            source: A canonical file, a folder of shards, a `dice` export or a `Dataset`.
            observations: The fields, groups or globs that the policy sees. Default: all but text.
            actions: The members of a group of actions that the policy gives, in the order in
                which they were joined. Default: all but text.
            scale_images: Whether the policy sees uint8 images as float32 from 0 to 1.
        """
        if not isinstance(source, Dataset) and os.path.exists(source):
            _require_manifest(source)
        dataset = io.open(source)
        for stage, options in _not_replayed(dataset.manifest.history).items():
            log.warning(
                f"{dataset.name}: it was made with `{stage}` ({listing(options)}), which is not "
                "replayed. Give values whose names and columns are those of the file."
            )
        return cls(dataset, observations, actions, scale_images)

    def observation(self, observation: Any) -> Any:
        """Return an environment's observation in the form and dtype that the policy was given.

        Args:
            observation: An array; or for a group of observations, a dict or tuple. Members that
                the policy does not see are left out.
        """
        arrays = {}
        for path, replay in self._observations.items():
            values = replay.apply(self._member(observation, path))
            if path in self._scaled and values.dtype.kind == "f":
                raise DataError(
                    f"{replay.where} holds pixels from 0 to 255, but was given {values.dtype}. "
                    "Give them unscaled, as uint8."
                )
            arrays[path] = batches.as_observation(values, replay.shape, path in self._scaled)
        return batches.nested(arrays)["observations"]

    def action(self, action: Any) -> Any:
        """Return a policy's action in the environment's units. Integer actions are rounded.

        Args:
            action: An array. For a group of actions it may be joined or a dict, and comes back in
                the same form.
        """
        if self._is_one_array():
            return self._actions["actions"].invert(self._member(action, "actions"))[()]
        if isinstance(action, Mapping):
            parts = {path: self._member(action, path) for path in self._actions}
            return batches.nested(self._inverted(parts))["actions"]
        parts = self._inverted(self._split(action))
        return side_by_side(*parts.values(), leading=np.ndim(action) - 1)

    def split_action(self, action: ArrayLike) -> Any:
        """Return a joined action as the dict of its parts, with their values as they are.

        Args:
            action: The members of a group of actions, side by side along the last axis.
        """
        return action if self._is_one_array() else batches.nested(self._split(action))["actions"]

    def reward(self, reward: ArrayLike) -> Any:
        """Return an environment's reward on the scale of the file's.

        Args:
            reward: One number, or an array of them.
        """
        if self._rewards is None:
            raise DataError(f"{self._name}: there are no rewards, so they have no scale.")
        return self._rewards.apply(np.asarray(reward))[()]

    def _is_one_array(self) -> bool:
        if not self._actions:
            raise DataError(f"{self._name}: there are no actions, so none can be mapped back.")
        return "actions" in self._actions

    def _inverted(self, parts: Mapping[str, Array]) -> dict[str, Array]:
        return {path: self._actions[path].invert(values) for path, values in parts.items()}

    def _split(self, action: ArrayLike) -> dict[str, Array]:
        values = np.asarray(action)
        widths = [math.prod(replay.shape) for replay in self._actions.values()]
        if values.shape[-1:] != (sum(widths),):
            raise DataError(
                f"{self._name}: {listing(self._actions)} join to {sum(widths)} columns, but the "
                f"action has shape {values.shape}. Name the keys it was trained on in `actions`."
            )
        parts = np.split(values, np.cumsum(widths)[:-1], axis=-1)
        return {
            path: part.reshape(values.shape[:-1] + replay.shape)
            for (path, replay), part in zip(self._actions.items(), parts, strict=True)
        }

    def _member(self, given: Any, path: str) -> Array:
        """Find a field in nested dicts and tuples, or under one key such as `arm/position`."""
        root, *names = path.split("/")
        while names and isinstance(given, Mapping | tuple):
            members, whole_path = _by_name(given), paths.escape("/".join(names))
            if whole_path in members:
                given, names = members[whole_path], []
            elif names[0] in members:
                given, names = members[names[0]], names[1:]
            else:
                break
        if names or isinstance(given, Mapping):
            found = f"a dict of {listing(given)}" if isinstance(given, Mapping) else "no dict"
            raise DataError(
                f"{self._name}: the policy takes {path}, and in its place was given {found}. Give "
                f"the {root} under the names, and in the form, that the file has."
            )
        return np.asarray(given)


def _by_name(group: Mapping[Any, Any] | tuple[Any, ...]) -> dict[str, Any]:
    """Return a dict's or tuple's members under the names that they have as fields."""
    if isinstance(group, tuple):
        return {f"_index_{place}": member for place, member in enumerate(group)}
    return {paths.escape(key): member for key, member in group.items()}


def _not_replayed(history: Iterable[Json]) -> dict[str, list[str]]:
    """Return, by stage, the options that changed observations or actions with no record of how."""
    found: dict[str, set[str]] = {}
    for entry in _entries(history):
        for option in _NOT_REPLAYED.get(entry["stage"], ()):
            given = entry["options"].get(option, ())
            for name, value in (
                given if isinstance(given, dict) else dict.fromkeys(given, "")
            ).items():
                keeps_all = option == "slice" and value == ":"
                touched = (name, value) if option == "rename" else (name,)
                if not keeps_all and any(map(_may_cover_policy_fields, touched)):
                    found.setdefault(entry["stage"], set()).add(option)
    return {stage: sorted(options) for stage, options in found.items()}


def _may_cover_policy_fields(pattern: str) -> bool:
    return any(fnmatchcase(root, paths.root_of(pattern)) for root in ("observations", "actions"))


def _require_manifest(path: PathLike) -> None:
    """An export may hold normalized values with no record of it, and must not pass as raw."""
    name = os.fspath(path)
    with reading(name):
        is_canonical = canonical.detect(Probe(name, ReadOptions()))
    if not is_canonical:
        raise DataError(
            f"{name}: this file does not record what was done to it. For an export, give the file "
            "that it was made from. For raw data, give offlinekit.open(path)."
        )


def _entries(history: Iterable[Json]) -> Iterable[Json]:
    for entry in history:
        yield entry
        for earlier in entry.get("inputs", ()):
            yield from _entries(earlier)
