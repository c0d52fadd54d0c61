"""Running a list of recorded steps on live values: forwards for observations, back for actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing
from offlinekit.base.types import Array, Shape
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Arrays, Edit, Shapes, Unrecorded
from offlinekit.fields import paths


@dataclass(frozen=True)
class Replay:
    """The steps that make some fields, and the fields that they start from."""

    # How messages refer to the file.
    name: str
    steps: tuple[Edit, ...]
    inputs: Shapes

    @classmethod
    def of(cls, name: str, steps: Sequence[Edit], wanted: Shapes) -> Self:
        """Keep those of `steps` that the `wanted` fields depend on."""
        kept = []
        for step in reversed(steps):
            if not step.concerns(wanted):
                continue
            if isinstance(step, Unrecorded):
                raise DataError(
                    f"{name}: {step.fault}, which cannot be replayed. Make the file again with "
                    "`edit` alone; or leave out raw=True, and give values as the file has them."
                )
            kept.append(step)
            wanted = step.needs(wanted)
        return cls(name, tuple(reversed(kept)), wanted)

    def forward(self, given: Any, root: str = "observations") -> Arrays:
        """Run the steps on what an environment gave as its `root`, or on a dict of a whole step."""
        arrays = {path: member(self.name, given, root, path) for path in self.inputs}
        leading = [leading_axes(self.name, p, arrays[p], shape) for p, shape in self.inputs.items()]
        try:
            for step in self.steps:
                arrays = step.forward(arrays, leading[0] if leading else ())
        except ValueError as error:
            raise self._misfit(error) from error
        return arrays

    def backward(self, arrays: Arrays, observation: Any) -> Arrays:
        """Undo the steps. Those that subtracted a state find it by way of `observation`."""
        for place in reversed(range(len(self.steps))):
            step = self.steps[place]
            if not step.concerns(arrays):
                continue
            if isinstance(step, Relative):
                state = self._state(step, self.steps[:place], observation)
                arrays = arrays | {step.field: self._absolute(step, arrays[step.field], state)}
                continue
            try:
                arrays = step.backward(arrays)
            except ValueError as error:
                raise self._misfit(error) from error
        return arrays

    def _state(self, step: Relative, earlier: Sequence[Edit], observation: Any) -> Array:
        """Return the state as it was when `step` subtracted it."""
        if observation is None:
            is_previous = step.state == step.field
            needed = '{"actions": the last command}' if is_previous else "the observation"
            raise UsageError(
                f"{self.name}: {step.field} is relative to "
                f"{'the action before' if is_previous else step.state}. Give {needed} as the "
                "second argument of `action`."
            )
        replay = self.of(self.name, earlier, {step.state: step.state_shape})
        return replay.forward(observation)[step.state]

    def _absolute(self, step: Relative, actions: Array, state: Array) -> Array:
        """Add the state to one action, a chunk, or a batch of either."""
        leading = state.shape[: state.ndim - len(step.state_shape)]
        # Where a chunk shares a state, one for each action is most likely a window's observations.
        if leading == actions.shape[:-1] and (step.per_step or leading[-1:] in ((), (1,))):
            return step.add(actions, state)
        if leading == actions.shape[:-2] and not step.per_step:
            return step.add(actions, np.expand_dims(state, len(leading)))
        if leading == actions.shape[:-2] and step.state == step.field:
            deltas = np.moveaxis(actions, -2, 0)
            _, *chunk = accumulate(deltas, lambda last, each: step.add(each, last), initial=state)
            return np.stack(chunk, axis=-2)
        rule = (
            "Each is relative to the state at its own step, so give one state for each."
            if step.per_step
            else "Give one for each chunk: that at the window's own step, with no axis for time. "
            "For a batch of single actions, give actions[:, None]."
        )
        raise DataError(
            f"{self.name}: actions of shape {actions.shape} came with {step.state} of shape "
            f"{state.shape}. {rule}"
        )

    def _misfit(self, error: ValueError) -> DataError:
        return DataError(
            f"{self.name}: its edits cannot be run on these values ({error}). Give fields that "
            "are joined the same leading axes."
        )


def leading_axes(name: str, path: str, values: Array, sides: tuple[int | None, ...]) -> Shape:
    """Return the axes before those of a row, having checked these. None is any length."""
    count = values.ndim - len(sides)
    found = values.shape[count:]
    if found == sides:
        return values.shape[:count]
    if count < 0 or any(side not in (None, each) for side, each in zip(sides, found, strict=True)):
        raise DataError(
            f"{name}: {path} has rows of shape {str(sides).replace('None', 'any')}, but was given "
            f"{values.shape}. Give one row or a batch, with those columns."
        )
    return values.shape[:count]


def member(name: str, given: Any, root: str, path: str) -> Array:
    """Find a field in what an environment gave as its `root`, or in a dict of a whole step."""
    if path == root and isinstance(given, np.ndarray):
        return np.asarray(given)
    names = path.split("/")
    found, rest = _descend(given, names[1:]) if names[0] == root else (given, names)
    if rest or isinstance(found, Mapping):
        in_step, unfound = _descend(given, names)
        if len(unfound) < len(names):
            found, rest = in_step, unfound
    if rest or isinstance(found, Mapping):
        seen = f"a dict of {listing(found)}" if isinstance(found, Mapping) else "no dict"
        advice = (
            f"Give the {root} under the names, and in the form, that the file has."
            if names[0] == root
            else f'Give a dict of the whole step, as in {{"{root}": ..., "{names[0]}": ...}}.'
        )
        raise DataError(
            f"{name}: the policy takes {path}, and in its place was given {seen}. {advice}"
        )
    return np.asarray(found)


def _descend(given: Any, names: list[str]) -> tuple[Any, list[str]]:
    """Follow names into dicts and tuples, or take one key such as `arm/position` for them all.

    Returns how far that led, and the names that are left.
    """
    while names and isinstance(given, Mapping | tuple):
        if isinstance(given, tuple):
            members = {f"_index_{place}": each for place, each in enumerate(given)}
        else:
            members = {paths.escape(key): each for key, each in given.items()}
        if (whole := paths.escape("/".join(names))) in members:
            return members[whole], []
        if names[0] not in members:
            break
        given, names = members[names[0]], names[1:]
    return given, names
