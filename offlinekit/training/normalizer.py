"""A file's recorded transforms, replayed on a live environment."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from offlinekit import io
from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.core.transforms import Affine, absorbing_style, affines
from offlinekit.core.types import Array, Json, PathLike, Shape
from offlinekit.formats import canonical
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import reading
from offlinekit.training import batches
from offlinekit.training.batches import Keys


@dataclass(frozen=True, eq=False)
class Replay:
    """What was done to one field. `shape` is that of a row, less any indicator column."""

    where: str
    shape: Shape
    dtype: np.dtype[Any]
    steps: list[Affine]

    def leading(self, values: Array) -> Shape:
        """Return the axes that come before a row's own: none, for a single value."""
        count = values.ndim - len(self.shape)
        if count < 0 or values.shape[count:] != self.shape:
            raise DataError(
                f"{self.where} has rows of shape {self.shape}, but was given {values.shape}. Give "
                "one row or a batch, with the columns that the file has."
            )
        return values.shape[:count]

    def apply(self, values: Array) -> Array:
        self.leading(values)
        for step in self.steps:
            values = step.apply(values)
        return values.astype(self.dtype) if self.dtype.kind == "f" else values

    def invert(self, values: Array) -> Array:
        self.leading(values)
        for step in reversed(self.steps):
            values = step.invert(values)
        return values


class Normalizer:
    """Does to live values what was done to a file's. Make one with `from_file`.

    Each method takes one value or a batch with any leading axes. It holds no data and no open file,
    so it can be pickled beside a policy.
    """

    def __init__(
        self, dataset: Dataset, observations: Keys, actions: Keys, scale_images: bool
    ) -> None:
        self._name = dataset.name
        self._absorbed = absorbing_style(dataset.manifest) is not None

        def replay(path: str) -> Replay:
            field, steps = dataset[path], affines(dataset.manifest, path)
            has_indicator = self._absorbed and path == "observations"
            shape = (field.row_shape[0] - 1,) if has_indicator else field.row_shape
            return Replay(f"{dataset.name}: {path}", shape, field.dtype, steps)

        chosen = batches.chosen_paths(dataset, "observations", observations)
        self._observations = {path: replay(path) for path in chosen}
        self._actions = {path: replay(path) for path in batches.action_paths(dataset, actions)}
        self._rewards = replay("rewards") if "rewards" in dataset else None
        self._scaled = {p for p in chosen if scale_images and batches.holds_pixels(dataset[p])}

    @classmethod
    def from_file(
        cls,
        source: io.Data,
        *,
        observations: Keys = None,
        actions: Keys = None,
        scale_images: bool = False,
    ) -> Self:
        """Read the transforms of a canonical file or a `Dataset`. Options are as in `Windows`."""
        if not isinstance(source, Dataset) and os.path.exists(source):
            _require_canonical(source)
        dataset = io.open(source)
        if moves := sorted(_column_moves(dataset.manifest.history)):
            log.warning(
                f"{dataset.name}: it was made with `edit` ({listing(moves)}), which is not "
                "replayed. Give values whose names and columns are those of the file."
            )
        return cls(dataset, observations, actions, scale_images)

    def observation(self, observation: Any) -> Any:
        """Return an environment's observation as the policy saw such in training.

        For grouped observations, give a dict or tuple; members that the file lacks are left out.
        """
        arrays = {}
        for path, replay in self._observations.items():
            values = replay.apply(self._member(observation, path))
            if path in self._scaled and values.dtype.kind == "f":
                raise DataError(
                    f"{replay.where} holds pixels from 0 to 255, but was given {values.dtype}. "
                    "Give them unscaled, as uint8."
                )
            if self._absorbed:
                values = np.concatenate([values, np.zeros_like(values[..., :1])], axis=-1)
            arrays[path] = batches.as_observation(values, replay.shape, path in self._scaled)
        return batches.nested(arrays)["observations"]

    def action(self, action: Any) -> Any:
        """Return a policy's action in the environment's units: joined or a dict, as it came."""
        if self._is_flat():
            return self._actions["actions"].invert(self._member(action, "actions"))[()]
        if isinstance(action, Mapping):
            parts = {p: r.invert(self._member(action, p)) for p, r in self._actions.items()}
            return batches.nested(parts)["actions"]
        parts = {p: self._actions[p].invert(part) for p, part in self._split(action).items()}
        return batches.joined(list(parts.values()), np.shape(action)[:-1])

    def split_action(self, action: ArrayLike) -> Any:
        """Return a joined action as the dict of its parts, with their values as they are."""
        return action if self._is_flat() else batches.nested(self._split(action))["actions"]

    def reward(self, reward: ArrayLike) -> Any:
        """Return an environment's reward on the scale of the file's."""
        if self._rewards is None:
            raise DataError(f"{self._name}: there are no rewards, so they have no scale.")
        return self._rewards.apply(np.asarray(reward))[()]

    def _is_flat(self) -> bool:
        if not self._actions:
            raise DataError(f"{self._name}: there are no actions, so none can be mapped back.")
        return "actions" in self._actions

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
        """Find a field in nested dicts and tuples, or under a key such as `arm/position`."""
        root, *names = path.split("/")
        while names and isinstance(given, Mapping | tuple):
            members = _by_name(given)
            taken = len(names) if paths.escape("/".join(names)) in members else 1
            name = names[0] if taken == 1 else paths.escape("/".join(names))
            if name not in members:
                break
            given, names = members[name], names[taken:]
        if names or isinstance(given, Mapping):
            found = f"a dict of {listing(given)}" if isinstance(given, Mapping) else "no dict"
            raise DataError(
                f"{self._name}: the policy takes {path}, and in its place was given {found}. Give "
                f"the {root} under the names, and in the form, that the file has."
            )
        return np.asarray(given)


def _by_name(group: Mapping[Any, Any] | tuple[Any, ...]) -> dict[str, Any]:
    if isinstance(group, tuple):
        return {f"_index_{place}": member for place, member in enumerate(group)}
    return {paths.escape(key): member for key, member in group.items()}


def _column_moves(history: Iterable[Json]) -> set[str]:
    moves: set[str] = set()
    for entry in history:
        if entry["stage"] == "edit":
            moves |= entry["options"].keys() & {"slice", "join", "rot6d", "rename"}
        moves = moves.union(*map(_column_moves, entry.get("inputs", ())))
    return moves


def _require_canonical(path: PathLike) -> None:
    """An export may hold normalized values with no record of it, and must not pass as raw."""
    name = os.fspath(path)
    with reading(name):
        is_canonical = canonical.detect(Probe(name, ReadOptions()))
    if not is_canonical:
        raise DataError(
            f"{name}: this is not a canonical file, so it does not record what was done to it. For "
            "an export (dice included), give the file that it was made from. For raw data, give "
            "offlinekit.open(path)."
        )
