"""Reads an HDF5 file of flat arrays, whatever they are called."""

from collections.abc import Mapping
from dataclasses import replace

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.manifest import Source
from offlinekit.formats.flat.assembly import flat_dataset
from offlinekit.formats.flat.boundaries import Known
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.flat.renaming import sort_arrays
from offlinekit.formats.probe import Probe
from offlinekit.storage.hdf5.fields import field_of, retained_field_of


def read_flat_hdf5(
    probe: Probe[FlatOptions],
    source: Source,
    mapping: Mapping[str, str],
    known: Known | None = None,
) -> Dataset:
    """`mapping` gives the file's name for each of ours that it spells otherwise."""
    root, options = probe.require_hdf5(), probe.options
    # D4RL's `virtual/` holds slices of the arrays that are read anyway.
    leaves = root.leaves(skip=lambda path: path == "virtual")
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    field_paths, metadata_paths = sort_arrays(shapes, mapping, probe.name)

    arrays: dict[str, Field] = {}
    for name, path in field_paths.items():
        if not leaves[path].is_plain and paths.root_of(name) == "infos":
            log.warning(f"{probe.name}: left out {path}, of type {leaves[path].stored_dtype}.")
            continue
        # Finding boundaries, statistics and final values each pass over these before the writer.
        read_again = paths.root_of(name) in ("observations", "actions", "rewards")
        arrays[name] = (retained_field_of if read_again else field_of)(leaves[path])

    metadata = {f"attrs/{paths.escape(name)}": value for name, value in root.attrs().items()}
    for name, path in metadata_paths.items():
        if leaves[path].is_plain:
            metadata[name] = leaves[path].load()
        else:
            log.warning(f"{probe.name}: left out {path}, of type {leaves[path].stored_dtype}.")
    return flat_dataset(
        arrays,
        name=probe.name,
        source=replace(source, size=root.file.size),
        options=options,
        inputs=(root.file,),
        metadata=metadata,
        known=known,
    )
