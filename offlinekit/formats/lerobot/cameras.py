"""How an export stores each camera: as video in one codec, or as a picture file in each row."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from offlinekit.base.types import FloatArray, IndexArray, Json
from offlinekit.fields import views
from offlinekit.fields.field import Field, origins
from offlinekit.formats.lerobot import depth
from offlinekit.formats.lerobot.meta import Feature
from offlinekit.storage import cache
from offlinekit.storage.inputs import reading
from offlinekit.storage.media import pictures
from offlinekit.storage.media.clips import Clip, Decoder
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.mp4 import Packets, decoding_delay, packets_of
from offlinekit.storage.media.video import ClipFrames

# What frames can be encoded as: a codec, and a pixel format.
_COLOUR, _GREY = "yuv420p", "gray12le"
_ENCODABLE = {("av1", _COLOUR), ("h264", _COLOUR), ("hevc", _COLOUR)}
# Frames that were video have lost detail once, so they are encoded again at a high quality.
_SECOND_CRF = {"h264": 18, "hevc": 20}


@dataclass(frozen=True)
class Pictures:
    """A `png`, `jpeg` or `tiff` file in each row of the tables."""

    codec: Codec
    is_depth: bool = False

    def files(self, frames: Field, rows: IndexArray) -> list[bytes]:
        if self.codec.name == "tiff":
            return [depth.encode_tiff(frame) for frame in frames.take(rows)]
        return pictures.files_of(frames, rows, self.codec)


class Stored(NamedTuple):
    """The packets that a source has of an episode, and which of their frames each row has."""

    packets: Packets
    frames: IndexArray

    @property
    def is_one_to_one(self) -> bool:
        return np.array_equal(self.frames, np.arange(self.packets.frames))


@dataclass(frozen=True)
class Video:
    """Video files. All have one codec and pixel format, or LeRobot could not merge them.

    Attributes:
        rate: Its frames per second.
        scale: For depth, what the codes stand for.
        delay: The source's `decoding_delay`, if it is known.
        keeps_times: Whether each episode has the source's packets and its rows the source's times,
            even though that does not give row i frame i.
    """

    codec: Codec
    pix_fmt: str
    rate: float
    scale: depth.Scale | None = None
    delay: int | None = None
    keeps_times: bool = False

    @property
    def is_depth(self) -> bool:
        return self.scale is not None

    def stored(self, frames: Field) -> Stored | None:
        """Return what the source has of one episode's frames, if that is fit to be copied."""
        stored = None if self.codec.reencodes else _stored(self._values(frames))
        if stored and _format_of(stored) == (self.codec.name, self.pix_fmt):
            return stored
        return None

    def packets(self, frames: Field) -> Packets:
        """Return one episode as video: the source's own packets, or else new ones."""
        stored = self.stored(frames)
        if stored and (self.keeps_times or stored.is_one_to_one):
            return stored.packets
        codec = self.codec
        return packets_of(
            self._values(frames), 0, len(frames), self.rate, codec.name, codec.quality
        )

    def _values(self, frames: Field) -> Field:
        return depth.codes_of(frames, self.scale) if self.scale else frames

    def shows(self, frames: Field, times: FloatArray, *, may_overrun: bool) -> bool:
        """Whether the source's packets of an episode show each row's frame at the row's time."""
        stored = self.stored(frames)
        if stored is None:
            return False
        shown = np.rint(times * self.rate)
        if may_overrun:
            shown = shown.clip(max=stored.packets.frames - 1)
        return np.array_equal(shown, stored.frames)

    def timed_like(self, frames: Field) -> Self:
        """Return this video with the delay of the source's, so that LeRobot can join the two."""
        values = self._values(episode_of(frames, 0, 1))
        _, origin, _ = next(origins(values, np.arange(1)))
        if isinstance(origin, ClipFrames) and origin.encoding == self.codec.name:
            return replace(self, delay=decoding_delay(origin.clip))
        return self

    def facts(self, frames: Field) -> Json:
        """Return what info.json says of the files."""
        return {
            "video.height": frames.row_shape[0],
            "video.width": frames.row_shape[1],
            "video.codec": self.codec.name,
            "video.pix_fmt": self.pix_fmt,
            "video.fps": plain_rate(self.rate),
            "video.channels": 1 if self.is_depth else 3,
            "has_audio": False,
        }


def plain_rate(fps: float) -> float:
    return int(fps) if float(fps).is_integer() else fps


def episode_of(frames: Field, start: int, stop: int) -> Field:
    return views.take(frames, views.Runs(np.array([start]), np.array([stop - start])))


