"""Reads home-made arrays: opens them as a tree, infers its layout, and assembles the dataset."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import IndexArray
from offlinekit.dataset import splits
from offlinekit.dataset.dataset import Dataset, Final, Input, Variable
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths
from offlinekit.formats.arrays import episodes, files
from offlinekit.formats.arrays.aliases import DICE_MARK
from offlinekit.formats.arrays.layout import Apart, EndToEnd, Known, infer_layout
from offlinekit.formats.arrays.names import name_flattened
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.arrays.recut import recut
from offlinekit.formats.assemble import assemble
from offlinekit.formats.assemble.breaks import NO_ROWS
from offlinekit.formats.assemble.flat import as_qlearning, assemble_flat
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.numpy.files import container_of
from offlinekit.storage.numpy.trees import Arrays

# These are zip archives, as an `.npz` is.
_WORKBOOKS = (".xlsx", ".xlsm", ".ods")
_PATH_OF_FRAME = re.compile(r"\.(png|jpe?g|npy|npz|bmp|tiff?|webp|pt|mp4)$", re.IGNORECASE)


def detect(probe: Probe[FlatOptions]) -> bool:
    if probe.path.is_dir():
        return bool(files.array_files(probe.path) or files.episode_folders(probe.path))
    if probe.path.suffix.lower() in _WORKBOOKS:
        return False
    return probe.hdf5 is not None or container_of(probe.path) is not None


def read(probe: Probe[FlatOptions]) -> Dataset:
    name, options = probe.name, probe.options
    tree, inputs = _open(probe)
    if isinstance(tree, Mapping) and DICE_MARK in tree and options.format is None:
        raise DataError(
            "{name}: this is a dice export, which has lost its timeouts and some last rows. Use "
            "the file that it was exported from, or read its rows as they are: {arrays}.",
            name=name,
            arrays=Setting("format", "arrays"),
        )
    source = Source(probe.base_name, "arrays", size=sum(file.size for file in inputs))
    dataset = read_tree(tree, name=name, source=source, options=options, inputs=inputs)
    _refuse_paths_of_frames(dataset)
    return _with_split_by_name(dataset)


def _open(probe: Probe[FlatOptions]) -> tuple[Any, tuple[InputFile, ...]]:
    """Return what a file or folder holds, and the files that all its episodes share."""
    name, options = probe.name, probe.options
    if probe.path.is_dir():
        folder = probe.path.absolute()
        parts = files.episodes_in_folder(folder, options, name)
        if parts is not None:
            return parts, ()
        fields = files.field_files(files.array_files(folder), options)
        tree, inputs = files.open_fields(fields, options)
        return files.with_frames(tree, folder, name), inputs
    root = probe.hdf5
    if root is not None:
        groups = files.episodes_in_hdf5(root, options, name)
        return groups or files.hdf5_tree(root, cached=True), (root.file,)
    file = InputFile(probe.path, name)
    return files.file_tree(file, probe.path.stem, options), (file,)


def _refuse_paths_of_frames(dataset: Dataset) -> None:
    for path in dataset.paths("observations"):
        first = dataset[path][:1].flat[0] if dataset[path].kind == "text" else ""
        if _PATH_OF_FRAME.search(first):
            raise DataError(
                "{name}: {path} holds the paths of files such as {first!r}, and data may not name "
                "files to read. Put the frames in a folder beside it, load them and use "
                "offlinekit.from_episodes in Python, or leave them out with {drop}.",
                name=dataset.name,
                path=path,
                first=first,
                drop=Setting("drop", path),
            )


def _with_split_by_name(dataset: Dataset) -> Dataset:
    """Keep `val.npz` apart from `train.npz`, where some files or groups are named as held out."""
    names, inverse = np.unique(dataset.columns.get("name", []), return_inverse=True)
    is_held_out = np.array([splits.is_held_out(name) for name in names.tolist()], bool)
    if not is_held_out.any() or not any(splits.is_training(name) for name in names.tolist()):
        return dataset
    is_test = np.array(["test" in name.lower() for name in names.tolist()])
    sides = {"train": ~is_held_out, "valid": is_held_out & ~is_test, "test": is_held_out & is_test}
    masks = {side: chosen[inverse] for side, chosen in sides.items() if chosen.any()}
    return replace(dataset, episode_masks=masks)


def read_flat_hdf5(
    probe: Probe[FlatOptions], source: Source, hints: BoundaryHints | None = None
) -> Dataset:
    """Read an HDF5 file that is known to have a row per step, as D4RL's have."""
    root = probe.require_hdf5()
    arrays: Arrays = {}
    for key, value in root.attrs().items():
        arrays[f"metadata/attrs/{paths.escape(key)}"] = value
    faults = {}
    # D4RL's `virtual/` holds slices of the arrays that are read anyway.
    for path, leaf in root.leaves(skip=lambda path: path == "virtual").items():
        # Finding boundaries, statistics and final values each pass over these.
        is_read_again = paths.root_of(path) in ("observations", "actions", "rewards", *paths.FLAGS)
        array = files.array_of(leaf, cached=is_read_again)
        if array.dtype.kind == "V":
            faults[path] = f"it is of type {leaf.stored_dtype}"
        else:
            arrays[path] = array
    return read_tree(
        name_flattened(arrays, faults, probe.options, probe.name),
        name=probe.name,
        source=replace(source, size=root.file.size),
        options=probe.options,
        inputs=(root.file,),
        hints=hints,
    )


