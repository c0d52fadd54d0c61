"""Builds and checks the edits of image fields: crop, flip, resize and the red-blue swap."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, listing
from offlinekit.base.options import text_of
from offlinekit.dataset.change import apply, changeable
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.pictures import Crop, Flip, PictureEdit, Resize, SwapRedBlue
from offlinekit.fields.field import Field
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
            option + f" takes a field or group and then a size, as in observations=224x224. The "
            f"size is {form}, not {text!r}."
        )
    if not all(1 <= int(match[side]) <= _LONGEST_SIDE for side in ("width", "height")):
        raise UsageError(option + f" takes sides of 1 to {_LONGEST_SIDE:,} pixels, not {text!r}.")
    return match


def cropped(dataset: Dataset, pattern: str, given: Geometry) -> Dataset:
    option = Setting("crop")
    width, height, corner = parse_rectangle(given, option)
    edits: list[PictureEdit] = []
    for path in _images(dataset, pattern, option):
        axes, field = _axes(dataset[path]), dataset[path]
        from_width, from_height = (field.row_shape[axes.index(axis)] for axis in "WH")
        left, top = corner or ((from_width - width) // 2, (from_height - height) // 2)
        if min(left, top) < 0 or left + width > from_width or top + height > from_height:
            raise DataError(
                f"{dataset.name}: the frames of {path} are {from_width}x{from_height}, and "
                f"{text_of(given, option)} does not fit in them. Give " + option + " a smaller "
                "rectangle."
            )
        edits.append(Crop(path, axes, width, height, left, top, from_width, from_height))
    return _applied(dataset, edits)


def flipped(dataset: Dataset, pattern: str, direction: Direction) -> Dataset:
    images = _images(dataset, pattern, Setting("flip"))
    return _applied(dataset, [Flip(path, _axes(dataset[path]), direction) for path in images])


def resized(dataset: Dataset, pattern: str, given: Geometry) -> Dataset:
    width, height, fit, is_nearest = parse_size(given, Setting("resize"))
    edits: list[PictureEdit] = []
    for path in _images(dataset, pattern, Setting("resize")):
        field = dataset[path]
        # Between a near and a far thing, or two labels, a blend would be a value that was not seen.
        is_measured = field.dtype != np.uint8 or MEASUREMENTS.search(path)
        is_depth_or_labels = is_measured and _channels(field) == 1
        method: Literal["bilinear", "nearest"]
        method = "nearest" if is_nearest or is_depth_or_labels else "bilinear"
        edits.append(Resize(path, _axes(field), width, height, fit, method))
    return _applied(dataset, edits)


def with_red_and_blue_swapped(dataset: Dataset, pattern: str) -> Dataset:
    option = Setting("swap_red_blue")
    images = _images(dataset, pattern, option)
    coloured = [path for path in images if _channels(dataset[path]) in (3, 4)]
    if images and not coloured:
        raise DataError(
            f"{dataset.name}: " + option + " needs frames of 3 or 4 channels, which "
            f"{listing(images)} does not have. Leave it out."
        )
    return _applied(dataset, [SwapRedBlue(path, _axes(dataset[path])) for path in coloured])


def _images(dataset: Dataset, pattern: str, option: str) -> list[str]:
    found = changeable(dataset, pattern.removesuffix("/*"))
    images = [path for path in found if dataset[path].kind == "image"]
    # `observations/*` asks for the cameras if there are any, as a recipe must.
    if not images and not pattern.endswith("/*"):
        raise DataError(
            "{name}: {option} finds no images in {found}. If a field holds frames that were not "
            "taken for such, add {kind}",
            name=dataset.name,
            option=option,
            found=listing(found, 4),
            kind=Setting("kind", {"NAME": "image"}),
        )
    for path in images:
        if not all(isinstance(step, PictureEdit) for step in dataset.manifest.transforms_of(path)):
            raise DataError(
                f"{dataset.name}: {path} has been scaled or normalized, and pictures are edited "
                "before that. Use " + option + " first."
            )
    return images


def _axes(field: Field) -> Literal["HWC", "CHW", "HW"]:
    if len(field.row_shape) == 2:
        return "HW"
    return "CHW" if field.channel_axis == 0 else "HWC"


def _channels(field: Field) -> int:
    axes = _axes(field)
    return field.row_shape[axes.index("C")] if "C" in axes else 1


def _applied(dataset: Dataset, edits: Sequence[PictureEdit]) -> Dataset:
    result = apply(dataset, *edits)
    for edit in edits:
        if _axes(result[edit.field]) != edit.axes:
            raise DataError(
                f"{dataset.name}: the frames of {edit.field} would have the shape "
                f"{result[edit.field].row_shape}, in which their channels cannot be told from "
                "their sides. Make them larger."
            )
    return result
