"""Reads and writes a flat HDF5 file that uses D4RL's names."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from offlinekit.base.messages import Setting, counted, log
from offlinekit.base.types import PathLike, Shape
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.formats import export
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.arrays.reader import read_flat_hdf5
from offlinekit.formats.d4rl.catalogue import Entry, entry_for_file
from offlinekit.formats.format import Probe
from offlinekit.storage.hdf5.tree import Leaf
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.outputs import atomic_file


def detect(probe: Probe[FlatOptions]) -> bool:
    """Whether the file has `observations` and `terminals`, with a row of each per step.

    Episode marks, T+1 observations and an axis of environments are left to the `arrays` format.
    """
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
    source, hints = Source(probe.base_name, "d4rl"), None
    entry = entry or entry_for_file(probe.base_name)
    if entry and _has_widths_of(entry, probe):
        low, high = entry.scores or (None, None)
        source = replace(source, env_id=entry.id, step_limit=entry.step_limit)
        source = replace(source, ref_min_score=low, ref_max_score=high)
        hints = boundaries_of(entry, probe.options)
    return read_flat_hdf5(probe, source, hints)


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
            log.warning(
                f"{probe.name}: not read as D4RL's {entry.id}, whose {name} have {width} columns: "
                f"it has {found}."
            )
            return False
    return True


def arrays_of(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, Field]:
    arrays = {**dataset.fields, "timeouts": export.closing_timeouts(dataset)}
    arrays |= {f"next_{path}": dataset.successors(path) for path in _followed(dataset)}
    if export.inner_terminals(dataset):
        # The flags do not tell where episodes end, so that is written under d3rlpy's name for it.
        arrays["episode_terminals"] = views.flags_at(dataset.last_rows, dataset.steps)
    more = export.carried_fields(dataset, carried)
    return export.with_carried(arrays, carried, more, dataset.name)


def _followed(dataset: Dataset) -> list[str]:
    return [path for path in dataset.paths("observations") if dataset.has_final([path]).any()]


def write(dataset: Dataset, target: PathLike, compression: str, carried: Mapping[str, str]) -> None:
    arrays = arrays_of(dataset, carried)
    with atomic_file(target, dataset.inputs) as path, hdf5_output(path, compression) as out:
        out.write_fields(arrays)
        for key in sorted(dataset.metadata):
            out.write_array(f"metadata/{key}", dataset.metadata[key])

    inner = export.inner_terminals(dataset)
    if inner:
        log.warning(
            f"{counted(inner, 'terminal')} inside episodes: to find the ends, cut at "
            "episode_terminals."
        )
    unknown = ~dataset.has_final(_followed(dataset))
    export.report_padded(int((unknown & ~dataset["terminals"].take(dataset.last_rows)).sum()))
    absent = [name for name in ("observations", "actions", "rewards") if name not in arrays]
    if absent:
        log.warning(
            f"D4RL's get_dataset will not load {target}: it needs {' and '.join(absent)} as plain "
            "arrays. "
            + Setting("join", stage="edit")
            + " makes one array of a group, and `derive` can add rewards."
        )
