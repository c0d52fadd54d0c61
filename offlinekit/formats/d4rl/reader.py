"""Reads a flat HDF5 file that uses D4RL's names."""

from collections.abc import Mapping
from dataclasses import replace

from offlinekit.core.dataset import Dataset
from offlinekit.core.feedback import log
from offlinekit.core.manifest import Source
from offlinekit.core.types import Shape
from offlinekit.formats.d4rl.catalogue import Entry, entry_for_file
from offlinekit.formats.flat import aliases
from offlinekit.formats.flat.boundaries import BoundaryHints
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.flat.reader import read_flat_hdf5
from offlinekit.formats.probe import Probe
from offlinekit.storage.hdf5.tree import Group, Leaf


def detect(probe: Probe[FlatOptions]) -> bool:
    """What needs more than other names to be read right is left to the `arrays` format."""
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
    root, options, shapes = probe.require_hdf5(), probe.options, _shapes(probe)
    names = [name for name in root.names() if shapes.get(name) != ()]
    if "next_observations" in root and isinstance(following := root["next_observations"], Group):
        names += [f"next_observations/{path}" for path in following.leaves()]
    mapping = aliases.with_aliases(names, options.map)

    source, known = Source(probe.base_name, "d4rl"), None
    entry = entry or entry_for_file(probe.base_name)
    if entry and _fits(entry, {ours: shapes.get(name) for ours, name in mapping.items()}, probe):
        source, known = described(source, entry), boundaries_of(entry, options)
    return read_flat_hdf5(probe, source, known)


def described(source: Source, entry: Entry) -> Source:
    low, high = entry.scores or (None, None)
    return replace(
        source, env_id=entry.id, step_limit=entry.step_limit, ref_min_score=low, ref_max_score=high
    )


def boundaries_of(entry: Entry, options: FlatOptions) -> BoundaryHints:
    # `qlearning_dataset` counts to the registered limit in every family.
    known = entry.boundaries
    return replace(known, step_limit=entry.step_limit) if options.qlearning else known


def _shapes(probe: Probe[FlatOptions]) -> dict[str, Shape]:
    """Return the shapes of those arrays at the root whose names could be ours."""
    root = probe.require_hdf5()
    wanted = {name for names in aliases.ALIASES.values() for name in names}
    names = (n for n in root.names() if n.lower() in wanted or n in probe.options.map.values())
    return {name: node.shape for name in names if isinstance(node := root[name], Leaf)}


def _fits(entry: Entry, shapes: Mapping[str, Shape | None], probe: Probe[FlatOptions]) -> bool:
    for name, width in zip(("observations", "actions"), entry.widths or (), strict=False):
        shape = shapes.get(name)
        if shape is None or shape[1:] != (width,):
            found = "no such array" if shape is None else f"rows of shape {shape[1:]}"
            log.warning(
                f"{probe.name}: not read as D4RL's {entry.id}, whose {name} have {width} columns: "
                f"it has {found}."
            )
            return False
    return True
