"""What a TFDS folder's JSON files say: its name, its shards and its features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from offlinekit.base import limits
from offlinekit.base.messages import DataError, listing
from offlinekit.base.types import Json
from offlinekit.formats.format import RemoteFolder
from offlinekit.formats.rlds.features import Feature, features_in
from offlinekit.formats.rlds.layout import FEATURES, INFO, METADATA, versions_at
from offlinekit.storage.inputs import read_json

TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# Our exports say under this key of `metadata.json` what TFDS has no place for.
OUR_KEY = "offlinekit"


class Shard(NamedTuple):
    name: str
    split: str
    # As `dataset_info.json` declares it.
    episodes: int


def shard_name(dataset: str, split: str, number: int, count: int, template: str = TEMPLATE) -> str:
    values = {
        "DATASET": dataset,
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": f"{number:05}",
        "NUM_SHARDS": f"{count:05}",
        "SHARD_X_OF_Y": f"{number:05}-of-{count:05}",
    }
    for variable, value in values.items():
        template = template.replace(f"{{{variable}}}", value)
    return template


@dataclass(frozen=True)
class Folder:
    path: Path
    name: str
    shards: list[Shard]
    features: list[Feature]
    # The content of features.json.
    tree: Json
    # What an export of ours says: `last_row` and `fps`, and in version 0.1 its fields' meanings.
    notes: Json

    @classmethod
    def at(cls, given: Path) -> "Folder":
        path = _only_version(given)
        info, place = read_json(path / INFO), path / INFO
        try:
            container = info.get("fileFormat", "tfrecord")
            if container != "tfrecord":
                raise DataError(
                    f"{place}: its shards are {container}, and only tfrecord is read. Convert "
                    "them with: tfds convert_format --out_file_format tfrecord"
                )
            name, shards = str(info["name"]), list(_shards(info))
            place = path / FEATURES
            tree = read_json(place)
            features = list(features_in(tree))
            place = path / METADATA
            notes = _notes(read_json(place)) if place.is_file() else {}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{place}: this is not as TFDS writes it ({type(error).__name__}: {error}). "
                "Copy or download it again."
            ) from error
        if len(features) > limits.MAX_FIELDS:
            raise DataError(
                f"{path / FEATURES} has over {limits.MAX_FIELDS:,} features, the limit."
            )
        if not any(feature.is_per_step for feature in features):
            raise DataError(
                f"{path / FEATURES} describes no steps, so this is not RLDS, or is from a TFDS "
                "before 4.5. If it is, load it with TFDS and use offlinekit.from_episodes."
            )
        return cls(path, name, shards, features, tree, notes)

    def first_shards(self, episodes: int | None) -> Iterator[tuple[Shard, int | None]]:
        """Yield the shards that hold the first so many episodes, each with how many are wanted."""
        for shard in self.shards:
            if episodes is not None and episodes <= 0:
                return
            yield shard, episodes
            if episodes is not None:
                episodes -= shard.episodes


def _only_version(given: Path) -> Path:
    if given.is_file():
        raise DataError(
            f"{given}: a shard cannot be read without the {FEATURES} and {INFO} of its dataset. "
            "Name the folder that holds them all."
        )
    versions = versions_at(given) or [given]
    if len(versions) > 1:
        raise DataError(f"{given} holds several datasets. Name one: {listing(versions)}.")
    return versions[0]


def _shards(info: Json) -> Iterator[Shard]:
    for split in info["splits"]:
        lengths, template = split.get("shardLengths", ()), split.get("filepathTemplate", TEMPLATE)
        for number, length in enumerate(lengths):
            name = shard_name(info["name"], split["name"], number, len(lengths), template)
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"the shard {name} lies outside the folder")
            yield Shard(name, split["name"], int(length))


def _notes(metadata: object) -> Json:
    return dict(metadata.get(OUR_KEY, {})) if isinstance(metadata, dict) else {}


def files_needed(remote: RemoteFolder, limit: int | None) -> Iterable[str] | None:
    described = [name for name in remote.names if PurePosixPath(name).name in (INFO, FEATURES)]
    if not described or not any(".tfrecord" in name for name in remote.names):
        return None
    notes = (str(PurePosixPath(name).with_name(METADATA)) for name in described)
    small = [*described, *notes]
    root = remote.fetch(small)
    folder = Folder.at(root)
    shards = (folder.path / shard.name for shard, _ in folder.first_shards(limit))
    return [*small, *(path.relative_to(root).as_posix() for path in shards)]
