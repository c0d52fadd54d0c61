"""Reads a file of robomimic, robosuite, MimicGen, Isaac Lab or LIBERO, or a folder of them."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, counted, listing, log, warn
from offlinekit.base.types import TEXT, BoolArray, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import combine
from offlinekit.dataset.manifest import Manifest, Source
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.formats import export, record
from offlinekit.formats.arrays import aliases
from offlinekit.formats.assemble import assemble
from offlinekit.formats.format import Probe
from offlinekit.formats.robomimic import attributes, simulators
from offlinekit.formats.robomimic.demos import WRONG_COUNT, Demos
from offlinekit.formats.robomimic.layout import OWN_NAMES
from offlinekit.formats.robomimic.options import DemoOptions
from offlinekit.storage.hdf5.tree import Group


def read_file(probe: Probe[DemoOptions]) -> Dataset:
    dataset = _read(probe)
    _note_libero(dataset, probe.name)
    return dataset


def read_folder(probe: Probe[DemoOptions], files: list[Path]) -> Dataset:
    """Read files end to end, each as a source of its own, as if each had been named."""
    names = [as_text(file.relative_to(probe.path).as_posix()) for file in files]
    if not files:
        raise DataError(
            "{name}: there are no HDF5 files in it. Check {format} and the path.",
            name=probe.name,
            format=Setting("format"),
        )
    log.info(f"{probe.name}: reading {counted(len(files), 'file')} of demos: {listing(names, 4)}.")
    parts: list[Dataset] = []
    for file, name in zip(files, names, strict=True):
        parts.append(_read(Probe(file, probe.options, os.path.join(probe.name, name)), f"{name}/"))
        if probe.options.limit and sum(part.episodes for part in parts) >= probe.options.limit:
            break
    _note_libero(parts[0], probe.name)
    dataset = combine(parts)
    # The folder is one input, so the record is to show one reading and no joining.
    manifest = Manifest(dataset.manifest.sources)
    return replace(dataset, name=probe.name, manifest=manifest)


def _read(probe: Probe[DemoOptions], prefix: str = "") -> Dataset:
    root = probe.require_hdf5()
    if "data" not in root:
        fix = "Move it away, or name the files of demos one by one."
        if not prefix:
            fix = "Check " + Setting("format") + "."
        raise DataError(f"{probe.name}: there is no group `data` of demos in it. " + fix)
    demos = Demos(root.file, probe.options, prefix)
    metadata = attributes.read_metadata(root, set(demos.groups), record.most_arrays(probe))
    env_id, fps = attributes.env_name(metadata), attributes.steps_per_second(metadata)
    source = Source(probe.base_name, "robomimic", root.file.size, env_id, fps=fps)
    dataset = assemble(demos, source, probe.options, (root.file,))

    kept = dataset.columns["source_episode"]
    masks = {name: mask[kept] for name, mask in _masks(root, demos.groups).items()}
    dataset = _without_counts(replace(dataset, episode_masks=masks, metadata=metadata), demos)
    (source,) = dataset.manifest.sources
    details = source.details | _layout_details(demos, int(kept[0]))
    manifest = replace(dataset.manifest, sources=(replace(source, details=details),))
    dataset = simulators.described(replace(dataset, manifest=manifest), demos.layout)
    dataset = export.with_unknown_successors(dataset)
    return record.without_itself(_with_shared_instruction(dataset))


def _layout_details(demos: Demos, first: int) -> Json:
    """Say which arrays were chosen, and return what the export needs to put them back."""
    demo, names, given = demos.demo(first), demos.layout.names, demos.options.map
    details: Json = {
        "demos": len(demos.names),
        "observations": demos.layout.observations,
        "actions": names.get("actions"),
        "has_next_obs": "next_obs" in demo.group,
        "value_arrays": list(demo.value_arrays()),
    }
    if demos.layout.observations == "states":
        details["states_after_steps"] = demo.has_states_after_steps
        start = ", starting from initial_state" if demo.has_states_after_steps else ""
        if "observations" not in given:
            log.info(f"{demos.where} has no obs: its simulator states are the observations{start}.")
    if names.get("actions") == "action_dict" and "actions" not in given:
        log.info(f"{demos.where} has no actions array: its action_dict gives the actions.")
    expected = (*OWN_NAMES.values(), "states", "action_dict")
    others = {ours: name for ours, name in names.items() if paths.root_of(name) not in expected}
    aliases.report_aliases(demos.where, others, given)
    return details


def _masks(root: Group, demos: list[str]) -> dict[str, BoolArray]:
    """Read the filter keys, each of which lists demos by name."""
    if "mask" not in root:
        return {}
    masks = {}
    for path, leaf in root.group("mask").leaves().items():
        if 0 not in leaf.shape and (not leaf.is_plain or leaf.dtype != TEXT):
            warn("odd-filter-key", f"{leaf.where} is not a list of demo names, and was left out.")
            continue
        listed = {as_text(name) for name in leaf.load().flat}
        unknown = sorted(listed.difference(demos), key=paths.natural_key)
        if unknown:
            warn(
                "absent-demos",
                f"{leaf.where} lists demos that are not in the file: {listing(unknown)}.",
            )
        name = paths.escape(path) if "/" in path else path
        masks[name] = np.array([demo in listed for demo in demos])
    return masks


def _without_counts(dataset: Dataset, demos: Demos) -> Dataset:
    """Warn of the attributes that count steps wrongly, and drop them."""
    columns, missing = dict(dataset.columns), dict(dataset.missing)
    if WRONG_COUNT in columns:
        stated = columns.pop(WRONG_COUNT)
        wrong = np.flatnonzero(~missing.pop(WRONG_COUNT, np.zeros(dataset.episodes, bool)))
        groups = [demos.groups[index] for index in columns["source_episode"]]
        cases = (f"{groups[e]} says {stated[e]:,} and has {dataset.lengths[e]:,}" for e in wrong)
        warn(
            "wrong-num-samples",
            f"{demos.where}: num_samples disagrees with the arrays, which were read as they are: "
            f"{listing(cases, 4)}.",
        )
    elif dataset.episodes == len(demos.names) and not demos.options.flat.has_dummy_rows:
        total = demos.data.attrs(lambda name: name == "total").get("total", np.array(0))
        if total.shape == () and total.dtype.kind in "iu" and total not in (0, dataset.steps):
            warn(
                "wrong-total",
                f"{demos.where}: its attribute total says {total:,} steps, but the demos have "
                f"{dataset.steps:,}. Check that none is missing.",
            )
    return replace(dataset, columns=columns, missing=missing)


def _with_shared_instruction(dataset: Dataset) -> Dataset:
    """A LIBERO file has one instruction for all its demos, sometimes in quotes or in pieces."""
    problem = attributes.json_object(dataset.metadata.get("problem_info"))
    text = problem.get("language_instruction")
    text = "".join(map(str, text)) if isinstance(text, list) else text
    if "language" in dataset.columns or not isinstance(text, str) or not text:
        return dataset
    language = np.full(dataset.episodes, as_text(text.strip('"')), TEXT)
    return replace(dataset, columns={**dataset.columns, "language": language})


def _note_libero(dataset: Dataset, where: str) -> None:
    if {"problem_info", "macros_image_convention"} <= dataset.metadata.keys():
        log.info(
            f"{where}: LIBERO records each obs after the action of its row, not before it. "
            "They are paired as stored, which is how LIBERO trains."
        )
    fields = dataset.fields.items()
    flips = {path: "vertical" for path, field in fields if field.description.upright is False}
    if flips:
        log.info(
            Message(
                "{where}: its pictures are stored upside down, as OpenGL draws them, and are read "
                "so. To turn them upright: {flip}.",
                where=where,
                flip=Setting("flip", flips, stage="edit"),
            )
        )
