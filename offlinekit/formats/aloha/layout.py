"""The names in an ALOHA file, the order of its colours, and its reading options."""

from dataclasses import dataclass
from typing import Literal

from offlinekit.base.types import Array
from offlinekit.formats.arrays.options import FlatOptions

CAMERAS = "observations/images"
QPOS, QVEL = "observations/qpos", "observations/qvel"
# In a compressed file: the length of each JPEG, by camera and step.
JPEG_LENGTHS = "compress_len"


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