def _stored(frames: Field) -> Stored | None:
    _, origin, numbers = next(origins(frames, np.arange(len(frames))))
    if not isinstance(origin, ClipFrames) or not origin.encoding or len(numbers) < len(frames):
        return None
    if origin.checked_index().settings.size != origin.size:
        return None
    packets = Packets.around(origin.clip, int(numbers.min()), int(numbers.max()) + 1)
    return Stored(packets, numbers - packets.numbers.start) if packets else None


def _format_of(stored: Stored) -> tuple[str, str]:
    packets = stored.packets
    pix_fmt: str = cache.recent.get(
        (_pix_fmt, packets.settings), lambda: _pix_fmt(packets.clip), 100
    )
    return packets.encoding, pix_fmt


def _pix_fmt(clip: Clip) -> str:
    """The header of an H.264 file does not state it, so a frame is decoded."""
    with reading(clip.where):
        decoder = Decoder.borrow(clip)
        decoder.approach(0)
        name: str = decoder.next_frame().format.name
    decoder.give_back()
    return name


@dataclass(frozen=True)
class Chooser:
    """Chooses how to store the cameras of one export.

    Attributes:
        offsets: The row at which each episode starts, and then the number of steps.
        asked: What the user gave as `image_codec`.
        usual: The codec for frames that were never video.
    """

    offsets: IndexArray
    fps: float
    asked: Codec | None
    usual: str

    def storage(self, name: str, frames: Field, source: Feature | None) -> Pictures | Video | None:
        """Return None for frames that only plain numbers can hold.

        Args:
            name: Its key and path, by which depth and labels are known.
            source: The LeRobot feature that it was read as.
        """
        if _is_depth(name, frames, source):
            return self._depth(frames, source)
        asked = self.asked
        if asked is None or asked.name == "copy":
            kept = self._as_it_is(name, frames, source)
            if kept:
                return kept
        elif asked.name in ("av1", "h264") and _can_be_video(name, frames):
            return Video(asked, _COLOUR, self.fps)
        elif asked.name == "jpeg" and not asked.objection(name, frames):
            return Pictures(asked)
        return None if Codec("png").objection(name, frames) else Pictures(Codec("png"))

    def _as_it_is(
        self, name: str, frames: Field, source: Feature | None
    ) -> Pictures | Video | None:
        # A recording that chose pictures over video keeps them. JPEG from elsewhere becomes video.
        was_pictures = source is not None and source.stated.get("dtype") == "image"
        if frames.encoding == "jpeg" and (self.asked or was_pictures):
            return Pictures(Codec("jpeg"))
        was_video = source is not None and source.is_video
        if was_pictures or (frames.encoding == "png" and not was_video):
            return Pictures(Codec("png")) if frames.encoding == "png" else None
        if not _can_be_video(name, frames):
            return None

        facts = source.facts if source else {}
        first = _stored(episode_of(frames, 0, int(self.offsets[1])))
        encoding, pix_fmt = _format_of(first) if first else (str(facts.get("video.codec")), _COLOUR)
        crf = facts.get("video.crf") if facts.get("video.codec") == encoding else None
        if type(crf) is not int:
            crf = _SECOND_CRF.get(encoding)
        video = Video(Codec(encoding, crf), pix_fmt, self.fps)
        if (encoding, pix_fmt) in _ENCODABLE or self._copies_all(video, frames):
            return video
        if (encoding, _COLOUR) in _ENCODABLE:
            return Video(video.codec, _COLOUR, self.fps)
        return Video(Codec(self.usual), _COLOUR, self.fps)

    def _copies_all(self, video: Video, frames: Field) -> bool:
        episodes = (episode_of(frames, *rows) for rows in pairwise(self.offsets.tolist()))
        return all(stored and stored.is_one_to_one for stored in map(video.stored, episodes))

    def _depth(self, frames: Field, source: Feature | None) -> Pictures | Video:
        """Video rounds distances, so only those that were rounded in that way already go back."""
        wants_pictures = self.asked is not None and self.asked.name in ("png", "pixels")
        if source and source.is_video and source.is_depth and not wants_pictures:
            scale = depth.Scale.stated_in(source.facts, source.key)
            is_as_read = (frames.dtype, frames.description.units) == (scale.dtype, scale.unit)
            if is_as_read:
                return Video(Codec("hevc"), _GREY, self.fps, scale)
        return Pictures(Codec("png" if frames.dtype == np.uint16 else "tiff"), is_depth=True)


def _is_depth(name: str, frames: Field, source: Feature | None) -> bool:
    if frames.row_shape[2:] not in ((), (1,)) or frames.dtype not in (np.uint16, np.float32):
        return False
    if source and source.is_depth:
        return True
    return "depth" in name.lower() or frames.description.units in depth.UNITS


def _can_be_video(name: str, frames: Field) -> bool:
    has_even_sides = frames.row_shape[0] % 2 == frames.row_shape[1] % 2 == 0
    return has_even_sides and not Codec("av1").objection(name, frames)
