"""The edits of image fields: crop, flip, resize and the red-blue swap."""

import re
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing
from offlinekit.base.options import text_of
from offlinekit.dataset.change import Draft
from offlinekit.edits.pictures import Crop, Flip, PictureEdit, Resize, SwapRedBlue
from offlinekit.fields import spaces, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import default_kind
from offlinekit.storage.media.codecs import MEASUREMENTS

Direction: TypeAlias = Literal["vertical", "horizontal", "both"]
# Text as in the shell; or a width and a height, and then the rest of that text's parts.
Geometry: TypeAlias = str | tuple[int | str, ...]

_LONGEST_SIDE = 16_384
_SIZE = r"(?P<width>\d{1,9}) ?[x×*,] ?(?P<height>\d{1,9})"  # noqa: RUF001


class Rectangle(NamedTuple):
    width: int
    height: int
    # Its left and top edges. None if it is centred.
    corner: tuple[int, int] | None


class NewSize(NamedTuple):
    width: int
    height: int
    fit: Literal["stretch", "pad", "crop"]
    is_nearest: bool


def parse_rectangle(given: Geometry, option: str) -> Rectangle:
    """Parse `WxH+X+Y`, or `WxH` for the middle of the frame."""
    pattern = rf"{_SIZE}(?:[+,](?P<left>\d{{1,9}})[+,](?P<top>\d{{1,9}}))?"
    match = _matched(pattern, given, option, "WxH, or WxH+X+Y from the top left")
    corner = (int(match["left"]), int(match["top"])) if match["left"] else None
    return Rectangle(int(match["width"]), int(match["height"]), corner)


def parse_size(given: Geometry, option: str) -> NewSize:
    """Parse `WxH[:pad|crop][:nearest]`."""
    pattern = rf"{_SIZE}(?:[:,](?:(?P<pad>pad)|(?P<crop>crop)))?(?P<nearest>[:,]nearest)?"
    match = _matched(pattern, given, option, "WxH, WxH:pad or WxH:crop, and then perhaps :nearest")
    fit: Literal["stretch", "pad", "crop"]
    fit = "pad" if match["pad"] else "crop" if match["crop"] else "stretch"
    return NewSize(int(match["width"]), int(match["height"]), fit, bool(match["nearest"]))


def _matched(pattern: str, given: Geometry, option: str, form: str) -> re.Match[str]:
    text = text_of(given, option)
    match = re.fullmatch(pattern, text.strip().lower())
    if not match:
        raise UsageError(
            f"{option} takes a field or group and then a size, as in observations=224x224. The "
            f"size is {form}, not {text!r}."
        )
    if not all(1 <= int(match[side]) <= _LONGEST_SIDE for side in ("width", "height")):
        raise UsageError(f"{option} takes sides of 1 to {_LONGEST_SIDE:,} pixels, not {text!r}.")
    return match


def crop(draft: Draft, pattern: str, given: Geometry) -> None:
    width, height, corner = parse_rectangle(given, "--crop")
    for path in _images(draft, pattern, "--crop"):
        axes, field = _axes(draft.fields[path]), draft.fields[path]
        from_width, from_height = (field.row_shape[axes.index(axis)] for axis in "WH")
        left, top = corner or ((from_width - width) // 2, (from_height - height) // 2)
        if min(left, top) < 0 or left + width > from_width or top + height > from_height:
            raise DataError(
                f"{draft.name}: the frames of {path} are {from_width}x{from_height}, and "
                f"{text_of(given, '--crop')} does not fit in them. Give --crop a smaller rectangle."
            )
        step = Crop(path, axes, width, height, left, top, from_width, from_height)
        _apply(draft, step)


def flip(draft: Draft, pattern: str, direction: Direction) -> None:
    for path in _images(draft, pattern, "--flip"):
        _apply(draft, Flip(path, _axes(draft.fields[path]), direction))


def resize(draft: Draft, pattern: str, given: Geometry) -> None:
    width, height, fit, is_nearest = parse_size(given, "--resize")
    for path in _images(draft, pattern, "--resize"):
        field = draft.fields[path]
        # Between a near and a far thing, or two labels, a blend would be a value that was not seen.
        is_measured = field.dtype != np.uint8 or MEASUREMENTS.search(path)
        is_depth_or_labels = is_measured and _channels(field) == 1
        method: Literal["bilinear", "nearest"]
        method = "nearest" if is_nearest or is_depth_or_labels else "bilinear"
        _apply(draft, Resize(path, _axes(field), width, height, fit, method))


def swap_red_blue(draft: Draft, pattern: str) -> None:
    images = _images(draft, pattern, "--swap-red-blue")
    coloured = [path for path in images if _channels(draft.fields[path]) in (3, 4)]
    if images and not coloured:
        raise DataError(
            f"{draft.name}: --swap-red-blue needs frames of 3 or 4 channels, which "
            f"{listing(images)} does not have. Leave it out."
        )
    for path in coloured:
        _apply(draft, SwapRedBlue(path, _axes(draft.fields[path])))


def _images(draft: Draft, pattern: str, option: str) -> list[str]:
    found = draft.changeable(pattern.removesuffix("/*"))
    images = [path for path in found if draft.fields[path].kind == "image"]
    # `observations/*` asks for the cameras if there are any, as a recipe must.
    if not images and not pattern.endswith("/*"):
        raise DataError(
            f"{draft.name}: {option} finds no images in {listing(found, 4)}. If a field holds "
            "frames that were not taken for such, add --kind NAME=image"
        )
    for path in images:
        if any(not isinstance(step, PictureEdit) for step in draft.steps[path]):
            raise DataError(
                f"{draft.name}: {path} has been scaled or normalized, and pictures are edited "
                f"before that. Use {option} first."
            )
    return images


def _axes(field: Field) -> Literal["HWC", "CHW", "HW"]:
    if len(field.row_shape) == 2:
        return "HW"
    return "CHW" if field.channel_axis == 0 else "HWC"


def _channels(field: Field) -> int:
    axes = _axes(field)
    return field.row_shape[axes.index("C")] if "C" in axes else 1


def _apply(draft: Draft, step: PictureEdit) -> None:
    """Apply a picture edit, and record it."""
    field = draft.fields[step.field]
    draft.steps[step.field].append(step)
    new_shape = views.Mapped(step.apply, field).row_shape
    if isinstance(step, Resize | Crop) and new_shape == field.row_shape:
        # The frames stay encoded, and evaluation still resizes those of another size.
        draft.done.append(step)
        return

    description = field.description
    if default_kind(new_shape, field.dtype) != "image":
        description = replace(description, kind="image")
    if step.axes != "HWC":
        # The last axis is then the width, whose columns have moved.
        units = description.units if isinstance(description.units, str) else None
        description = replace(description, names=None, units=units)
    elif isinstance(step, SwapRedBlue):
        description = description.of_columns([2, 1, 0, 3][: new_shape[-1]])

    space = draft.spaces.get(step.field)
    if space is not None:
        low, high = spaces.bounds(space, field.row_shape)
        padding = [0] if isinstance(step, Resize) and step.fit == "pad" else []
        space = spaces.box(min([low.min(), *padding]), max([high.max(), *padding]))
    draft.change(step, description, space)
    if _axes(draft.fields[step.field]) != step.axes:
        raise DataError(
            f"{draft.name}: the frames of {step.field} would have the shape {new_shape}, in which "
            "their channels cannot be told from their sides. Make them larger."
        )
