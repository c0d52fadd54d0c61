"""A file's recorded transforms, replayed on a live environment."""

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError, listing, log, suggestion
from offlinekit.base.types import IndexArray, Json, PathLike, Shape, strict_json
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits import columns as edits
from offlinekit.edits import replay
from offlinekit.edits.affine import Affine, PerSource
from offlinekit.edits.columns import Absorbing
from offlinekit.edits.edit import Arrays, Edit, Unrecorded, side_by_side, taken_apart
from offlinekit.edits.log import parse_edit
from offlinekit.fields import paths
from offlinekit.formats.registry import records_its_history
from offlinekit.storage.inputs import read_json
from offlinekit.storage.outputs import atomic_file
from offlinekit.storage.remote import is_address
from offlinekit.training import batches
from offlinekit.training.batches import Keys

_FORMAT, _FORMAT_VERSION = "offlinekit-normalizer", 1


class _Row(NamedTuple):
    """What one row of a field is like in the file."""

    shape: Shape
    dtype: str


class _Robot(NamedTuple):
    """The sources that went through the same edits: their numbers, names and labels, as text."""

    names: list[str]
    steps: tuple[Edit, ...]


class Loaded(NamedTuple):
    """What a loader adds to a dataset: more steps, and its own names for the sources."""

    steps: Sequence[Edit]
    # Per episode. For a list of datasets, the number is its dataset's place in the list.
    numbers: IndexArray
    labels: Sequence[str]


