"""Writes DPPO's arrays, and reads an export of them back."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.types import Array, Json, PathLike
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.edits.affine import composed
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import export, record, seal
from offlinekit.formats.arrays import reader as arrays_reader
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import LeftOut, Probe, Written
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.numpy.files import open_arrays, write_npz
from offlinekit.storage.outputs import atomic_file

_LENGTHS = "traj_lengths"
# The arrays whose bounds are stored, and how DPPO's names for those start.
_BOUNDED = {"states": "obs", "actions": "action"}
_BOUNDS = ("obs_min", "obs_max", "action_min", "action_max")
# The path under which each of DPPO's own arrays is read back, before the record renames it.
_READ_BACK = {"states": "observations/states", "actions": "actions", "rewards": "rewards"}


def write(
    dataset: Dataset, target: PathLike, compression: str, carried: Mapping[str, str]
) -> Written:
    if compression == "lzf":
        raise UsageError("An .npz file cannot have " + Setting("compression", "lzf") + ".")
    cameras = [path for path in dataset.paths("observations") if dataset[path].kind == "image"]
    own = _own_arrays(dataset, cameras, carried)
    chosen = export.carried_fields(dataset, carried, (_LENGTHS, *_BOUNDS))
    arrays = export.with_carried(own, carried, chosen, dataset.name)
    for name, field in arrays.items():
        if not field.is_numeric:
            raise DataError(f"{dataset.name}: DPPO loads only numbers, and {name} is {field.kind}.")
    held = export.paths_of(dataset, arrays)
    with atomic_file(target, dataset.inputs, is_ours=seal.is_unchanged) as file:
        others = {_LENGTHS: dataset.lengths, **_bounds(dataset, held, arrays)}
        write_npz(file, {**arrays, **others}, compress=compression == "gzip")

    channels = {} if "images" in carried else _channels(dataset, cameras)
    names = [name for name in arrays if name != "terminals" and not (name == "images" and channels)]
    read_back = {name: _READ_BACK.get(name, f"infos/{name}") for name in names}
    own_paths = {read_back[name]: path for name, path in held.items() if name in read_back}
    own_paths |= {f"observations/images/{number}": path for number, path in enumerate(channels)}
    # What the user passed over, in choosing a state or an action, was left out on purpose.
    accounted_for = [*cameras]
    for name, root in (("states", "observations"), ("actions", "actions")):
        if name in carried:
            accounted_for += dataset.paths(root)
    lost = export.unwritten(dataset, [*arrays.values(), *own.values()])
    return Written(
        own_paths,
        left_out=LeftOut(fields=[path for path in lost if path not in accounted_for]),
        notes={"paths": read_back, "cameras": list(channels.values())},
    )


def _own_arrays(
    dataset: Dataset, cameras: list[str], carried: Mapping[str, str]
) -> dict[str, Field]:
    arrays = {}
    for name, root in (("states", "observations"), ("actions", "actions")):
        parts = [p for p in dataset.paths(root) if dataset[p].is_numeric and p not in cameras]
        if name not in carried:
            export.require_one(dataset, name, parts)
        if parts:
            arrays[name] = export.with_column(dataset[parts[0]])
    if "rewards" in dataset:
        arrays["rewards"] = dataset["rewards"]
    arrays["terminals"] = dataset["terminals"]
    if cameras:
        frames = [_channels_first(dataset[path]) for path in cameras]
        if len({(each.row_shape[1:], each.dtype) for each in frames}) == 1:
            arrays["images"] = views.Mapped(_stacked, *frames)
        elif "images" in carried:
            arrays["images"] = frames[0]
        else:
            raise DataError(
                "{name}: DPPO stacks its cameras, but these differ in size or type. Make them "
                "alike with {resize}, or leave some out with {drop}.",
                name=dataset.name,
                resize=Setting("resize", stage="edit"),
                drop=Setting("drop"),
            )
    return arrays


def _channels_first(frames: Field) -> Field:
    if len(frames.row_shape) == 2:
        return views.reshape_rows(frames, (1, *frames.row_shape))
    if frames.channel_axis == 0:
        return frames
    return views.Mapped(partial(np.moveaxis, source=3, destination=1), frames)


def _stacked(*cameras: Array) -> Array:
    return np.concatenate(cameras, axis=1)


def _channels(dataset: Dataset, cameras: list[str]) -> dict[str, Json]:
    """Return where each camera lies in `images`, and whether its channels came last."""
    found, start = {}, 0
    for path in cameras:
        stop = start + _channels_first(dataset[path]).row_shape[0]
        found[path] = {"start": start, "stop": stop, "were_last": dataset[path].channel_axis != 0}
        start = stop
    return found


def _bounds(
    dataset: Dataset, held: Mapping[str, str], arrays: Mapping[str, Field]
) -> dict[str, Array]:
    """Return the raw values that became -1 and 1, by which DPPO scales live values."""
    bounds = {}
    for name, prefix in _BOUNDED.items():
        if name not in held or dataset.manifest.is_per_source(held[name]):
            continue
        steps = [step for step in dataset.manifest.affines(held[name]) if step.method != "clip"]
        offset, scale = composed(steps) if steps else (np.zeros(()), np.ones(()))
        for end, values in (("min", offset - scale), ("max", offset + scale)):
            bounds[f"{prefix}_{end}"] = np.broadcast_to(values, arrays[name].row_shape).copy()
    return bounds


def read(probe: Probe[FlatOptions]) -> Dataset:
    if probe.record is None:
        return arrays_reader.read(probe)
    file, notes = InputFile(probe.path, probe.name), probe.record["notes"]
    arrays = {name: each for name, each in open_arrays(file).items() if isinstance(each, Field)}
    variables = {path: Variable(arrays[name]) for name, path in notes["paths"].items()}
    for number, camera in enumerate(notes["cameras"]):
        frames = views.Mapped(partial(_camera_of, **camera), arrays["images"])
        variables[f"observations/images/{number}"] = Variable(frames)
    if not paths.under(variables, "observations"):
        return arrays_reader.read(probe)
    return record.as_stored(probe, variables, inputs=(file,))


def _camera_of(images: Array, start: int, stop: int, were_last: bool) -> Array:
    frames = images[:, start:stop]
    return np.ascontiguousarray(np.moveaxis(frames, 1, 3) if were_last else frames)
