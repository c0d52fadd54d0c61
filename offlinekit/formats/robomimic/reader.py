"""Reads a file of robomimic, robosuite, MimicGen, Isaac Lab or LIBERO."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from offlinekit.core import paths
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.core.manifest import Source
from offlinekit.core.types import TEXT, BoolArray, Json
from offlinekit.formats.episodic.assembly import assemble
from offlinekit.formats.probe import Probe
from offlinekit.formats.robomimic.columns import json_object
from offlinekit.formats.robomimic.demos import Demos
from offlinekit.formats.robomimic.metadata import env_name, read_metadata
from offlinekit.storage.hdf5.tree import Group


@dataclass(frozen=True, eq=False)
class _DemoFile:
    demos: Demos

    @property
    def files(self) -> Iterable[Path]:
        return self.demos.file.files

    @property
    def stamp(self) -> str:
        return self.demos.file.stamp

    def close(self) -> None:
        self.demos.close()


def read_file(probe: Probe) -> Dataset:
    root = probe.require_hdf5()
    if "data" not in root:
        raise DataError(f"{probe.name}: there is no group `data` of demos in it. Check --from.")
    demos = Demos(root.file, probe.options)
    metadata = read_metadata(root, demos.data, set(demos.names))
    dataset = assemble(
        demos,
        demos.names,
        name=probe.name,
        source=Source(probe.base_name, "robomimic", root.file.size, env_name(metadata)),
        options=probe.options,
        inputs=(_DemoFile(demos),),
    )
    kept = dataset.columns["source_episode"]
    (source,) = dataset.manifest.sources
    source = replace(source, details={**source.details, **_details(demos, demos.names[kept[0]])})
    dataset = replace(
        dataset,
        manifest=replace(dataset.manifest, sources=(source,)),
        episode_masks={name: mask[kept] for name, mask in _masks(root, demos.names).items()},
        metadata=metadata,
    )
    if {"problem_info", "macros_image_convention"} <= metadata.keys():
        log.warning(
            f"{probe.name}: LIBERO records each obs after the action of its row, not before it. "
            "They are paired as stored, which is how LIBERO trains."
        )
    return _with_shared_instruction(dataset)


def _details(demos: Demos, first: str) -> Json:
    """Say what was chosen, and return what the export needs to put the arrays back."""
    demo, layout, where = demos.open(first), demos.layout, demos.file.name
    details: Json = {
        "demos": len(demos.names),
        "observations": layout.observations,
        "has_next_obs": "next_obs" in demo.group,
        "value_arrays": list(demo.value_arrays()),
    }
    if layout.observations == "states":
        details["states_after_steps"] = demo.has_states_after_steps
        starting = ", starting from initial_state" if demo.has_states_after_steps else ""
        log.warning(f"{where} has no obs: its simulator states are the observations{starting}.")
    if layout.actions != "actions" and layout.actions in demo.group:
        log.info(f"{where} has no actions array: its action_dict gives the actions.")
    return details


def _masks(root: Group, demos: list[str]) -> dict[str, BoolArray]:
    """A filter key lists demos by name."""
    masks = {}
    for path, leaf in root.group("mask").leaves().items() if "mask" in root else ():
        if 0 not in leaf.shape and (not leaf.is_plain or leaf.dtype != TEXT):
            log.warning(f"{leaf.where} is not a list of demo names, and was left out.")
            continue
        listed = {as_text(name) for name in leaf.load().flat}
        if unknown := sorted(listed.difference(demos), key=paths.natural_key):
            log.warning(f"{leaf.where} lists demos that are not in the file: {listing(unknown)}.")
        name = paths.escape(path) if "/" in path else path
        masks[name] = np.array([demo in listed for demo in demos])
    return masks


def _with_shared_instruction(dataset: Dataset) -> Dataset:
    """A LIBERO file has one instruction for all its demos, sometimes in quotes or in pieces."""
    text = json_object(dataset.metadata.get("problem_info")).get("language_instruction")
    text = "".join(map(str, text)) if isinstance(text, list) else text
    if "language" in dataset.columns or not isinstance(text, str) or not text:
        return dataset
    language = np.full(dataset.episodes, as_text(text.strip('"')), TEXT)
    return replace(dataset, columns={**dataset.columns, "language": language})
