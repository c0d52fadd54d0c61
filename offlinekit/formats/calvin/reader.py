"""Reads stretches of CALVIN's numbered steps as episodes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Form
from offlinekit.formats.arrays.aliases import FLAT_ROOTS
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.frames import ArrayFiles
from offlinekit.formats.arrays.names import renamed, with_own_names
from offlinekit.formats.assemble import Episode, Episodes, assemble
from offlinekit.formats.calvin.layout import ANNOTATIONS, SPANS, CalvinOptions, sides_in
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import InputFile, reading
from offlinekit.storage.numpy.files import open_tree

_FPS = 30.0
_ABSOLUTE, _EULER = Form(motion="absolute"), Form("euler", "absolute", "xyz")
_POSE = (_ABSOLUTE,) * 3 + (_EULER,) * 3
_FORMS = {
    "actions": (*_POSE, _ABSOLUTE),
    "rel_actions": (Form(motion="per-step"),) * 6 + (_ABSOLUTE,),
    # After the pose come the gripper's width, seven joints, and the gripper's last command.
    "robot_obs": _POSE + (_ABSOLUTE,) * 9,
    # A door, a drawer, a button, a switch and two lights, and then three blocks.
    "scene_obs": (_ABSOLUTE,) * 6 + _POSE * 3,
}


class _Span(NamedTuple):
    """The steps of one episode, both ends included."""

    side: str
    folder: Path
    first: int
    last: int
    columns: Mapping[str, str]


def read(probe: Probe[CalvinOptions]) -> Dataset:
    sides = sides_in(probe.path.absolute())
    if not sides:
        raise DataError(f"{probe.name}: it has no {SPANS}, as CALVIN's folders do. Check the path.")
    inputs, spans = [], []
    for side, folder in sides.items():
        annotations = _annotations_to_read(folder, probe)
        file = InputFile(annotations or folder / SPANS)
        with reading(file.name):
            spans += _annotated(file, side, folder) if annotations else _played(file, side, folder)
        inputs.append(file)

    size = sum(file.size for file in inputs)
    source = Source(probe.base_name, "calvin", size=size, fps=_FPS)
    dataset = assemble(_Sequences(probe, spans), source, probe.options, tuple(inputs))
    read_sides = np.array([spans[index].side for index in dataset.columns["source_episode"]])
    return replace(dataset, episode_masks={side: read_sides == side for side in sides if side})


def _annotations_to_read(folder: Path, probe: Probe[CalvinOptions]) -> Path | None:
    found = [folder / name for name in ANNOTATIONS if (folder / name).is_file()]
    sequences = probe.options.sequences
    if found and sequences is None:
        raise DoubtError(
            probe.name,
            "it holds long runs of play, and short windows of them that have an instruction",
            Reading("you want those windows, with their language", sequences="language"),
            Reading("you want all the steps, with none", sequences="play"),
        )
    if sequences == "language" and not found:
        raise DataError(f"{folder} has no {ANNOTATIONS[0]}. Copy or download it again.")
    return found[0] if sequences == "language" else None


def _played(file: InputFile, side: str, folder: Path) -> list[_Span]:
    ends = np.asarray(open_tree(file)).reshape(-1, 2).tolist()
    return [_Span(side, folder, int(first), int(last), {}) for first, last in ends]


def _annotated(file: InputFile, side: str, folder: Path) -> list[_Span]:
    stored = open_tree(file)
    language, spans = stored["language"], []
    windows = zip(stored["info"]["indx"], language["ann"], language["task"], strict=True)
    for (first, last), instruction, task in windows:
        columns = {"language": str(instruction), "task": str(task)}
        spans.append(_Span(side, folder, int(first), int(last), columns))
    return spans


class _Sequences(Episodes):
    batch_size = 4

    def __init__(self, probe: Probe[CalvinOptions], spans: list[_Span]) -> None:
        names = [f"{span.folder.name} {span.first}-{span.last}" for span in spans]
        super().__init__(probe.name, names)
        self.spans, self.given = spans, probe.options.map

    def files(self, index: int) -> Iterable[Path]:
        _, folder, first, last, _ = self.spans[index]
        # The published sets pad the numbers to seven digits, and some older ones to six.
        digits = 6 if (folder / f"episode_{first:06d}.npz").exists() else 7
        for step in range(first, last + 1):
            file = folder / f"episode_{step:0{digits}d}.npz"
            yield file
            if not file.exists():
                return  # A damaged span may be billions of steps long.

    def open(self, index: int) -> Episode:
        files, where = list(self.files(index)), self.place(index)
        if not files or not files[-1].exists():
            lacking = files[-1].name if files else "any step"
            raise DataError(f"{where} lacks {lacking}. Copy or download it again.")
        return _Steps(files, self.spans[index].columns, self.given, where)


class _Steps(Episode):
    def __init__(
        self, files: list[Path], columns: Mapping[str, str], given: Mapping[str, str], where: str
    ) -> None:
        self._files, self._columns = files, columns
        stored = open_tree(InputFile(files[0]))
        # CALVIN's own policies see the robot and the cameras, and give the relative actions.
        own = {"actions": "rel_actions"}
        for name in stored:
            if name == "robot_obs" or name.startswith(("rgb_", "depth_")):
                own[f"observations/{name}"] = name
        if any(paths.root_of(ours) == "observations" for ours in given):
            own = {"actions": "rel_actions"}
        self._names = {}
        for theirs, name in renamed(stored, with_own_names(own, stored, given), where).items():
            self._names[name if paths.root_of(name) in FLAT_ROOTS else f"infos/{name}"] = theirs
        self._arrays: dict[str, Field] = {}

    def length(self) -> int:
        return len(self._files)

    def paths(self) -> Iterable[str]:
        return self._names

    def array(self, path: str) -> Field:
        if path not in self._arrays:
            name = self._names[path]
            rows: Field = ArrayFiles(self._files, name)
            if name in _FORMS and rows.row_shape == (len(_FORMS[name]),):
                rows = views.described(rows, forms=_FORMS[name])
            self._arrays[path] = rows
        return self._arrays[path]

    def columns(self) -> Mapping[str, str]:
        return self._columns
