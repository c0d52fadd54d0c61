"""Decides how each field of an output is stored: as an array, as encoded frames, or thin.

It is decided once for a whole dataset, so all the shards of a folder are alike.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from offlinekit.base.messages import Message, Setting, listing, log
from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import FORMAT_VERSION
from offlinekit.fields import paths
from offlinekit.fields.field import Field, Location, walk
from offlinekit.formats.canonical import layout, thin
from offlinekit.formats.canonical.holders import reads_holders
from offlinekit.storage.media.codecs import Codec

# A smaller field is copied, unless it is an image: plain h5py can then go on reading it.
_LEAST_THIN_BYTES = 1 << 20
_PIXELS = Codec("pixels")


@dataclass(frozen=True)
class Plan:
    """How a dataset is written.

    Attributes:
        compression: Of the fields that are stored as arrays.
        codecs: By field, for those that are stored as encoded frames, with their final frames.
        thin: The paths in the file of the fields and final values that stay in their holders.
        holders: The relative path of each array's holder.
        cuts_clips: Whether to cut clips of video to the frames in use, as others have the rest.
    """

    compression: str = "auto"
    codecs: Mapping[str, Codec] = field(default_factory=dict)
    thin: tuple[str, ...] = ()
    holders: Mapping[Location, str] = field(default_factory=dict, repr=False)
    cuts_clips: bool = False

    def index_entries(self) -> Json:
        """Return what the index of a folder of shards says of this."""
        entries: Json = {"format_version": FORMAT_VERSION}
        if self.holders:
            entries["holders"] = [{"path": path} for path in dict.fromkeys(self.holders.values())]
        return entries

    def __str__(self) -> str:
        """For `--resume`, which may keep a shard only if it would be written in the same way."""
        held = [(relative, each.array, each.digest) for each, relative in self.holders.items()]
        return f"{self!r} {held}"


def planned(
    dataset: Dataset, folder: Path, compression: str, image_codec: str | None, *, is_thin: bool
) -> tuple[Dataset, Plan]:
    """Return the dataset, with any lossy encoding noted, and how to write it.

    Args:
        folder: Where the file or the shards will be, with all links resolved.
    """
    asked = Codec.parse(image_codec or "copy")
    images = {}
    for path, steps in dataset.fields.items():
        if steps.kind == "image":
            images[path] = list(layout.with_finals(dataset, path).values())
    codecs = _codecs(images, asked, dataset.name)
    changed = [path for path in images if _changes_encoding(images[path], codecs.get(path), asked)]

    held = _held_arrays(dataset, changed) if is_thin else {}
    holders = {}
    for location, _ in chain(*held.values()):
        holders[location] = thin.relative_path(location.path, folder)
    codecs = {path: codec for path, codec in codecs.items() if path not in held}
    if asked.name == "copy":
        _note_decoding(dataset, [path for path in images if path not in (*codecs, *held)])

    lossy = [path for path in changed if path in codecs and codecs[path].is_lossy]
    if lossy:
        noted = {path: dataset.variable(path).described(lossy=str(asked)) for path in lossy}
        dataset = dataset.with_variables(noted)
        entry = {"stage": "encode", "options": {"image_codec": str(asked), "fields": lossy}}
        history = (*dataset.manifest.history, entry)
        dataset = replace(dataset, manifest=replace(dataset.manifest, history=history))
    return dataset, Plan(compression, codecs, tuple(held), holders)


def _codecs(images: Mapping[str, list[Field]], asked: Codec, name: str) -> dict[str, Codec]:
    """Return the codec of each image field that is not stored as pixels."""
    if asked == _PIXELS:
        return {}
    codecs, objections = {}, defaultdict(list)
    for path, (steps, *finals) in images.items():
        if asked.name != "copy":
            codec = asked
            if steps.description.lossy == str(asked):
                # Frames that have this very setting are copied, so each stage may repeat it.
                codec = replace(asked, reencodes=False)
            objection = None if codec.copies(steps) else codec.objection(path, steps)
            if objection is None:
                codecs[path] = codec
                continue
            objections[objection].append(path)
        if steps.encoding and all(each.encoding == steps.encoding for each in finals):
            codecs[path] = Codec(steps.encoding)
    for objection, refused in objections.items():
        fact = f" leaves {listing(refused)} alone: {objection}."
        log.info(f"{name}: " + Setting("image_codec") + fact)
    return codecs


def _changes_encoding(parts: list[Field], codec: Codec | None, asked: Codec) -> bool:
    """Whether `--image-codec` asks for frames in another form than they are stored in."""
    if codec is not None:
        return not all(codec.copies(part) for part in parts)
    return asked == _PIXELS and _comes_encoded(parts[0])


def _comes_encoded(field: Field) -> bool:
    return any(each.encoding for each in walk(field))


def _note_decoding(dataset: Dataset, as_pixels: list[str]) -> None:
    """Say so where frames that arrive encoded are stored as pixels, which are much larger."""
    decoded = [path for path in as_pixels if _comes_encoded(dataset[path])]
    if decoded:
        note = Message(
            "{name}: storing {fields} as pixels, as the frames were changed or are of several "
            "encodings. {jpeg} usually takes a seventh of the space, and av1 a thirtieth, with "
            "some loss.",
            name=dataset.name,
            fields=listing(decoded),
            jpeg=Setting("image_codec", "jpeg"),
        )
        log.info(note)


def _held_arrays(dataset: Dataset, changed: list[str]) -> dict[str, list[thin.Held]]:
    """Return, by path in the file, the holders of each array that need not be copied."""
    held: dict[str, list[thin.Held]] = {}
    for path, steps in dataset.fields.items():
        if path in paths.END_MARKS or path in changed:
            continue
        parts = layout.with_finals(dataset, path)
        found = {}
        for place, part in parts.items():
            arrays = _worthwhile_holders(part, is_image=steps.kind == "image")
            if arrays:
                found[place] = arrays
        # Frames and their final frames are always stored in the same way.
        if steps.kind != "image" or len(found) == len(parts):
            held |= found
    if not held and not reads_holders(dataset):
        fact = " can leave rows only in a local canonical file or folder, so this output is whole."
        log.info(f"{dataset.name}: " + Setting("thin", True) + fact)
    return held


def _worthwhile_holders(field: Field, *, is_image: bool) -> list[thin.Held]:
    """Return the arrays that hold a field's rows; or none, if naming them would save little."""
    size = len(field) * field.row_bytes
    if size < _LEAST_THIN_BYTES and not is_image:
        return []
    found = thin.held_runs(field)
    if found is None:
        return []
    arrays, runs = found
    return arrays if is_image or runs.nbytes < size // 2 else []
