"""The option `image_codec`: which encodings there are, and which image fields each can hold."""

import re
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from offlinekit.base.messages import Setting, UsageError
from offlinekit.base.options import Option
from offlinekit.fields.field import Field


class _Scale(NamedTuple):
    """The number that sets how much a lossy codec loses."""

    word: str
    lowest: int
    default: int
    highest: int


_LOSSY = {
    "jpeg": _Scale("quality", 1, 90, 100),
    "h264": _Scale("CRF", 0, 23, 51),
    "av1": _Scale("CRF", 1, 30, 63),
    # This one is not offered: it is written only where a source's own video is HEVC.
    "hevc": _Scale("CRF", 0, 28, 51),
}
_NAMES = ("jpeg", "h264", "av1", "png", "copy", "pixels")
# The values of such images are distances or labels, which a small error turns into nonsense.
MEASUREMENTS = re.compile(r"depth|segment|(?<![a-z])(seg|masks?|labels?)(?![a-z])", re.IGNORECASE)
_LONGEST_SIDE = 8192


@dataclass(frozen=True)
class Codec:
    """An encoding for frames.

    Attributes:
        quality: The JPEG quality or the CRF, if one was given.
        reencodes: Whether frames that are in this encoding already are encoded again. That loses
            more, so it is done only for a quality that was given.
    """

    name: str
    quality: int | None = None
    reencodes: bool = False

    @classmethod
    def parse(cls, text: str) -> "Codec":
        name, colon, number = (part.strip() for part in str(text).lower().partition(":"))
        name = "jpeg" if name == "jpg" else name
        if name not in _NAMES or (colon and name not in _LOSSY):
            raise UsageError(
                "{option} cannot be {text!r}. Choose from jpeg[:QUALITY], png, h264[:CRF], "
                "av1[:CRF], copy, pixels.",
                option=Setting("image_codec"),
                text=text,
            )
        if not colon:
            return cls(name)
        word, lowest, default, highest = _LOSSY[name]
        if not re.fullmatch(r"[0-9]{1,3}", number) or not lowest <= int(number) <= highest:
            raise UsageError(
                Setting("image_codec", name)
                + f" takes a {word} from {lowest} to {highest}, as in {name}:{default}, "
                f"not {number!r}."
            )
        return cls(name, int(number), reencodes=True)

    @property
    def is_lossy(self) -> bool:
        return self.name in _LOSSY

    @property
    def setting(self) -> int:
        """The quality or CRF with which a lossy codec encodes."""
        return _LOSSY[self.name].default if self.quality is None else self.quality

    def __str__(self) -> str:
        return f"{self.name}:{self.setting}" if self.is_lossy else self.name

    def copies(self, field: Field) -> bool:
        """Whether a field's frames go into this encoding just as they are stored."""
        return not self.reencodes and field.encoding == self.name

    def objection(self, path: str, field: Field) -> str | None:
        """Return why an image field cannot be encoded in this way, or None if it can."""
        channels = (*field.row_shape, 1)[2]
        if self.is_lossy and (field.dtype != np.uint8 or MEASUREMENTS.search(path)):
            return "depth, labels, and 16-bit or float images are never made lossy"
        if field.channel_axis != 2:
            return "the channels come first, and only (H, W, C) is encoded"
        if max(field.row_shape[:2]) > _LONGEST_SIDE:
            return f"a side is over {_LONGEST_SIDE:,} pixels"
        if self.name == "png":
            fits = field.dtype in (np.uint8, np.uint16) and channels <= 4
            return None if fits else "PNG holds uint8 or uint16, in up to 4 channels"
        if self.name == "jpeg":
            return None if channels in (1, 3) else "JPEG holds 1 or 3 channels"
        return None if channels == 3 else "video holds 3 channels"


def require_codec(text: str, flag: str) -> None:
    Codec.parse(text)


# The type of the `image_codec` option.
ImageCodec: TypeAlias = Annotated[str | None, Option("CODEC", check=require_codec)]
