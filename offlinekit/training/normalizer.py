"""Evaluation: a dataset's edits replayed on a live environment, and D4RL's normalized score."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from offlinekit import io
from offlinekit.base.messages import DataError, UsageError, listing, suggestion
from offlinekit.base.types import IndexArray, Json, PathLike, Shape, strict_json
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits import replay
from offlinekit.edits.affine import Affine, PerSource, Undo
from offlinekit.edits.columns import Cast
from offlinekit.edits.edit import Arrays, Edit, side_by_side, taken_apart
from offlinekit.edits.log import parse_edit
from offlinekit.fields import paths, spaces
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import column_count
from offlinekit.fields.nesting import nest
from offlinekit.formats.registry import has_manifest
from offlinekit.storage.inputs import read_json
from offlinekit.storage.outputs import atomic_file
from offlinekit.storage.remote import is_address
from offlinekit.training import batches
from offlinekit.training.batches import Keys
from offlinekit.training.upgrade import Replay as Replay  # The oldest pickles look for it here.
from offlinekit.training.upgrade import upgraded

_FORMAT, _FORMAT_VERSION = "offlinekit-normalizer", 2
_RAW = "raw=True (or `normalizer.raw`)"
_EDITED = "raw=False (or `normalizer.edited`)"


class _Row(NamedTuple):
    """What one row of a field is like in a batch."""

    shape: Shape
    dtype: str
    # Of actions: what is stated of their columns, in its stored form.
    columns: Json | None = None


class _Robot(NamedTuple):
    """Sources that have one rate and went through the same edits."""

    # Their numbers, names and labels, as text.
    names: list[str]
    steps: tuple[Edit, ...]
    fps: float | None


class Loaded(NamedTuple):
    """What a loader knows beside its dataset."""

    # What is done to values that have the edited names and columns. None if sources differ in it.
    transforms: Sequence[Edit] | None
    # Per episode: the loader's own names for its source. In a list, the number is the place in it.
    numbers: IndexArray
    labels: Sequence[str]
    # What its batches have in place of every other dtype of floats.
    dtype: str | None = None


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
        raw: True to take observations, and give actions, as the robot has them before any `edit`.
            False for the names and columns of the file. Needed only where the two differ.
        loaded: What a loader, such as `Windows`, knows beside the dataset.
    """

    def __init__(
        self,
        dataset: Dataset,
        observations: Keys = None,
        actions: Keys = None,
        scale_images: bool = False,
        *,
        raw: bool | None = None,
        loaded: Loaded | None = None,
    ) -> None:
        loaded = loaded or Loaded(dataset.manifest.transforms, dataset.columns["source"], ())
        self._name, self._raw = dataset.name, raw
        self._rows: dict[str, _Row] = {}
        self._scaled: list[str] = []
        for path in batches.chosen_paths(dataset, "observations", observations):
            self._rows[path] = _row_of(dataset[path])
            if scale_images and batches.holds_pixels(dataset[path]):
                self._scaled.append(path)
        for path in batches.action_paths(dataset, actions):
            self._rows[path] = _row_of(dataset[path])._replace(columns=_columns_of(dataset[path]))
        for path in dataset.paths("rewards"):
            self._rows[path] = _row_of(dataset[path])
        self._transforms: Sequence[Edit] = (
            (PerSource(""),) if loaded.transforms is None else loaded.transforms
        )
        self._robots, self._dtype = _robots(dataset, loaded), loaded.dtype
        self._of_returns = _edits_of_returns(dataset)
        self._fill: float | None = None
        self._replays: dict[tuple[str, bool | None, str | None], replay.Replay] = {}
        if raw is None and self._is_per_source:
            self._raw = True

    @classmethod
    def from_file(
        cls,
        source: io.Data,
        *,
        observations: Keys = None,
        actions: Keys = None,
        scale_images: bool = False,
        raw: bool | None = None,
    ) -> Self:
        """Read what was done to the data that a policy was trained on.

        Args:
            source: A canonical file, a folder of shards, an export or a `Dataset`.
            observations: The fields, groups or globs that the policy sees. Default: all but text.
            actions: The members of a group of actions that the policy gives, in the order in
                which they were joined. Default: all but text.
            scale_images: Whether the policy sees uint8 images as float32 from 0 to 1.
            raw: True to take observations, and give actions, as the robot has them before any
                `edit`. False for the names and columns of the file. Needed only where they differ.
        """
        if not isinstance(source, Dataset | str | os.PathLike):
            raise UsageError(
                f"from_file takes one path or Dataset, not {type(source).__name__}: only those "
                "record what was done to them."
            )
        # An export may hold normalized values with no record of it, and must not pass as raw.
        path = None if isinstance(source, Dataset) else os.fspath(source)
        if path and (os.path.exists(path) or is_address(path)) and not has_manifest(path):
            raise DataError(
                f"{path}: this file does not record what was done to it. For an "
                "export, give the file that it was made from. For raw data, give "
                "offlinekit.open(path)."
            )
        return cls(io.open(source), observations, actions, scale_images, raw=raw)

    @property
    def raw(self) -> Self:
        """This normalizer, as `raw=True` makes it."""
        twin = copy(self)
        twin._raw = True
        return twin

    @property
    def edited(self) -> Self:
        """This normalizer, as `raw=False` makes it."""
        twin = copy(self)
        twin._raw = False
        return twin

    @property
    def fps(self) -> float | None:
        """The steps per second at which the policy was trained, if all sources state the same."""
        rates = {robot.fps for robot in self._robots}
        return rates.pop() if len(rates) == 1 else None

    @property
    def action_columns(self) -> dict[str, Json]:
        """For each field of the policy's actions: `names`, `units`, `forms`, `low` and `high`.

        Each lists the columns, and is None where the data does not state it.
        """
        return {path: row.columns or {} for path, row in self._under["actions"].items()}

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
        return batches.with_floats_as(self._dtype, nest(arrays)["observations"])

    def action(
        self,
        action: Any,
        observation: Any = None,
        *,
        source: int | str | None = None,
        fill: float | None = None,
    ) -> Any:
        """Return a policy's action in the environment's units. Integer actions are rounded.

        With `raw`, that is the robot's own command: a dict, if its source has a group of actions.
        Otherwise a group comes back joined or as a dict, as it came. NaN and infinity are refused.

        Args:
            action: One action, a chunk or a batch. For a group, joined or a dict.
            observation: For relative actions: what the method `observation` was given at that
                step. For a chunk, that of the step at which it was predicted.
            source: The robot, where a mixture's sources differ.
            fill: What a raw command has in the columns that `edit` sliced off.
        """
        rows = self._action_rows()
        is_joined = "actions" not in rows and not isinstance(action, Mapping)
        if is_joined:
            parts = self._split(action)
        else:
            parts = {path: replay.member(self._name, action, "actions", path) for path in rows}
        for path, values in parts.items():
            replay.leading_axes(self._name, path, values, rows[path].shape)
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise DataError(
                    f"{self._name}: the policy's {path} hold NaN or infinity, which is no command. "
                    "Check what it was given, and whether its training diverged."
                )
        steps = self._replay("actions", source)
        parts = steps.backward(parts, observation, self._fill if fill is None else fill)
        if list(parts) == ["actions"]:
            return np.asarray(parts["actions"])[()]
        if is_joined and not self._raw:
            return side_by_side(*parts.values(), leading=np.ndim(action) - 1)
        command = nest({path: np.asarray(values)[()] for path, values in parts.items()})
        return command["actions"] if list(command) == ["actions"] else command

    def split_action(self, action: ArrayLike) -> Any:
        """Return a joined action as the dict of its parts, with their values as they are.

        Args:
            action: The members of a group of actions, side by side along the last axis.
        """
        if "actions" in self._action_rows():
            return action
        return nest(self._split(action))["actions"]

    def reward(self, reward: ArrayLike, *, source: int | str | None = None) -> Any:
        """Return an environment's reward on the scale of the file's.

        Args:
            reward: One number, or an array of them.
            source: The robot, where a mixture's sources differ.
        """
        if "rewards" not in self._rows:
            raise DataError(f"{self._name}: there are no rewards, so they have no scale.")
        made = self._replay("rewards", source).forward(reward, "rewards")
        values = _as_dtype(made["rewards"], self._rows["rewards"])
        return batches.with_floats_as(self._dtype, values)[()]

    def target_return(self, value: ArrayLike, *, source: int | str | None = None) -> Any:
        """Return a sum of an environment's rewards on the scale of the data's `returns_to_go`.

        Args:
            value: The return that a policy is to aim for, or what is left of it.
            source: The robot, where a mixture's sources differ.
        """
        scales = self._replay("rewards", source).steps
        if self._of_returns is None or not all(map(_holds_for_sums, scales)):
            raise DataError(
                f"{self._name}: its returns_to_go are no multiple of the environment's returns, or "
                "are not known to be: rewards were shifted or clipped, or were changed apart from "
                "them. Only scale the rewards, and then derive returns_to_go."
            )
        result = np.asarray(value, np.float64)
        for step in (*scales, *self._of_returns):
            if isinstance(step, Affine | Undo):
                result = step.apply(result)
        return result.reshape(np.shape(value))[()]

    def policy_action(
        self, command: Any, observation: Any = None, *, source: int | str | None = None
    ) -> Any:
        """Undo `action`: return what an environment was sent as a batch's `actions` would have it.

        Args:
            command: One action in the environment's units, or a batch.
            observation: For relative actions: the observation that it was chosen by.
            source: The robot, where a mixture's sources differ.
        """
        rows, steps = self._action_rows(), self._replay("actions", source)
        if "actions" not in steps.inputs and not isinstance(command, Mapping):
            command = self.split_action(command)
        step = {"observations": observation, "actions": command}
        arrays = {}
        for path in steps.inputs:
            root = paths.root_of(path)
            arrays[path] = replay.member(self._name, step.get(root, observation), root, path)
        made = steps.run(arrays)
        parts = [_as_dtype(made[path], row) for path, row in rows.items()]
        result = parts[0]
        if "actions" not in rows:
            leading = parts[0].ndim - len(next(iter(rows.values())).shape)
            result = side_by_side(*parts, leading=leading)
        return batches.with_floats_as(self._dtype, result)[()]

    def save(self, path: PathLike) -> None:
        """Write it as one small JSON file, which `load` reads without the dataset.

        Args:
            path: The file.
        """
        with atomic_file(path, (), "a normalizer", _is_normalizer) as temporary:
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
        fields = []
        for path, row in self._rows.items():
            fields.append({"path": path, "shape": row.shape, "dtype": row.dtype})
            fields[-1] |= row.columns or {}
        stored: Json = strict_json(
            {
                "format": _FORMAT,
                "format_version": _FORMAT_VERSION,
                "name": os.path.basename(self._name),
                "raw": self._raw,
                "fields": fields,
                "scaled_images": self._scaled,
                "dtype": self._dtype,
                "returns_to_go": self._of_returns,
                "transforms": self._transforms,
                "edits": [
                    {"sources": robot.names, "fps": robot.fps, "steps": robot.steps}
                    for robot in self._robots
                ],
            }
        )
        return stored if self._fill is None else stored | {"fills_with_nan": True}

    def __setstate__(self, stored: Json) -> None:
        stored = upgraded(stored)
        self._name, self._raw, self._scaled = stored["name"], stored["raw"], stored["scaled_images"]
        self._rows = {}
        for entry in stored["fields"]:
            columns = dict(entry)
            path, shape, dtype = columns.pop("path"), columns.pop("shape"), columns.pop("dtype")
            self._rows[path] = _Row(tuple(shape), dtype, columns)
        self._transforms = tuple(map(parse_edit, stored["transforms"]))
        self._robots = []
        for entry in stored["edits"]:
            steps = tuple(map(parse_edit, entry["steps"]))
            self._robots.append(_Robot(entry["sources"], steps, entry.get("fps")))
        self._dtype, self._of_returns = stored.get("dtype"), None
        if stored.get("returns_to_go") is not None:
            self._of_returns = list(map(parse_edit, stored["returns_to_go"]))
        self._fill = math.nan if stored.get("fills_with_nan") else None
        self._replays = {}

    @property
    def _is_per_source(self) -> bool:
        """Whether the sources have normalizations of their own, which only their logs hold."""
        return any(isinstance(step, PerSource) for step in self._transforms)

    @cached_property
    def _under(self) -> dict[str, dict[str, _Row]]:
        """The fields under each root."""
        under: dict[str, dict[str, _Row]] = {"observations": {}, "actions": {}, "rewards": {}}
        for path, row in self._rows.items():
            under[paths.root_of(path)][path] = row
        return under

    def _action_rows(self) -> dict[str, _Row]:
        if not self._under["actions"]:
            raise DataError(f"{self._name}: there are no actions, so none can be mapped back.")
        return self._under["actions"]

    def _split(self, action: ArrayLike) -> Arrays:
        values, rows = np.asarray(action), self._action_rows()
        shapes = [row.shape for row in rows.values()]
        width = sum(map(math.prod, shapes))
        if values.shape[-1:] != (width,):
            raise DataError(
                f"{self._name}: {listing(rows)} join to {width} columns, but the action has shape "
                f"{values.shape}. Name the keys it was trained on in `actions`."
            )
        return dict(zip(rows, taken_apart(values, shapes), strict=True))

    def _replay(self, root: str, source: int | str | None) -> replay.Replay:
        """Return the steps that make the fields under `root`. They are worked out once."""
        name = None if source is None else str(source)
        key = root, self._raw, name
        if key not in self._replays:
            self._replays[key] = self._new_replay(root, self._robots_called(name))
        return self._replays[key]

    def _new_replay(self, root: str, robots: list[_Robot]) -> replay.Replay:
        def replay_of(steps: Sequence[Edit]) -> replay.Replay:
            wanted = {path: row.shape for path, row in self._under[root].items()}
            return replay.Replay.of(self._name, steps, {**wanted})

        edited = replay_of(self._transforms)
        if self._raw is False:
            if self._is_per_source:
                raise UsageError(
                    f"{self._name}: each source has a normalization of its own, which is of its "
                    f"own columns. Give values as that source has them, with {_RAW}."
                )
            return edited
        first, *others = (replay_of(robot.steps) for robot in robots)
        for each in (first, *others):
            if each.fault:
                raise DataError(
                    f"{self._name}: {each.fault}, which cannot be replayed. Make the file again "
                    f"with `edit` alone; or give values as the file has them, with {_EDITED}."
                )
            if self._raw is None and each.moves != edited.moves:
                kinds = dict.fromkeys(step.type for step in each.moves)
                raise UsageError(
                    f"{self._name}: its {root} were edited ({listing(kinds)}), so they have two "
                    f"forms. For the robot's own, use {_RAW}. For the names and columns of the "
                    f"file, use {_EDITED}."
                )
        if any(other != first for other in others):
            choices = listing(" or ".join(robot.names[:3]) for robot in robots)
            raise UsageError(
                f"{self._name}: the {root} of its sources were edited or normalized "
                f"differently. Say which is meant, with source=: {choices}."
            )
        return first

    def _robots_called(self, name: str | None) -> list[_Robot]:
        if name is None:
            return self._robots
        robots = [robot for robot in self._robots if name in robot.names]
        if not robots:
            known = chain.from_iterable(robot.names for robot in self._robots)
            raise UsageError(
                f"{self._name}: there is no source {name!r}. {suggestion(name, known)}"
            )
        return robots


