"""What the files of a folder stand for: a field each, an episode each, or both."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offlinekit.core import paths
from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.formats.arrays import loading
from offlinekit.formats.arrays.naming import has_observations
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import InputFile, reading
from offlinekit.storage.hdf5.opening import is_hdf5
from offlinekit.storage.hdf5.tree import Hdf5File

_ENDINGS = (".npy", ".npz", ".pkl", ".pickle", ".pkl.gz", ".h5", ".hdf5")
_NUMBERED = re.compile(r"(?P<before>\D*?)[-_. ]*(?P<number>\d+)[-_. ]*(?P<after>\D*)")


def is_numbered(name: str) -> bool:
    return any(character.isdigit() for character in name)


def _listing(folder: Path) -> list[Path]:
    # Hidden files include the `._name.npy` that macOS leaves beside each file.
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(visible, key=lambda path: (paths.natural_key(path.name.lower()), path.name))


def array_files(folder: Path) -> list[Path]:
    return [p for p in _listing(folder) if p.name.lower().endswith(_ENDINGS) and not p.is_dir()]


def field_files(folder: Path) -> dict[str, Path]:
    """Return the `.npy` files, by stem."""
    return {path.stem: path for path in array_files(folder) if path.suffix.lower() == ".npy"}


def episode_folders(folder: Path) -> list[Path]:
    """Return the numbered folders in this one, if any of them holds `.npy` files."""
    found = [path for path in _listing(folder) if is_numbered(path.name) and path.is_dir()]
    return found if any(map(field_files, found)) else []


@dataclass(frozen=True, eq=False)
class FileEpisodes:
    labels: Sequence[str]
    # Each episode's one file, or its files by the field that they hold.
    places: Sequence[Path | Mapping[str, Path]]
    options: FlatOptions
    shared: Mapping[str, Any] = field(default_factory=dict)

    def tree(self, index: int) -> Any:
        place = self.places[index]
        if not isinstance(place, Path):
            return loading.open_files(place, self.options)[1]
        with reading(str(place)):
            if is_hdf5(place):
                return loading.hdf5_tree(Hdf5File(place, self.options.allow_links).root)
        return loading.file_tree(InputFile(place), _split(place.stem)[0], self.options)

    def files(self, index: int) -> Iterable[Path]:
        place = self.places[index]
        return [place] if isinstance(place, Path) else place.values()


def episodes_in(probe: Probe[FlatOptions]) -> FileEpisodes | None:
    """Return the episodes of a folder in natural order; None if it has a file per field."""
    folder, given = probe.path.absolute(), probe.options.map
    files, fields = array_files(folder), field_files(folder)
    if has_observations(fields, given):
        _report_ignored(probe, files, [fields])
        return None
    places: Mapping[str, Path | Mapping[str, Path]]
    if numbered := _by_number(fields, given):
        _report_ignored(probe, files, numbered.values())
        places = numbered
    elif files:
        places = {path.name: path for path in files}
    elif folders := episode_folders(folder):
        places = {path.name: field_files(path) for path in folders}
    else:
        raise DataError(f"{probe.name}: it holds no .npy, .npz or pickle files. Check the path.")
    return FileEpisodes([as_text(label) for label in places], [*places.values()], probe.options)


def _report_ignored(
    probe: Probe[FlatOptions], files: list[Path], used: Iterable[Mapping[str, Path]]
) -> None:
    read = {path for group in used for path in group.values()}
    if ignored := [path.name for path in files if path not in read]:
        log.warning(f"{probe.name}: read a .npy file per field, and ignored {listing(ignored)}.")


def _split(stem: str) -> tuple[str, str | None]:
    """Return the field and the episode that `obs_12` or `ep12_obs` names."""
    if not (match := _NUMBERED.fullmatch(stem)):
        return stem, None
    if match["after"]:
        return match["after"], match["before"] + match["number"]
    return match["before"] or "array", match["number"]


def _by_number(fields: Mapping[str, Path], given: Mapping[str, str]) -> dict[str, dict[str, Path]]:
    """Group `obs_1.npy` with `act_1.npy`, if the files are so named."""
    episodes: dict[str, dict[str, Path]] = {}
    for stem, path in fields.items():
        name, episode = _split(stem)
        if episode is not None:
            episodes.setdefault(episode, {})[name] = path
    names = {name for episode in episodes.values() for name in episode}
    if len(names) < 2 or not has_observations(names, given):
        return {}
    return {f"episode {name}": episodes[name] for name in sorted(episodes, key=paths.natural_key)}
