"""The names in an ALOHA file, the order of its colours, and its reading options."""

from dataclasses import dataclass
from typing import Literal

from offlinekit.base.types import Array
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.options import FlatOptions

CAMERAS = "observations/images"
QPOS, QVEL = "observations/qpos", "observations/qvel"
# In a compressed file: the length of each JPEG, by camera and step.
JPEG_LENGTHS = "compress_len"
_OUR_NAMES = {"action": "actions", "reward": "rewards", "terminal": "terminals"}


@dataclass(frozen=True)
class AlohaOptions(FlatOptions):
    """The options of home-made arrays, and one more.

    Args:
        jpeg_order: ALOHA: bgr if the JPEG frames have red and blue swapped, as its recorder leaves
            them. Default: bgr in a file that is marked `compress`, and otherwise rgb.
    """

    jpeg_order: Literal["rgb", "bgr"] | None = None


def swap_red_and_blue(frames: Array) -> Array:
    """ALOHA's recorder hands RGB pixels to OpenCV's encoder, which takes them for BGR."""
    swapped = frames.copy()
    # A channel at a time is several times as fast as a copy of `frames[..., ::-1]`.
    swapped[..., 0], swapped[..., 2] = frames[..., 2], frames[..., 0]
    return swapped


class TrueColours(views.Mapped):
    """The frames of a recording's JPEG files, which an export can copy."""

    def __init__(self, stored: Field) -> None:
        super().__init__(swap_red_and_blue, stored, description=stored.description)


def path_of(name: str) -> str:
    """Return the field that an array of an export is read as."""
    if name in _OUR_NAMES:
        return _OUR_NAMES[name]
    return name if paths.is_under(name, "observations") else f"infos/{name}"
