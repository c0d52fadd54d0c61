"""Reads a file of robomimic, robosuite, MimicGen, Isaac Lab or LIBERO, or a folder of them."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, counted, listing, log
from offlinekit.base.types import TEXT, BoolArray, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import combine
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.formats.arrays import aliases
from offlinekit.formats.assemble import assemble
from offlinekit.formats.format import Probe
from offlinekit.formats.robomimic import DemoOptions, attributes
from offlinekit.formats.robomimic.demos import WRONG_COUNT, Demos
from offlinekit.formats.robomimic.layout import INITIAL_STATE, OWN_NAMES
from offlinekit.storage.hdf5.tree import Group

_QUATERNIONS, _PICTURES = "the order of quaternions", "the way up of pictures"


def read_file(probe: Probe[DemoOptions]) -> Dataset:
    dataset = _read(probe)
    _note_libero(dataset, probe.name)
    return dataset


def read_folder(probe: Probe[DemoOptions], files: list[Path]) -> Dataset:
    """Read files end to end, each as a source of its own, as if each had been named."""
    names = [as_text(file.relative_to(probe.path).as_posix()) for file in files]
    if not files:
        raise DataError(f"{probe.name}: there are no HDF5 files in it. Check --from and the path.")
    log.info(f"{probe.name}: reading {counted(len(files), 'file')} of demos: {listing(names, 4)}.")
    parts: list[Dataset] = []
    for file, name in zip(files, names, strict=True):
        parts.append(_read(Probe(file, probe.options, os.path.join(probe.name, name)), f"{name}/"))
        if probe.options.limit and sum(part.episodes for part in parts) >= probe.options.limit:
            break
    _note_libero(parts[0], probe.name)
    dataset = combine(parts)
    return replace(dataset, name=probe.name, manifest=replace(dataset.manifest, history=()))


def _read(probe: Probe[DemoOptions], prefix: str = "") -> Dataset:
    root = probe.require_hdf5()
    if "data" not in root:
        fix = "Move it away, or name the files of demos one by one." if prefix else "Check --from."
        raise DataError(f"{probe.name}: there is no group `data` of demos in it. {fix}")
    demos = Demos(root.file, probe.options, prefix)
    metadata = attributes.read_metadata(root, set(demos.groups))
    env_id, fps = attributes.env_name(metadata), attributes.steps_per_second(metadata)
    source = Source(probe.base_name, "robomimic", root.file.size, env_id, fps=fps)
    dataset = assemble(demos, source, probe.options, (root.file,))

    kept = dataset.columns["source_episode"]
    masks = {name: mask[kept] for name, mask in _masks(root, demos.groups).items()}
    dataset = _without_counts(replace(dataset, episode_masks=masks, metadata=metadata), demos)
    (source,) = dataset.manifest.sources
    details = source.details | _layout_details(demos, int(kept[0]))
    if conventions := _conventions(dataset):
        details["conventions"] = conventions
    manifest = replace(dataset.manifest, sources=(replace(source, details=details),))
    return _with_shared_instruction(_described(replace(dataset, manifest=manifest), conventions))


def _layout_details(demos: Demos, first: int) -> Json:
    """Say which arrays were chosen, and return what the export needs to put them back."""
    demo, names, given = demos.demo(first), demos.layout.names, demos.options.map
    details: Json = {
        "demos": len(demos.names),
        "observations": demos.layout.observations,
        "has_next_obs": "next_obs" in demo.group,
        "value_arrays": list(demo.value_arrays()),
    }
    if demos.layout.observations == "states":
        details["states_after_steps"] = demo.has_states_after_steps
        start = ", starting from initial_state" if demo.has_states_after_steps else ""
        if "observations" not in given:
            log.warning(
                f"{demos.where} has no obs: its simulator states are the observations{start}."
            )
    if names.get("actions") == "action_dict" and "actions" not in given:
        log.info(f"{demos.where} has no actions array: its action_dict gives the actions.")
    expected = (*OWN_NAMES.values(), "states", "action_dict")
    others = {ours: name for ours, name in names.items() if paths.root_of(name) not in expected}
    aliases.report_aliases(demos.where, others, given)
    return details


def _masks(root: Group, demos: list[str]) -> dict[str, BoolArray]:
    """Read the filter keys, each of which lists demos by name."""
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


def _without_counts(dataset: Dataset, demos: Demos) -> Dataset:
    """Warn of the attributes that count steps wrongly, and drop them."""
    columns, missing = dict(dataset.columns), dict(dataset.missing)
    if (stated := columns.pop(WRONG_COUNT, None)) is not None:
        wrong = np.flatnonzero(~missing.pop(WRONG_COUNT, np.zeros(dataset.episodes, bool)))
        groups = [demos.groups[index] for index in columns["source_episode"]]
        cases = (f"{groups[e]} says {stated[e]:,} and has {dataset.lengths[e]:,}" for e in wrong)
        log.warning(
            f"{demos.where}: num_samples disagrees with the arrays, which were read as they are: "
            f"{listing(cases, 4)}."
        )
    elif dataset.episodes == len(demos.names) and not demos.options.flat.has_dummy_rows:
        total = demos.data.attrs(lambda name: name == "total").get("total", np.array(0))
        if total.shape == () and total.dtype.kind in "iu" and total not in (0, dataset.steps):
            log.warning(
                f"{demos.where}: its attribute total says {total:,} steps, but the demos have "
                f"{dataset.steps:,}. Check that none is missing."
            )
    return replace(dataset, columns=columns, missing=missing)


def _conventions(dataset: Dataset) -> dict[str, str]:
    """Return what the arrays do not show, and what must agree between files that are joined."""
    conventions, version = {}, dataset.metadata.get(attributes.ISAAC_VERSION)
    if version is not None and version.tolist() == 1:
        conventions[_QUATERNIONS] = "xyzw"
    elif _is_isaac_lab(dataset) and (version is None or version.tolist() == 0):
        conventions[_QUATERNIONS] = "wxyz"
    library = dataset.metadata.get("macros_image_convention")
    if library is not None and any(field.kind == "image" for field in dataset.fields.values()):
        conventions[_PICTURES] = "upside down" if library.tolist() == "opengl" else "upright"
    return conventions


def _is_isaac_lab(dataset: Dataset) -> bool:
    has_initial_state = bool(paths.under(dataset.columns, f"attrs/{INITIAL_STATE}"))
    return has_initial_state or (dataset.manifest.sources[0].env_id or "").startswith("Isaac-")


def _described(dataset: Dataset, conventions: dict[str, str]) -> Dataset:
    """Record when the simulator's states were taken, and the columns of Isaac Lab's poses."""
    fields = dict(dataset.fields)
    for path in dataset.paths("infos/states"):
        if path not in dataset.finals and _is_isaac_lab(dataset):
            fields[path] = views.described(fields[path], timing="after")
        elif "attrs/model_file" in dataset.columns:  # robosuite's, or a relative's.
            fields[path] = views.described(fields[path], timing="before")
    if order := conventions.get(_QUATERNIONS):
        names = ("x", "y", "z", *(f"q{axis}" for axis in order))
        for path, field in fields.items():
            if path.endswith("/root_pose") and field.row_shape == (len(names),):
                fields[path] = views.described(field, names=names, units=(*"mmm", *[""] * 4))
    if _PICTURES in conventions:
        for path, field in fields.items():
            if field.kind == "image":
                fields[path] = views.described(field, upright=conventions[_PICTURES] == "upright")
    return dataset.with_rows(fields)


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
    if _conventions(dataset).get(_PICTURES) == "upside down":
        pictures = (path for path, field in dataset.fields.items() if field.kind == "image")
        flips = " ".join(f"--flip {path}=vertical" for path in pictures)
        log.info(
            f"{where}: its pictures are stored upside down, as OpenGL draws them, and are read so. "
            f"To turn them upright: `offlinekit edit {flips}`."
        )
