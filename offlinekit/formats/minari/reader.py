"""Opens a Minari dataset of any layout and storage."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset, Input
from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.feedback import log
from offlinekit.core.types import TEXT, Json
from offlinekit.formats.episodic.assembly import assemble
from offlinekit.formats.minari import layout
from offlinekit.formats.minari.arrow import TableEpisodes
from offlinekit.formats.minari.description import Description
from offlinekit.formats.minari.hdf5 import Hdf5Episodes, OpenFile
from offlinekit.formats.minari.spaces import Declared
from offlinekit.formats.minari.tables import BATCH_ROWS, library
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import InputFile, read_json
from offlinekit.storage.hdf5.opening import is_hdf5
from offlinekit.storage.hdf5.tree import Hdf5File

_MOST_MISSING_EPISODES = 100_000


def read(probe: Probe) -> Dataset:
    options = probe.options
    folder, main_file = _locate(probe)
    # A file under another name is not the one that a metadata.json beside it describes.
    is_whole = main_file is None or main_file.name.lower() == layout.MAIN_FILE
    metadata_file = layout.find(folder, layout.METADATA_FILE) if is_whole else None
    description = _description(metadata_file) if metadata_file else None
    storage = (description and description.text("data_format")) or "hdf5"
    home = Path(os.path.abspath(folder))
    home = home.parent if home.name == "data" else home

    shared = [InputFile(metadata_file)] if metadata_file else []
    episodes: Hdf5Episodes | TableEpisodes
    if description and storage in layout.TABLE_STORAGES:
        declared = description.declared(lambda key: paths.escape(as_text(key)))
        name = os.fspath(folder)
        episodes = TableEpisodes(folder.absolute(), name, storage, declared, description.absent)
        library(storage, name)  # Imported once, before the scan forks.
        inputs: tuple[Input, ...] = tuple(shared)
    else:
        file = _main_file(main_file, folder, storage, home, options)
        if description is None:
            values = {key: value.tolist() for key, value in file.root.attrs().items()}
            description = Description(values, file.name)
        declared = description.declared(as_text)
        may_be_jpeg = description.text("minari_version") in (None, "0.5.3")
        episodes = Hdf5Episodes(file, declared, description.absent, options, may_be_jpeg)
        if metadata_file is None or description.values.get("combined_datasets"):
            shared += map(InputFile, episodes.linked_files())
        inputs = (OpenFile(episodes), *shared)
        shared.append(file)

    base_name = as_text(home.name) if is_whole and home != folder.absolute() else probe.base_name
    dataset = assemble(
        episodes,
        _keys(episodes.numbers(), description),
        name=probe.name,
        source=description.source(base_name, sum(file.size for file in shared), storage),
        options=options,
        inputs=inputs,
    )
    _report(dataset, description, storage)
    manifest = replace(dataset.manifest, spaces=_true_spaces(dataset, declared))
    return replace(dataset, manifest=manifest, metadata=description.metadata())


def _locate(probe: Probe) -> tuple[Path, Path | None]:
    """Return the data folder, and the HDF5 file if there is one."""
    if not probe.path.is_dir():
        return probe.path.parent, probe.path
    if (folder := layout.data_folder(probe.path)) is None:
        found = layout.collection(probe.path)
        if len(found) > 1:
            raise DataError(
                f"{probe.name}: this holds {len(found):,} Minari datasets. "
                f"Name one of {listing(found, 6)}."
            )
        if not found or (folder := layout.data_folder(found[0])) is None:
            raise DataError(
                f"{probe.name}: this is not a Minari dataset: it has neither "
                f"data/{layout.MAIN_FILE} nor data/{layout.METADATA_FILE}. Check the path."
            )
        log.info(f"{probe.name}: reading {found[0].relative_to(probe.path)}, its one dataset.")
    return folder, layout.find(folder, layout.MAIN_FILE)


def _description(file: Path) -> Description:
    values = read_json(file)
    if not isinstance(values, dict):
        raise DataError(f"{file}: this is not a JSON object. Copy or download the dataset again.")
    return Description(values, os.fspath(file))


def _main_file(
    path: Path | None, folder: Path, storage: str, home: Path, options: ReadOptions
) -> Hdf5File:
    if storage != "hdf5":
        raise DataError(
            f"{folder / layout.METADATA_FILE}: data_format is {storage!r}, where hdf5, arrow or "
            "parquet belongs. Correct it, or upgrade offlinekit."
        )
    if path is None:
        lacking = layout.METADATA_FILE if (folder / "0").is_dir() else layout.MAIN_FILE
        raise DataError(f"{folder}: {lacking} is missing. Copy or download the dataset again.")
    if not is_hdf5(path):
        is_pointer = Probe(path, options).head.startswith(b"version https://git-lfs")
        raise DataError(
            f"{path}: this is a Git LFS pointer, not the data. Run: git lfs pull"
            if is_pointer
            else f"{path}: this is not an HDF5 file. Copy or download the dataset again."
        )
    return Hdf5File(path, (home, layout.root_folder(), *options.allow_links))


def _keys(numbers: list[int], description: Description) -> range:
    """Minari numbers episodes from 0 with no gaps, so any that is missing is a bad episode."""
    stated = description.total_episodes
    count = max(max(numbers, default=-1) + 1, stated or 0)
    if count - len(numbers) > _MOST_MISSING_EPISODES:
        raise DataError(
            f"{description.where}: there should be {count:,} episodes, but there are "
            f"{len(numbers):,}. Copy or download the dataset again."
        )
    if stated is not None and count > stated:
        log.warning(
            f"{description.where} counts {counted(stated, 'episode')}, but there are more, as "
            f"after an interrupted recording. Reading all {len(numbers):,}."
        )
    return range(count)


def _report(dataset: Dataset, description: Description, storage: str) -> None:
    for group, key in (("observations", "flatten_observation"), ("actions", "flatten_action")):
        if description.values.get(key) is True:
            log.info(f"{dataset.name}: Minari 0.3 flattened the {group}; they stay one vector.")
    long = dataset.columns["source_episode"][dataset.lengths + 1 >= 2 * BATCH_ROWS]
    if storage in layout.TABLE_STORAGES and len(long):
        log.warning(
            f"{dataset.name}: Minari may have shuffled the steps of episode {listing(long, 6)} "
            f"when it wrote them, in blocks of {BATCH_ROWS:,}. Look for jumps with "
            "`offlinekit check`, and record episodes this long as HDF5."
        )


def _true_spaces(dataset: Dataset, declared: Mapping[str, Declared]) -> dict[str, Json]:
    """Return the spaces of the fields that were read, but for those that the data contradicts."""
    spaces = {}
    for path in (path for path in dataset.fields if path in declared):
        field, (row_shape, space) = dataset[path], declared[path]
        if field.row_shape == row_shape and (field.dtype == TEXT) == (space["type"] == "Text"):
            spaces[path] = space
        else:
            log.warning(
                f"{dataset.name}: left out the space of {path}: it is a {space['type']} of shape "
                f"{row_shape}, but the rows are {field.kind} of shape {field.row_shape}."
            )
    return spaces
