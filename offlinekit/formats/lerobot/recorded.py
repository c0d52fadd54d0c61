"""What a dataset that was read from LeRobot remembers, so that an export changes nothing else."""

import json
from collections.abc import Iterable, Mapping

import numpy as np

from offlinekit.base.types import TEXT, Array, BoolArray, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import source_metadata
from offlinekit.dataset.splits import held_out_masks
from offlinekit.edits.columns import Rename
from offlinekit.fields.dtypes import held
from offlinekit.formats.lerobot.meta import Feature, Meta, as_object, splits_in

# The metadata that holds two of the source's files, as text, and its lists of texts.
_INFO, _MODALITY = "lerobot/info.json", "lerobot/modality.json"
_LISTS = {"task": "lerobot/tasks", "subtask": "lerobot/subtasks"}


def metadata_of(meta: Meta, tasks: Mapping[int, str]) -> dict[str, Array]:
    metadata = {_INFO: held(json.dumps(meta.info))}
    if meta.modality:
        metadata[_MODALITY] = held(json.dumps(meta.modality))
    for name, texts in (("task", tasks), ("subtask", meta.subtasks)):
        if len(texts) > 1:
            metadata[_LISTS[name]] = np.array([texts[number] for number in sorted(texts)], TEXT)
    return metadata


def is_ours(key: str) -> bool:
    """Whether an array of metadata is one of those above, of a lone source or in a mixture."""
    return key.endswith((_INFO, _MODALITY, *_LISTS.values()))


class Recorded:
    """What the sources of a dataset said of themselves. All is empty unless they are LeRobot's.

    Attributes:
        keys: The key that each field was read from, by the path that it was given.
        info: The first source's info.json.
        modality: GR00T's modality.json, if all the sources have the same.
    """

    def __init__(self, dataset: Dataset) -> None:
        sources = dataset.manifest.sources
        self._edits = sources[0].edits
        self._metadata = [source_metadata(dataset, number) for number in range(len(sources))]
        self.keys: dict[str, str] = {}
        if all(source.format == "lerobot" for source in sources):
            self.keys = dict(sources[0].details.get("keys", {}))
        self.info: Json = {}
        if all(_INFO in each for each in self._metadata):
            self.info = as_object(json.loads(str(self._metadata[0][_INFO])))
        modalities = {str(each.get(_MODALITY, "{}")) for each in self._metadata}
        self.modality = as_object(json.loads(modalities.pop())) if len(modalities) == 1 else {}

    @property
    def entries(self) -> Json:
        return as_object(self.info.get("features"))

    def feature(self, key: str, path: str | None = None) -> Feature | None:
        """Return the source's feature that a field was read as, or else the one of this key."""
        for candidate in (self.keys.get(self._path_as_read(path or "")), key):
            if candidate in self.entries:
                return Feature(candidate, path or "", as_object(self.entries[candidate]), {})
        return None

    def _path_as_read(self, path: str) -> str:
        for edit in reversed(self._edits):
            if isinstance(edit, Rename) and path in edit.new:
                path = edit.old[edit.new.index(path)]
        return path

    def in_order(self, name: str, texts: Iterable[str]) -> list[str]:
        """Return each `task` or `subtask` once: in the sources' order, and then the new ones."""
        places: dict[str, int] = {}
        for metadata in self._metadata:
            for text in metadata.get(_LISTS[name], ()):
                places.setdefault(text, len(places))
        return sorted(dict.fromkeys(texts), key=lambda text: places.get(text, len(places)))


def own_splits(dataset: Dataset) -> dict[str, BoolArray]:
    """Return the splits of a LeRobot source, if each episode is still in just one of them."""
    names = list(splits_in(Recorded(dataset).info))
    if not names or any(name not in dataset.episode_masks for name in names):
        return {}
    splits = {name: dataset.episode_masks[name] for name in names}
    for name in held_out_masks(dataset):
        splits.setdefault(name, dataset.episode_masks[name])
    return splits if (np.sum(list(splits.values()), axis=0) == 1).all() else {}
