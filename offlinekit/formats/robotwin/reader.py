"""Reads RoboTwin's files as its own policies do: each step's action is the next row's joints."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Form
from offlinekit.formats.aloha.layout import swap_red_and_blue
from offlinekit.formats.arrays.files import FileEpisodes, hdf5_tree
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.format import Probe
from offlinekit.formats.robotwin.layout import episode_files
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import read_json

# In this order they make the vector that its policies see and give.
_JOINTS = ("left_arm", "left_gripper", "right_arm", "right_gripper")


def read(probe: Probe[FlatOptions]) -> Dataset:
    files = episode_files(probe.path.absolute())
    if not files:
        raise DataError(f"{probe.name}: it holds no episodeN.hdf5 files. Check the path.")
    source, episodes = Source(probe.base_name, "robotwin"), _Demonstrations(probe, files)
    return read_tree(episodes, name=probe.name, source=source, options=probe.options)


class _Demonstrations(FileEpisodes):
    def __init__(self, probe: Probe[FlatOptions], files: list[Path]) -> None:
        super().__init__(probe.name, {file.name: file for file in files}, probe.options)
        self.recordings = files

    def place(self, index: int) -> str:
        return self.where if len(self.names) == 1 else super().place(index)

    def files(self, index: int) -> Iterable[Path]:
        file = self.recordings[index]
        instructions = file.parent.parent / "instructions" / f"{file.stem}.json"
        return [file, instructions] if instructions.is_file() else [file]

    def whole(self, index: int) -> Any:
        file, *instructions = self.files(index)
        stored = hdf5_tree(Hdf5File(file, self.options.allow_links).root)
        joints = _joints(stored, self.place(index))
        after = views.Runs(np.array([1]), np.array([len(joints) - 1]))
        tree: dict[str, Any] = {"observations/qpos": joints, "actions": views.take(joints, after)}
        for path, values in stored.items():
            if not path.startswith("joint_action/"):
                tree |= _renamed(path, values)
        if instructions:
            tree |= _language(instructions[0])
        return tree


def _joints(stored: dict[str, Any], where: str) -> Field:
    parts: list[Any] = [stored.get(f"joint_action/{name}") for name in _JOINTS]
    if any(part is None for part in parts):
        raise DataError(f"{where} lacks some of {', '.join(_JOINTS)} in joint_action.")
    names = []
    for name, part in zip(_JOINTS, parts, strict=True):
        shape = np.shape(part)[1:]
        names += [f"{name}_{column}" for column in range(shape[0])] if shape else [name]
    joints = ArrayField(np.column_stack([np.asarray(part) for part in parts]))
    return views.described(joints, names=names, forms=(Form(motion="absolute"),) * len(names))


def _renamed(path: str, values: Any) -> dict[str, Any]:
    """What the sensors saw is observed. Calibrations and the poses of the hands are infos."""
    if isinstance(values, Field) and 0 in values.shape:
        return {}  # A sensor that was switched off.
    name = path.removeprefix("observation/")
    if isinstance(values, Field) and values.encoding == "jpeg" and values.row_shape[2:] == (3,):
        values = views.Mapped(swap_red_and_blue, values, description=values.description)
    is_sensed = name.endswith(("rgb", "depth", "pointcloud"))
    return {f"observations/{name}" if is_sensed else name: values}


def _language(path: Path) -> dict[str, str]:
    """An episode has many wordings: those `seen` in training, and `unseen` ones for tests."""
    wordings = read_json(str(path))
    return {"language": wordings["seen"][0], "instructions": json.dumps(wordings)}
