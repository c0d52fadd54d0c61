"""Running a list of recorded steps on live values: forwards for observations, back for actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing
from offlinekit.base.types import Array, Shape
from offlinekit.edits.affine import Affine, Undo
from offlinekit.edits.columns import Absorbing, Cast, Relative, Slice
from offlinekit.edits.edit import Arrays, Edit, Shapes, Unrecorded
from offlinekit.edits.pictures import PictureEdit
from offlinekit.fields import paths

# These leave each field under its name, and each column where it is and what it is.
_IN_PLACE = (Affine, Undo, Cast, PictureEdit, Absorbing)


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
            if step.concerns(wanted):
                kept.append(step)
                wanted = step.needs(wanted)
        return cls(name, tuple(reversed(kept)), wanted)

    @property
    def fault(self) -> str | None:
        """What keeps these steps from being run, if anything does."""
        return next((step.fault for step in self.steps if isinstance(step, Unrecorded)), None)

    @property
    def moves(self) -> list[Edit]:
        """The steps that rename fields, move columns or change what a column stands for."""
        return [step for step in self.steps if not isinstance(step, _IN_PLACE)]

    def forward(self, given: Any, root: str = "observations") -> Arrays:
        """Run the steps on what an environment gave as its `root`, or on a dict of a whole step."""
        return self.run({path: member(self.name, given, root, path) for path in self.inputs})

    def run(self, arrays: Arrays) -> Arrays:
        """Run the steps on an array for each of `inputs`."""
        leading = [leading_axes(self.name, p, arrays[p], shape) for p, shape in self.inputs.items()]
        try:
            for step in self.steps:
                arrays = step.forward(arrays, leading[0] if leading else ())
        except ValueError as error:
            raise self._misfit(error) from error
        return arrays

    def backward(self, arrays: Arrays, observation: Any, fill: float | None = None) -> Arrays:
        """Undo the steps.

        Args:
            observation: What the steps that subtracted a state find it in.
            fill: What columns that were sliced off are to hold. Without it they are refused.
        """
        # Whether NaN may stand for such columns.
        are_cut = False
        for place in reversed(range(len(self.steps))):
            step = self.steps[place]
            if not step.concerns(arrays):
                continue
            are_cut = are_cut or (isinstance(step, Slice) and step.is_lossy)
            if isinstance(step, Relative):
                state = self._state(step, self.steps[:place], observation)
                arrays = arrays | {step.field: self._absolute(step, arrays[step.field], state)}
                continue
            try:
                arrays = step.backward(arrays)
            except ValueError as error:
                raise self._misfit(error) from error
        return {path: self._whole(path, each, are_cut, fill) for path, each in arrays.items()}

    def _whole(self, path: str, command: Array, is_cut: bool, fill: float | None) -> Array:
        """Return a command with no NaN in it, unless that is what `fill` asks for."""
        if command.dtype.kind != "f" or not np.isnan(command).any():
            return command
        if not is_cut:
            raise DataError(
                f"{self.name}: the command for {path} would hold NaN. Check the observation for "
                "NaN, and the policy's action for a rotation that is all zeros."
            )
        if fill is None:
            raise UsageError(
                f"{self.name}: `edit` sliced columns off {path}, so the policy does not give the "
                "robot's whole command. Say what they are to hold, as in action(..., fill=0)."
            )
        return np.where(np.isnan(command), command.dtype.type(fill), command)

    def _state(self, step: Relative, earlier: Sequence[Edit], observation: Any) -> Array:
        """Return the state as it was when `step` subtracted it."""
        if observation is None:
            state, needed = step.state, "the observation"
            if step.state == step.field:
                state, needed = "the action before", '{"actions": the last command}'
            raise UsageError(
                f"{self.name}: {step.field} is relative to {state}. Give {needed} as the second "
                "argument of `action`."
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
        whole = paths.escape("/".join(names))
        if whole in members:
            return members[whole], []
        if names[0] not in members:
            break
        given, names = members[names[0]], names[1:]
    return given, names
