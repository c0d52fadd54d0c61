"""Decides how each field of an output is stored: as an array, as encoded frames, or thin.

It is decided once for a whole dataset, so all the shards of a folder are alike.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from offlinekit.base.messages import listing, log
from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import FORMAT_VERSION
from offlinekit.fields import paths
from offlinekit.fields.field import Field, walk
from offlinekit.formats.canonical import layout, thin
from offlinekit.formats.canonical.holders import reads_holders
from offlinekit.storage.media.codecs import Codec

# A smaller field is copied, unless it is an image: plain h5py can then go on reading it.
_LEAST_THIN_BYTES = 1 << 20


@dataclass(frozen=True)
class Plan:
    """How a dataset is written.

    Attributes:
        compression: Of the fields that are stored as arrays.
        codecs: By field, for those that are stored as encoded frames, with their final frames.
        thin: The paths in the file of the fields and final values that stay in their holders.
        holders: The relative path and the digest of each holder, by where it now is.
        rehashes: Whether to inflate gzip frames for fresh digests, though they are only copied.
    """

    compression: str = "auto"
    codecs: Mapping[str, Codec] = field(default_factory=dict)
    thin: tuple[str, ...] = ()
    holders: Mapping[Path, tuple[str, str]] = field(default_factory=dict, repr=False)
    rehashes: bool = False

    def index_entries(self) -> Json:
        """Return what the index of a folder of shards says of this."""
        holders = [{"path": path, "digest": digest} for path, digest in self.holders.values()]
        return {"format_version": FORMAT_VERSION} | ({"holders": holders} if holders else {})

    def __str__(self) -> str:
        """For `--resume`, which may keep a shard only if it would be written in the same way."""
        return f"{self!r} {self.index_entries()}"


def planned(
    dataset: Dataset, folder: Path, compression: str, image_codec: str | None, *, is_thin: bool
) -> tuple[Dataset, Plan]:
    """Return the dataset, with any lossy encoding in its history, and how to write it.

    Args:
        folder: Where the file or the shards will be, with all links resolved.
    """
    asked = None if image_codec is None else _asked(image_codec, dataset)
    images = {p: _with_finals(dataset, p) for p, f in dataset.fields.items() if f.kind == "image"}
    codecs = _codecs(images, asked, dataset.name)

    changed = [path for path in images if _changes_encoding(images[path], codecs.get(path), asked)]
    held = _held_arrays(dataset, changed) if is_thin else {}
    holders = {
        location.path: (thin.relative_path(location.path, folder), location.digest)
        for arrays in held.values()
        for location, _ in arrays
    }
    codecs = {path: codec for path, codec in codecs.items() if path not in held}
    if asked is None or asked.name == "copy":
        decoded = {p: each[0] for p, each in images.items() if p not in codecs and p not in held}
        _note_decoding(decoded, dataset.name)

    lossy = [path for path in changed if path in codecs and codecs[path].is_lossy]
    if asked and lossy:
        dataset = dataset.recording("encode", image_codec=str(asked), fields=lossy)
    rehashes = asked == Codec("pixels")
    return dataset, Plan(compression, codecs, tuple(held), holders, rehashes)


def _asked(image_codec: str, dataset: Dataset) -> Codec:
    """Frames that were encoded with this very setting are copied, so each stage may repeat it."""
    codec, stages = Codec.parse(image_codec), dataset.manifest.history
    used = {each["options"].get("image_codec") for each in stages if each["stage"] == "encode"}
    return replace(codec, reencodes=False) if used == {str(codec)} else codec


def _with_finals(dataset: Dataset, path: str) -> list[Field]:
    return [dataset[path], *([dataset.finals[path].values] if path in dataset.finals else [])]


def _codecs(images: Mapping[str, list[Field]], asked: Codec | None, name: str) -> dict[str, Codec]:
    """Return the codec of each image field that is not stored as pixels."""
    if asked == Codec("pixels"):
        return {}
    codecs, objections = {}, defaultdict(list)
    for path, (steps, *finals) in images.items():
        if asked and asked.name != "copy":
            objection = None if asked.copies(steps) else asked.objection(path, steps)
            if objection is None:
                codecs[path] = asked
                continue
            objections[objection].append(path)
        is_encoded = steps.encoding and all(each.encoding == steps.encoding for each in finals)
        if is_encoded:
            codecs[path] = Codec(str(steps.encoding))
    for objection, refused in objections.items():
        log.info(f"{name}: --image-codec leaves {listing(refused)} alone: {objection}.")
    return codecs


def _changes_encoding(parts: list[Field], codec: Codec | None, asked: Codec | None) -> bool:
    """Whether `--image-codec` asks for frames in another form than they are stored in."""
    if codec is not None:
        return not all(codec.copies(part) for part in parts)
    return asked == Codec("pixels") and _comes_encoded(parts[0])


def _comes_encoded(field: Field) -> bool:
    return any(each.encoding for each in walk(field))


def _note_decoding(decoded: Mapping[str, Field], name: str) -> None:
    """Say so where frames that arrive encoded are stored as pixels, which are much larger."""
    arrived = [path for path, field in decoded.items() if _comes_encoded(field)]
    if arrived:
        log.info(
            f"{name}: storing {listing(arrived)} as pixels, as the frames were changed or are of "
            "several encodings. --image-codec jpeg usually takes a seventh of the space, and av1 "
            "a thirtieth, with some loss."
        )


def _held_arrays(dataset: Dataset, changed: list[str]) -> dict[str, list[thin.Held]]:
    """Return, by path in the file, the holders of each array that need not be copied."""
    held: dict[str, list[thin.Held]] = {}
    for path, steps in dataset.fields.items():
        if path in paths.END_MARKS or path in changed:
            continue
        parts = dict(zip((path, layout.FINAL + path), _with_finals(dataset, path), strict=False))
        if steps.kind == "image":
            # Frames and their final frames are always stored in the same way.
            found = {place: thin.held_runs(part) for place, part in parts.items()}
            if all(found.values()):
                held |= {place: each[0] for place, each in found.items() if each}
            continue
        for place, part in parts.items():
            each = thin.held_runs(part) if _size(part) >= _LEAST_THIN_BYTES else None
            if each and each[1].nbytes < _size(part) // 2:
                held[place] = each[0]
    if not held and not reads_holders(dataset):
        log.info(
            f"{dataset.name}: --thin can leave rows only in a canonical file or folder, so this "
            "output is whole."
        )
    return held


def _size(field: Field) -> int:
    return len(field) * field.row_bytes
