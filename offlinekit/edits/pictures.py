"""The transforms of frames: cropping, flipping, swapping colours and resizing."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from offlinekit.base.messages import import_extra
from offlinekit.base.types import Array, Shape
from offlinekit.edits.edit import Shapes, Transform
from offlinekit.fields import spaces
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Meaning, default_kind


@dataclass(frozen=True)
class PictureEdit(Transform):
    """A change to each frame of an image field. These come before any other transform of it."""

    # The axes of one frame: height, width and any channels.
    axes: Literal["HWC", "CHW", "HW"]

    @abstractmethod
    def _edit(self, frames: Array) -> Array:
        """Edit frames of shape (..., H, W, C)."""

    def apply(self, values: Array) -> Array:
        if self.axes == "HW":
            edited = self._edit(values[..., None])[..., 0]
        elif self.axes == "CHW":
            edited = np.moveaxis(self._edit(np.moveaxis(values, -3, -1)), -1, -3)
        else:
            edited = self._edit(values)
        return np.ascontiguousarray(edited)

    def invert(self, values: Array) -> Array:
        return values

    def fits(self, row_shape: Shape) -> bool:
        return self.axes in ("HWC", "CHW", "HW") and len(row_shape) == len(self.axes)

    def describe(self, *inputs: Field) -> Meaning:
        frames, meaning = inputs[0], inputs[0].description
        if default_kind(self.apply(frames.empty(0)).shape[1:], frames.dtype) != "image":
            meaning = replace(meaning, kind="image")
        if self.axes != "HWC":
            # The last axis is then the width, whose columns have moved.
            units = meaning.units if isinstance(meaning.units, str) else None
            meaning = replace(meaning, names=None, units=units, forms=None)
        if meaning.space is None:
            return meaning
        low, high = spaces.bounds(meaning.space, frames.row_shape)
        values = [low.min(), high.max(), *self._new_values]
        return replace(meaning, space=spaces.box(min(values), max(values)))

    @property
    def _new_values(self) -> list[float]:
        """The values that it may put in a frame, besides those that are there."""
        return []

    def _with_sides(self, wanted: Shapes, width: int | None, height: int | None) -> Shapes:
        sides = dict(zip(self.axes, wanted[self.field], strict=True)) | {"W": width, "H": height}
        return wanted | {self.field: tuple(sides.values())}


@dataclass(frozen=True)
class Crop(PictureEdit):
    """Keep a rectangle of frames that are `from_width` by `from_height` pixels."""

    type = "crop"

    width: int
    height: int
    left: int
    top: int
    from_width: int
    from_height: int

    def needs(self, wanted: Shapes) -> Shapes:
        return self._with_sides(wanted, self.from_width, self.from_height)

    def _edit(self, frames: Array) -> Array:
        return frames[..., self.top : self.top + self.height, self.left : self.left + self.width, :]


@dataclass(frozen=True)
class Flip(PictureEdit):
    """Turn frames upside down, mirror them from left to right, or both."""

    type = "flip"

    direction: Literal["vertical", "horizontal", "both"]

    def _edit(self, frames: Array) -> Array:
        axes = {"vertical": (-3,), "horizontal": (-2,), "both": (-3, -2)}[self.direction]
        return np.flip(frames, axes)

    def describe(self, *inputs: Field) -> Meaning:
        meaning = super().describe(*inputs)
        if meaning.upright is None or self.direction == "horizontal":
            return meaning
        return replace(meaning, upright=not meaning.upright)

    def invert(self, values: Array) -> Array:
        return self.apply(values)


@dataclass(frozen=True)
class SwapRedBlue(PictureEdit):
    """Turn BGR into RGB, or the reverse. A fourth channel stays where it is."""

    type = "swap_red_blue"

    def _edit(self, frames: Array) -> Array:
        swapped = frames.copy()
        swapped[..., 0], swapped[..., 2] = frames[..., 2], frames[..., 0]
        return swapped

    def describe(self, *inputs: Field) -> Meaning:
        meaning = super().describe(*inputs)
        if self.axes != "HWC":
            return meaning
        channels = [2, 1, 0, 3][: inputs[0].row_shape[-1]]
        return replace(meaning.of_columns(channels), space=meaning.space)

    def invert(self, values: Array) -> Array:
        return self.apply(values)


@dataclass(frozen=True)
class Resize(PictureEdit):
    """Bring frames of any size to `width` by `height` pixels.

    Where the proportions differ, `fit` says whether to stretch the picture, to pad it with zeros,
    or to crop it. The picture stays centred, and an odd pixel goes to the bottom or the right.
    """

    type = "resize"

    width: int
    height: int
    fit: Literal["stretch", "pad", "crop"]
    method: Literal["bilinear", "nearest"]

    def needs(self, wanted: Shapes) -> Shapes:
        return self._with_sides(wanted, None, None)

    @property
    def _new_values(self) -> list[float]:
        return [0] if self.fit == "pad" else []

    def _edit(self, frames: Array) -> Array:
        *leading, height, width, channels = frames.shape
        if (width, height) == (self.width, self.height):
            return frames
        result = np.zeros((*leading, self.height, self.width, channels), frames.dtype)
        source, target = frames, result
        ratios = width / self.width, height / self.height
        if self.fit == "pad":
            # Rounded down, as in openpi and TensorFlow.
            target = _centre(result, int(width / max(ratios)), int(height / max(ratios)))
        elif self.fit == "crop":
            ratio = min(ratios)
            source = _centre(frames, round(self.width * ratio), round(self.height * ratio))
        resample = _nearest if self.method == "nearest" else _bilinear
        for index in np.ndindex(*leading):
            target[index] = resample(source[index], target.shape[-2], target.shape[-3])
        return result


def _centre(frames: Array, width: int, height: int) -> Array:
    """Return a view of the middle of frames (..., H, W, C), at least one pixel in size."""
    width, height = max(width, 1), max(height, 1)
    top, left = (frames.shape[-3] - height) // 2, (frames.shape[-2] - width) // 2
    return frames[..., top : top + height, left : left + width, :]


def _nearest(frame: Array, width: int, height: int) -> Array:
    """Give each new pixel the value of the old one under its centre."""
    rows = (2 * np.arange(height) + 1) * frame.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * frame.shape[1] // (2 * width)
    return np.asarray(frame[rows[:, None], columns])


def _bilinear(frame: Array, width: int, height: int) -> Array:
    """Pillow's filter, which averages over all the old pixels under a new one when it shrinks."""
    pillow = import_extra("PIL.Image", "images", "Resizing frames")

    def resized(picture: Array) -> Array:
        return np.asarray(pillow.fromarray(picture).resize((width, height), pillow.BILINEAR))

    if frame.dtype == np.uint8 and frame.shape[-1] == 3:
        return resized(frame)
    # Pillow would take a fourth channel for transparency, and has floats in one channel only.
    planes = np.moveaxis(frame if frame.dtype == np.uint8 else frame.astype(np.float32), -1, 0)
    result: Array = np.stack([resized(plane) for plane in planes], axis=-1)
    if frame.dtype.kind != "f":
        result = result.round()
    return result