def read_tree(
    tree: Any,
    *,
    name: str,
    source: Source,
    options: FlatOptions,
    inputs: tuple[Input, ...] = (),
    lengths: IndexArray | None = None,
    ends: IndexArray = NO_ROWS,
    hints: BoundaryHints | None = None,
) -> Dataset:
    """Make a dataset of arrays in any layout that this format knows. Other formats call this.

    Args:
        tree: Nested dicts and lists, in which a `Field` is read only when its rows are needed.
            It may also be `EpisodeTrees`, or `NamedArrays` that are known to be flat.
        name: How messages refer to it.
        source: What the manifest is to say of it.
        options: The reading options.
        inputs: The files that it is read from, other than those of single episodes.
        lengths: The steps of each episode, if the caller knows them.
        ends: For flat arrays: rows that end an episode whatever the flags say.
        hints: For flat arrays: what else is known of their boundaries.
    """
    known = Known(lengths, ends, hints or BoundaryHints())
    # A part may turn out to be a batch, and then an item of the batch to be a longer run.
    for _ in range(3):
        try:
            layout = infer_layout(tree, options, name, known)
            if isinstance(layout, Apart):
                dataset = recut(_assemble_apart(layout, source, inputs), options)
            else:
                dataset = _assemble_end_to_end(layout, name, source, options, inputs)
            return replace(dataset, metadata=layout.metadata)
        except episodes.SeveralEpisodesError as error:
            if known.several_in is None:
                known = replace(known, several_in=int(error.message))
            else:
                options = replace(options, boundaries="flags")
    raise DataError(f"{name} holds episodes within episodes. Name its files as inputs, one by one.")


def _assemble_apart(layout: Apart, source: Source, inputs: tuple[Input, ...]) -> Dataset:
    conventions = layout.episodes.conventions
    while True:
        try:
            dataset = assemble(layout.episodes, source, conventions.options, inputs)
        except episodes.NotPerStepError as error:
            conventions.constant.add(error.message)
        else:
            return episodes.reviewed(dataset, layout.episodes)


def _assemble_end_to_end(
    layout: EndToEnd, name: str, source: Source, options: FlatOptions, inputs: tuple[Input, ...]
) -> Dataset:
    source = replace(
        source,
        size=source.size + sum(file.size for file in layout.files),
        details={**source.details, "boundaries": layout.rule},
        step_limit=options.max_episode_steps or source.step_limit,
        independent=layout.rule == "independent",
        skipped=(*source.skipped, *layout.skipped),
    )
    inputs = (*inputs, *layout.files)
    dataset = assemble_flat(layout.fields, layout.cuts, name, source, options, inputs)
    if options.qlearning:
        return as_qlearning(dataset)
    variables = dict(dataset.variables)
    for path, values in layout.finals.items():
        if path in variables:
            variables[path] = Variable(dataset[path], Final(values, np.ones(len(values), bool)))
    columns = {**dataset.columns, **layout.columns}
    return replace(dataset, variables=variables, columns=columns, missing=layout.missing)