def _is_normalizer(path: PathLike) -> bool:
    stored = read_json(path)
    return isinstance(stored, dict) and stored.get("format") == _FORMAT


def _row_of(field: Field) -> _Row:
    return _Row(field.row_shape, field.dtype.name)


def _columns_of(field: Field) -> Json:
    """Return what a deployment needs to know of a field of actions."""
    meaning = field.description
    low = high = None
    if meaning.space is not None:
        low, high = spaces.bounds(meaning.space, field.row_shape)
    units = None
    if meaning.units is not None:
        units = [meaning.unit_of(column) for column in range(column_count(field.row_shape))]
    forms = meaning.forms and [str(form) for form in meaning.forms]
    stored: Json = strict_json(
        {"names": meaning.names, "units": units, "forms": forms, "low": low, "high": high}
    )
    return stored


def _edits_of_returns(dataset: Dataset) -> Sequence[Edit] | None:
    """Return what `returns_to_go` had done to it besides following the rewards, if known."""
    if "returns_to_go" not in dataset:
        return []
    follows = dataset["returns_to_go"].description.origin.source == "rewards"
    if not (follows or dataset.manifest.rewards_are_original):
        return None
    if dataset.manifest.is_per_source("returns_to_go"):
        return None
    return dataset.manifest.affines("returns_to_go")


