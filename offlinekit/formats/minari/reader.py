"""Opens a Minari dataset of any layout and storage."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from offlinekit.base.messages import DataError, Setting, listing, log, warn
from offlinekit.base.types import TEXT, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field
from offlinekit.formats.assemble import assemble
from offlinekit.formats.format import Probe, ReadOptions
from offlinekit.formats.minari import layout
from offlinekit.formats.minari.arrow import BATCH_ROWS, TableEpisodes
from offlinekit.formats.minari.hdf5 import Hdf5Episodes
from offlinekit.formats.minari.meta import Declared, Description
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import InputFile, read_json


def read(probe: Probe[layout.MinariOptions]) -> Dataset:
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
        episodes = TableEpisodes(folder, storage, description)
    else:
        file = _main_file(main_file, folder, storage, home, options)
        if description is None:  # Before 0.5, the root's attributes describe the dataset.
            values = {key: value.tolist() for key, value in file.root.attrs().items()}
            description = Description(values, file.name)
        episodes = Hdf5Episodes(file, description, options)
        shared.insert(0, file)

    base_name = as_text(home.name) if is_whole and home != folder.absolute() else probe.base_name
    source = description.source(base_name, sum(file.size for file in shared), storage)
    dataset = replace(assemble(episodes, source, options, tuple(shared)), name=probe.name)
    if storage in layout.TABLE_STORAGES and not options.trust_order:
        _require_known_order(dataset)
    _report(dataset, description)
    fields = {path: _described(dataset, path, description) for path in dataset.fields}
    for path, space in _true_spaces(dataset, episodes.declared).items():
        fields[path] = views.described(fields[path], space=space)
    return replace(dataset.with_rows(fields), metadata=description.metadata())


def _described(dataset: Dataset, path: str, description: Description) -> Field:
    field = dataset[path]
    # Infos of T+1 rows start at the reset. Those of T rows are what each step returned.
    if paths.root_of(path) == "infos" and path not in dataset.finals:
        field = views.described(field, timing="after")
    try:
        stated = description.of_field(path)
        return views.described(field, **stated) if stated else field
    except (ValueError, TypeError, AttributeError) as error:
        log.info(f"{description.where}: left out its description of {path} ({error}).")
        return field


def _locate(probe: Probe) -> tuple[Path, Path | None]:
    """Return the data folder, and the HDF5 file if there is one."""
    if not probe.path.is_dir():
        return probe.path.parent, probe.path
    folder = layout.data_folder(probe.path)
    if folder is None:
        found = layout.collection(probe.path)
        if len(found) > 1:
            raise DataError(
                f"{probe.name}: this holds {len(found):,} Minari datasets. "
                f"Name one of {listing(found, 6)}."
            )
        folder = layout.data_folder(found[0]) if found else None
        if folder is None:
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


def _report(dataset: Dataset, description: Description) -> None:
    for group, key in (("observations", "flatten_observation"), ("actions", "flatten_action")):
        if description.values.get(key) is True:
            log.info(f"{dataset.name}: Minari 0.3 flattened the {group}; they stay one vector.")


def _require_known_order(dataset: Dataset) -> None:
    """Nothing in the files tells two whole blocks of an episode apart."""
    long = dataset.columns["source_episode"][dataset.lengths + 1 >= 2 * BATCH_ROWS]
    if len(long):
        raise DataError(
            "{name}: Minari may have stored episode {long} out of order, in blocks of {rows:,} "
            "steps. To take them as they lie, use {trust}, and look for jumps with `offlinekit "
            "check`. Record episodes this long as HDF5.",
            name=dataset.name,
            long=listing(long, 6),
            rows=BATCH_ROWS,
            trust=Setting("trust_order", True),
        )


def _true_spaces(dataset: Dataset, declared: Mapping[str, Declared]) -> dict[str, Json]:
    """Return the spaces of the fields that were read, but for those that the data contradicts."""
    spaces = {}
    for path, field in dataset.fields.items():
        if path not in declared:
            continue
        row_shape, space = declared[path]
        if field.row_shape == row_shape and (field.dtype == TEXT) == (space["type"] == "Text"):
            spaces[path] = space
        else:
            warn(
                "unfitting-space",
                f"{dataset.name}: left out the space of {path}: it is a {space['type']} of shape "
                f"{row_shape}, but the rows are {field.kind} of shape {field.row_shape}.",
            )
    return spaces