class Normalizer:
    """Does to an environment's live values what was done to a file's, and undoes it on actions.

    Each method takes one value, or a batch with any leading axes. A normalizer holds no data and no
    open file, so it can be saved or pickled beside a policy.

    Args:
        dataset: The data that the policy was trained on. `from_file` takes a path too.
        observations: The fields, groups or globs that the policy sees. Default: all but text.
        actions: The members of a group of actions that the policy gives, in the order in which
            they were joined. Default: all but text.
        scale_images: Whether the policy sees uint8 images as float32 from 0 to 1.
        raw: Take observations, and give actions, as the robot has them before any `edit`. If not,
            they have the names and columns of the file.
        loaded: What a loader, such as `Windows`, does on top of the dataset.
    """

    def __init__(
        self,
        dataset: Dataset,
        observations: Keys = None,
        actions: Keys = None,
        scale_images: bool = False,
        *,
        raw: bool = False,
        loaded: Loaded | None = None,
    ) -> None:
        loaded = loaded or Loaded((), dataset.columns["source"], ())
        then = loaded.steps
        seen = batches.chosen_paths(dataset, "observations", observations)
        used = [*seen, *batches.action_paths(dataset, actions), *dataset.paths("rewards")]
        self._name = dataset.name
        self._rows = {
            path: _Row(dataset[path].row_shape, dataset[path].dtype.name) for path in used
        }
        for path in {step.field for step in then if isinstance(step, Affine)} & {*used}:
            if self._rows[path].dtype != "float64":
                self._rows[path] = self._rows[path]._replace(dtype="float32")
        pixels = [p for p in seen if dataset[p].kind == "image" and self._rows[p].dtype == "uint8"]
        self._scaled = pixels if scale_images else []
        self._steps: tuple[Edit, ...] = (*dataset.manifest.transforms, *then)
        self._robots = _robots(dataset, loaded)
        # Sources that have normalizations of their own are told apart only by their edits.
        self._is_raw = raw or any(isinstance(step, PerSource) for step in self._steps)
        self._replays: dict[tuple[str, bool, str | None], replay.Replay] = {}

    @classmethod
    def from_file(
        cls,
        source: io.Data,
        *,
        observations: Keys = None,
        actions: Keys = None,
        scale_images: bool = False,
        raw: bool = False,
    ) -> Self:
        """Read what was done to the data that a policy was trained on.

        Args:
            source: A canonical file, a folder of shards, a `dice` export or a `Dataset`.
            observations: The fields, groups or globs that the policy sees. Default: all but text.
            actions: The members of a group of actions that the policy gives, in the order in
                which they were joined. Default: all but text.
            scale_images: Whether the policy sees uint8 images as float32 from 0 to 1.
            raw: Take observations, and give actions, as the robot has them before any `edit`. If
                not, they have the names and columns of the file.
        """
        if not isinstance(source, Dataset | str | os.PathLike):
            raise UsageError(
                f"from_file takes one path or Dataset, not {type(source).__name__}: only those "
                "record what was done to them."
            )
        # An export may hold normalized values with no record of it, and must not pass as raw.
        path = None if isinstance(source, Dataset) else os.fspath(source)
        if path and (os.path.exists(path) or is_address(path)) and not records_its_history(path):
            raise DataError(
                f"{path}: this file does not record what was done to it. For an "
                "export, give the file that it was made from. For raw data, give "
                "offlinekit.open(path)."
            )
        dataset = io.open(source)
        normalizer = cls(dataset, observations, actions, scale_images, raw=raw)
        if not normalizer._is_raw:
            normalizer._warn_of_plug_ins()
        return normalizer

    @property
    def raw(self) -> Self:
        """This normalizer, as `raw=True` makes it."""
        twin = copy(self)
        twin._is_raw = True
        return twin

    def observation(self, observation: Any, *, source: int | str | None = None) -> Any:
        """Return an environment's observation in the form and dtype that the policy was given.

        Args:
            observation: An array; or for a group of observations, a dict or tuple. Members that
                the policy does not see are left out. If it sees infos too, a dict of the whole
                step: `{"observations": ..., "infos": ...}`.
            source: The robot, where a mixture's sources were edited or normalized differently: a
                source's number or name, or a label. For a list of datasets, a place in the list.
        """
        made, arrays = self._replay("observations", source).forward(observation), {}
        for path, row in self._under["observations"].items():
            values = _as_dtype(made[path], row)
            if path in self._scaled and values.dtype.kind == "f":
                raise DataError(
                    f"{self._name}: {path} holds pixels from 0 to 255, but was given "
                    f"{values.dtype}. Give them unscaled, as uint8."
                )
            arrays[path] = batches.as_observation(values, row.shape, path in self._scaled)
        return batches.nested(arrays)["observations"]

    def action(
        self, action: Any, observation: Any = None, *, source: int | str | None = None
    ) -> Any:
        """Return a policy's action in the environment's units. Integer actions are rounded.

        With `raw`, that is the robot's own command: a dict, if its source has a group of actions.
        Otherwise a group comes back joined or as a dict, as it came.

        Args:
            action: One action, a chunk or a batch. For a group, joined or a dict.
            observation: For relative actions: what the method `observation` was given at that
                step. For a chunk, that of the step at which it was predicted.
            source: The robot, where a mixture's sources differ.
        """
        rows = self._action_rows()
        is_joined = "actions" not in rows and not isinstance(action, Mapping)
        if is_joined:
            parts = self._split(action)
        else:
            parts = {path: replay.member(self._name, action, "actions", path) for path in rows}
        for path, values in parts.items():
            replay.leading_axes(self._name, path, values, rows[path].shape)
        parts = self._replay("actions", source).backward(parts, observation)
        if len(parts) == 1 and "actions" in parts:
            return np.asarray(parts["actions"])[()]
        if is_joined and not self._is_raw:
            return side_by_side(*parts.values(), leading=np.ndim(action) - 1)
        command = batches.nested({path: np.asarray(values)[()] for path, values in parts.items()})
        return command["actions"] if list(command) == ["actions"] else command

    def split_action(self, action: ArrayLike) -> Any:
        """Return a joined action as the dict of its parts, with their values as they are.

        Args:
            action: The members of a group of actions, side by side along the last axis.
        """
        if "actions" in self._action_rows():
            return action
        return batches.nested(self._split(action))["actions"]

    def reward(self, reward: ArrayLike, *, source: int | str | None = None) -> Any:
        """Return an environment's reward on the scale of the file's.

        Args:
            reward: One number, or an array of them.
            source: The robot, where a mixture's sources differ.
        """
        if "rewards" not in self._rows:
            raise DataError(f"{self._name}: there are no rewards, so they have no scale.")
        made = self._replay("rewards", source).forward(reward, "rewards")
        return _as_dtype(made["rewards"], self._rows["rewards"])[()]

    def save(self, path: PathLike) -> None:
        """Write it as one small JSON file, which `load` reads without the dataset.

        Args:
            path: The file.
        """
        with atomic_file(path) as temporary:
            temporary.write_text(json.dumps(self.__getstate__(), allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a normalizer that `save` wrote.

        Args:
            path: The JSON file.
        """
        stored, name, normalizer = read_json(path), os.fspath(path), cls.__new__(cls)
        try:
            if stored["format"] != _FORMAT:
                raise ValueError(stored["format"])
            if stored["format_version"] > _FORMAT_VERSION:
                raise DataError(f"{name}: a later release saved it. Upgrade offlinekit to read it.")
            normalizer.__setstate__(stored | {"name": name})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{name}: this is not a whole normalizer. Write one with Normalizer.save."
            ) from error
        return normalizer

    def __getstate__(self) -> Json:
        stored: Json = strict_json(
            {
                "format": _FORMAT,
                "format_version": _FORMAT_VERSION,
                "name": os.path.basename(self._name),
                "raw": self._is_raw,
                "fields": [{"path": path, **row._asdict()} for path, row in self._rows.items()],
                "scaled_images": self._scaled,
                "transforms": self._steps,
                "edits": [{"sources": names, "steps": steps} for names, steps in self._robots],
            }
        )
        return stored

    def __setstate__(self, stored: Json) -> None:
        def steps(entries: list[Json]) -> tuple[Edit, ...]:
            return tuple(map(parse_edit, entries))

        stored = _from_first_release(stored) if "_observations" in stored else stored
        self._name, self._is_raw = stored["name"], stored["raw"]
        self._rows = {f["path"]: _Row(tuple(f["shape"]), f["dtype"]) for f in stored["fields"]}
        self._scaled, self._steps = stored["scaled_images"], steps(stored["transforms"])
        self._robots = [_Robot(each["sources"], steps(each["steps"])) for each in stored["edits"]]
        self._replays = {}

    def _warn_of_plug_ins(self) -> None:
        """What a plug-in's stage changed shows in the edits, and not in the history."""
        used = self._under["observations"] | self._under["actions"]
        faults = (
            step.fault
            for robot in self._robots
            for step in robot.steps
            if isinstance(step, Unrecorded) and step.field in used
        )
        for fault in dict.fromkeys(faults):
            log.warning(f"{self._name}: {fault}, which is not replayed. Do that yourself.")

    @cached_property
    def _under(self) -> dict[str, dict[str, _Row]]:
        """The fields under each root."""
        return {
            root: {path: row for path, row in self._rows.items() if paths.is_under(path, root)}
            for root in ("observations", "actions", "rewards")
        }

    def _action_rows(self) -> dict[str, _Row]:
        if rows := self._under["actions"]:
            return rows
        raise DataError(f"{self._name}: there are no actions, so none can be mapped back.")

    def _split(self, action: ArrayLike) -> Arrays:
        values, rows = np.asarray(action), self._action_rows()
        shapes = [row.shape for row in rows.values()]
        if values.shape[-1:] != (width := sum(map(math.prod, shapes)),):
            raise DataError(
                f"{self._name}: {listing(rows)} join to {width} columns, but the action has shape "
                f"{values.shape}. Name the keys it was trained on in `actions`."
            )
        return dict(zip(rows, taken_apart(values, shapes), strict=True))

    def _replay(self, root: str, source: int | str | None) -> replay.Replay:
        """Return the steps that make the fields under `root`. They are worked out once."""
        key = root, self._is_raw, None if source is None else str(source)
        if key not in self._replays:
            robots = self._robots_called(key[-1])
            lists = [robot.steps for robot in robots] if self._is_raw else [self._steps]
            wanted = {path: row.shape for path, row in self._under[root].items()}
            first, *others = (replay.Replay.of(self._name, steps, {**wanted}) for steps in lists)
            if any(other != first for other in others):
                choices = listing(" or ".join(robot.names[:3]) for robot in robots)
                raise UsageError(
                    f"{self._name}: the {root} of its sources were edited or normalized "
                    f"differently. Say which is meant, with source=: {choices}."
                )
            if root == "actions" and any(_cuts_actions(step) for step in first.steps):
                log.warning(
                    f"{self._name}: `edit` sliced some columns off the actions, so the policy does "
                    "not give them. They are NaN in the command: fill them in."
                )
            self._replays[key] = first
        return self._replays[key]

    def _robots_called(self, name: str | None) -> list[_Robot]:
        robots = [robot for robot in self._robots if name is None or name in robot.names]
        if not robots:
            known = suggestion(str(name), (each for robot in self._robots for each in robot.names))
            raise UsageError(f"{self._name}: there is no source {name!r}. {known}")
        return robots


def _cuts_actions(step: Edit) -> bool:
    return isinstance(step, edits.Slice) and step.is_lossy and paths.is_under(step.field, "actions")


def _as_dtype(values: Any, row: _Row) -> Any:
    """Floats get the precision of the file's. Integers, such as pixels, stay as they came."""
    return np.asarray(values, row.dtype if np.dtype(row.dtype).kind == "f" else None)


def _robots(dataset: Dataset, loaded: Loaded) -> list[_Robot]:
    """Group the sources that have episodes by their edits."""
    sources, numbers = dataset.columns["source"].tolist(), loaded.numbers.tolist()
    blank = [""] * dataset.episodes
    labels = loaded.labels or blank, dataset.columns.get("label", blank)
    robots: dict[tuple[int, ...], _Robot] = {}
    for place, number, *texts in dict.fromkeys(zip(sources, numbers, *labels, strict=True)):
        source = dataset.manifest.sources[place]
        new = _Robot([], (*source.edits, *loaded.steps))
        robot = robots.setdefault(tuple(map(id, source.edits)), new)
        robot.names.extend(filter(None, (str(number), source.name, *texts)))
    return [robot._replace(names=list(dict.fromkeys(robot.names))) for robot in robots.values()]


# A normalizer that version 0.1.0 pickled names its transforms by the module that had them then.
sys.modules["offlinekit.core.transforms"] = sys.modules[Affine.__module__]


class Replay:
    """What a normalizer that version 0.1.0 pickled holds for each field."""

    shape: Shape
    dtype: np.dtype[Any]
    steps: list[Affine]


def _from_first_release(state: Json) -> Json:
    """Return the stored form of a normalizer that version 0.1.0 pickled."""
    fields: dict[str, Replay] = state["_observations"] | state["_actions"]
    fields |= {"rewards": state["_rewards"]} if state["_rewards"] else {}
    shapes = {path: field.shape for path, field in fields.items()}
    steps: list[Edit] = [Affine(**vars(step)) for field in fields.values() for step in field.steps]
    if state["_absorbed"]:
        steps.append(Absorbing("indicator"))
        shapes["observations"] = (shapes["observations"][0] + 1,)
    return {
        "name": state["_name"],
        "raw": False,
        "fields": [{"path": p, "shape": shapes[p], "dtype": fields[p].dtype.name} for p in fields],
        "scaled_images": sorted(state["_scaled"]),
        "transforms": strict_json(steps),
        "edits": [{"sources": [], "steps": strict_json([Unrecorded("", "version 0.1.0")])}],
    }