def _holds_for_sums(step: Edit) -> bool:
    if isinstance(step, Undo):
        step = step.undone
    if isinstance(step, Affine):
        return not step.offset.any() and step.clip is None
    return isinstance(step, Cast)


def _as_dtype(values: Any, row: _Row) -> Any:
    """Floats get the precision of the file's. Integers, such as pixels, stay as they came."""
    return np.asarray(values, row.dtype if np.dtype(row.dtype).kind == "f" else None)


def _robots(dataset: Dataset, loaded: Loaded) -> list[_Robot]:
    """Group the sources that have episodes by their edits and their rate."""
    sources, numbers = dataset.columns["source"].tolist(), loaded.numbers.tolist()
    blank = [""] * dataset.episodes
    labels = loaded.labels or blank, dataset.columns.get("label", blank)
    robots: dict[object, _Robot] = {}
    for place, number, *texts in dict.fromkeys(zip(sources, numbers, *labels, strict=True)):
        source = dataset.manifest.sources[place]
        key = tuple(map(id, source.edits)), source.fps
        robot = robots.setdefault(key, _Robot([], source.edits, source.fps))
        robot.names.extend(filter(None, (str(number), source.name, *texts)))
    return [robot._replace(names=list(dict.fromkeys(robot.names))) for robot in robots.values()]


def normalized_score(source: io.Data, returns: ArrayLike) -> Any:
    """Return `100 * (returns - random) / (expert - random)`, by the file's reference scores.

    Args:
        source: A dataset whose sources record reference scores, as D4RL's do.
        returns: One return or an array of them, in the environment's own rewards.
    """
    dataset = io.open(source)
    references = {
        (each.ref_min_score, each.ref_max_score): each.name
        for each in dataset.manifest.sources
        if each.ref_min_score is not None and each.ref_max_score is not None
    }
    if len(references) > 1:
        raise DataError(
            f"{dataset.name}: its sources {listing(references.values())} have different reference "
            "scores. Give the one whose task is evaluated."
        )
    low, high = next(iter(references), (0.0, 0.0))
    if not high > low:
        raise DataError(
            f"{dataset.name}: it records no reference scores. They come with D4RL's datasets, "
            "under their own file names or ids, and with Minari's where the metadata has them."
        )
    scores = 100 * (np.asarray(returns, np.float64) - low) / (high - low)
    return scores if scores.ndim else float(scores)
