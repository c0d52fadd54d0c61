"""Reads and writes a flat HDF5 file that uses D4RL's names."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from offlinekit.base.messages import Setting, counted, log
from offlinekit.base.types import PathLike, Shape
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import export, record, seal
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.arrays.reader import read_flat_hdf5
from offlinekit.formats.d4rl.catalogue import Entry, entry_for_file
from offlinekit.formats.d4rl.published import is_published
from offlinekit.formats.format import Probe, Written
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Leaf, load_all
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.media.pictures import recognised
from offlinekit.storage.outputs import atomic_file

_ENDS = "episode_terminals"


def detect(probe: Probe[FlatOptions]) -> bool:
    """Whether the file has `observations` and `terminals`, with a row of each per step.

    Episode marks, T+1 observations and an axis of environments are left to the `arrays` format.
    """
    if (seal.record_of(probe.path) or {}).get("format") == "d4rl":
        return True
    if not probe.has("observations", "terminals") or probe.options.axes == "episodes,steps":
        return False
    if any(map(probe.has, (aliases.DICE_MARK, *aliases.EPISODE_MARKS))):
        return False
    shapes = _shapes(probe)
    observed, flags = shapes.get("observations"), shapes.get("terminals")
    if not (observed and flags):
        return True
    return observed[0] <= flags[0] and flags[1:] in ((), (1,))


def read(probe: Probe[FlatOptions], entry: Entry | None = None) -> Dataset:
    """`entry` is that of the id which led to this file; otherwise its name is looked up."""
    if probe.record:
        return _read_export(probe)
    source, hints = Source(probe.base_name, "d4rl"), None
    entry = entry or entry_for_file(probe.base_name)
    if entry and not _has_widths_of(entry, probe):
        entry = None
    if probe.options.qlearning_if_d4rl and is_published(probe.require_hdf5(), entry is not None):
        probe.options = replace(probe.options, qlearning=True)
    if entry:
        low, high = entry.scores or (None, None)
        source = replace(source, env_id=entry.id, step_limit=entry.step_limit)
        source = replace(source, ref_min_score=low, ref_max_score=high)
        hints = boundaries_of(entry, probe.options)
    return record.without_itself(read_flat_hdf5(probe, source, hints))


def _read_export(probe: Probe[FlatOptions]) -> Dataset:
    """Its record says where the episodes end, which short ones and their flags may not show."""
    assert probe.record is not None
    root = probe.require_hdf5()
    leaves = root.leaves(most=record.most_arrays(probe))
    metadata = {
        name.removeprefix("metadata/"): leaves.pop(name) for name in paths.under(leaves, "metadata")
    }
    arrays = {name: recognised(leaf, leaf.where) or field_of(leaf) for name, leaf in leaves.items()}
    last_rows = record.lengths_of(probe.record).cumsum() - 1
    variables = {}
    for name, rows in arrays.items():
        if paths.is_under(name, "next_observations"):
            continue
        final = None
        if paths.is_under(name, "observations") and f"next_{name}" in arrays:
            values = views.take(arrays[f"next_{name}"], last_rows)
            final = Final(values, np.ones(len(last_rows), bool))
        variables[_read_back(name)] = Variable(rows, final)
    return record.as_stored(probe, variables, metadata=load_all(metadata), inputs=(root.file,))


def _read_back(name: str) -> str:
    return name if paths.root_of(name) in paths.ROOTS else f"infos/{name}"


def boundaries_of(entry: Entry, options: FlatOptions) -> BoundaryHints:
    # `qlearning_dataset` counts to the registered limit in every family.
    hints = entry.boundaries
    return replace(hints, step_limit=entry.step_limit) if options.qlearning else hints


def _shapes(probe: Probe[FlatOptions]) -> dict[str, Shape]:
    """Return the shapes of those arrays at the root whose names could be ours."""
    root = probe.require_hdf5()
    wanted = set(chain.from_iterable(aliases.ALIASES.values()))
    shapes = {}
    for name in root.names():
        if name.lower() in wanted or name in probe.options.map.values():
            node = root[name]
            if isinstance(node, Leaf):
                shapes[name] = node.shape
    return shapes


def _has_widths_of(entry: Entry, probe: Probe[FlatOptions]) -> bool:
    """A file can have a dataset's name and other content, so the name alone is not trusted."""
    shapes = _shapes(probe)
    theirs = aliases.with_aliases(filter(shapes.get, shapes), probe.options.map)
    for name, width in zip(("observations", "actions"), entry.widths or (), strict=False):
        shape = shapes.get(theirs.get(name, ""))
        if shape is None or shape[1:] != (width,):
            found = "no such array" if shape is None else f"rows of shape {shape[1:]}"
            log.info(
                f"{probe.name}: not read as D4RL's {entry.id}, whose {name} have {width} columns: "
                f"it has {found}."
            )
            return False
    return True


def arrays_of(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, Field]:
    arrays = {**dataset.fields, "timeouts": export.closing_timeouts(dataset)}
    followed = _followed(dataset)
    arrays |= {f"next_{path}": dataset.successors(path) for path in followed}
    has_next = export.has_next(dataset, followed)
    if has_next is not None:
        arrays[export.HAS_NEXT] = has_next
    inner = export.inner_terminals(dataset)
    if inner:
        # The flags do not tell where episodes end, so that is written under d3rlpy's name for it.
        arrays[_ENDS] = views.flags_at(dataset.last_rows, dataset.steps)
        log.info(f"{counted(inner, 'terminal')} inside episodes: to find the ends, cut at {_ENDS}.")
    more = export.carried_fields(dataset, carried)
    return export.with_carried(arrays, carried, more, dataset.name)


def _followed(dataset: Dataset) -> list[str]:
    return [path for path in dataset.paths("observations") if dataset.has_final([path]).any()]


def write(
    dataset: Dataset, target: PathLike, compression: str, carried: Mapping[str, str]
) -> Written:
    arrays = arrays_of(dataset, carried)
    with (
        atomic_file(target, dataset.inputs, is_ours=seal.is_unchanged) as path,
        hdf5_output(path, compression) as out,
    ):
        out.write_fields(arrays)
        for key in sorted(dataset.metadata):
            out.write_array(f"metadata/{key}", dataset.metadata[key])

    absent = [name for name in ("observations", "actions", "rewards") if name not in arrays]
    if absent:
        log.info(
            f"D4RL's get_dataset will not load {target}: it needs {' and '.join(absent)} as plain "
            "arrays. "
            + Setting("join", stage="edit")
            + " makes one array of a group, and `derive` can add rewards."
        )
    read_back = {_read_back(name): field for name, field in arrays.items()}
    derived = [_read_back(name) for name in (_ENDS, export.HAS_NEXT) if name not in carried]
    return Written(export.paths_of(dataset, read_back), derived)
