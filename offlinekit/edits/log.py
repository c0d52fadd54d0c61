"""The edit log: all that was done to a source's raw fields, in order. It is never rewritten.

It leads from what the source's robot reports and takes to what a file holds. `standing` reads off
it the transforms that describe each field as it now is: after a slice, for example, a normalization
has the numbers of the columns that are left.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self, TypeAlias

import numpy as np

from offlinekit.base.types import Array, Json, Shape
from offlinekit.edits.affine import Affine, PerSource, Undo, joint_affine, parse_affine
from offlinekit.edits.columns import (
    Absorbing,
    Cast,
    Fill,
    Join,
    Pad,
    Relative,
    Rename,
    Reshaping,
    Rotate,
    Slice,
)
from offlinekit.edits.edit import Arrays, Edit, Transform, Unrecorded
from offlinekit.edits.pictures import Crop, Flip, PictureEdit, Resize, SwapRedBlue

# Each field's normalizations, scales, clips and edits of pictures, in order.
Standing: TypeAlias = defaultdict[str, list[Transform]]


@dataclass(frozen=True)
class Restated(Edit):
    """Changes no value: from here on, a field counts as having had these transforms.

    It is how the logs of a mixture's sources come to agree. Zeros that fill in for a field count as
    normalized, if the real values beside them are.
    """

    type = "restated"

    transforms: tuple[Transform, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return ()

    def forward(self, arrays: Arrays, leading: Shape) -> Arrays:
        return arrays

    def backward(self, arrays: Arrays) -> Arrays:
        return arrays

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        transforms = [parse_transform(each) for each in stored["transforms"]]
        return super().from_json(stored | {"transforms": transforms})


_TRANSFORMS: dict[str, type[Transform]] = {
    kind.type: kind for kind in (Affine, Absorbing, PerSource, Crop, Flip, SwapRedBlue, Resize)
}
_OTHERS: dict[str, type[Edit]] = {
    kind.type: kind
    for kind in (Slice, Rotate, Pad, Cast, Join, Rename, Fill, Relative, Undo, Unrecorded, Restated)
}


def parse_transform(stored: Json) -> Transform:
    """Return one of a manifest's `transforms`, or raise ValueError."""
    try:
        kind = _TRANSFORMS[stored["type"]]
        return parse_affine(stored) if kind is Affine else kind.from_json(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"a transform is incomplete or unknown: {stored!s:.80}") from error


def parse_edit(stored: Json) -> Edit:
    """Return an edit of a stored log. One from a later release cannot be replayed."""
    if stored["type"] in _TRANSFORMS:
        return parse_transform(stored)
    if stored["type"] in _OTHERS:
        return _OTHERS[stored["type"]].from_json(stored)
    return Unrecorded("", f"a later release of offlinekit ({stored['type']})")


def standing(log: Iterable[Edit]) -> Standing:
    """Return the transforms of each field as it is at the end of a log. Absorbing is not one."""
    chains: Standing = defaultdict(list)
    for edit in log:
        match edit:
            case Affine() | PictureEdit():
                chains[edit.field].append(edit)
            case Undo() if chains[edit.field][-1:] == [edit.undone]:
                chains[edit.field].pop()
            case Undo():
                chains[edit.field].append(edit.undone.inverse())
            case Reshaping():
                chains[edit.field] = _moved(chains[edit.field], edit.shape, edit.old_columns)
            case Relative() if edit.width:
                kept = [None if i in edit.columns else i for i in range(edit.width)]
                chains[edit.field] = _moved(chains[edit.field], (edit.width,), kept)
            case Join():
                parts = [chains[path] for path in edit.parts]
                for path in edit.parts:
                    chains.pop(path, None)
                chains[edit.field] = _joint(edit, parts)
            case Rename():
                moving = [chains.pop(old, []) for old in edit.old]
                for new, chain in zip(edit.new, moving, strict=True):
                    chains[new] = [_renamed(step, new) for step in chain]
            case Fill() | Unrecorded():
                chains.pop(edit.field, None)
            case Restated():
                chains[edit.field] = list(edit.transforms)
    return chains


def own_standing(log: Iterable[Edit]) -> Standing:
    """As `standing`, but with a source's own transforms where a mixture has `PerSource`."""
    return standing(edit for edit in log if not _marks_per_source(edit))


def _marks_per_source(edit: Edit) -> bool:
    return isinstance(edit, Restated) and PerSource(edit.field) in edit.transforms


def _renamed(step: Transform, path: str) -> Transform:
    return replace(step, field=path)


def _moved(chain: list[Transform], shape: Shape, columns: Sequence[int | None]) -> list[Transform]:
    """Rewrite a field's transforms for its new columns: each an old one, or None if it is new."""
    is_new = np.array([column is None for column in columns])
    old = [column or 0 for column in columns]

    def move(numbers: Array, unchanged: float) -> Array:
        if numbers.ndim == 0 and not is_new.any():
            return numbers
        return np.where(is_new, unchanged, np.broadcast_to(numbers, shape or (1,))[..., old])

    # The rows are no longer whole frames.
    kept = [step for step in chain if not isinstance(step, PictureEdit)]
    return [step.of_columns(move) if isinstance(step, Affine) else step for step in kept]


def _joint(join: Join, parts: list[list[Transform]]) -> list[Transform]:
    """The first transforms of all the parts become one, then their second ones, and so on."""
    affines = []
    for chain in parts:
        if any(isinstance(step, PerSource) for step in chain):
            return [PerSource(join.field)]
        affines.append([step for step in chain if isinstance(step, Affine)])
    return [joint_affine(join.field, steps, join.shapes) for steps in zip_longest(*affines)]


def leaves_as_recorded(log: Iterable[Edit], path: str) -> bool:
    """Whether a field is on its source's scale: all that was done to it has been undone."""
    done: list[Edit] = []
    for edit in log:
        if path not in edit.outputs or isinstance(edit, Cast):
            continue
        if isinstance(edit, Undo) and done[-1:] == [edit.undone] and edit.undone.clip is None:
            done.pop()
        else:
            done.append(edit)
    return not done


def misfits(steps: Sequence[Transform], row_shapes: Mapping[str, Shape]) -> Iterator[int]:
    """Yield the number of each transform that does not fit the fields of a file."""
    real = dict(row_shapes)
    if any(isinstance(step, Absorbing) for step in steps) and real.get("observations"):
        *others, columns = real["observations"]
        real["observations"] = (*others, columns - 1)
    for number, step in enumerate(steps):
        if step.field not in real or not step.fits(real[step.field]):
            yield number
