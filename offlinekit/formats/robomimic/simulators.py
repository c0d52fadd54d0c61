"""What the arrays of robosuite, Isaac Lab and LIBERO mean, as far as a file's attributes say."""

import math
import re
from collections.abc import Mapping

import numpy as np

from offlinekit.base.types import Array, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Form
from offlinekit.formats.robomimic.attributes import json_object
from offlinekit.formats.robomimic.layout import INITIAL_STATE, Layout

# Isaac Lab sets this to 1 where quaternions are (x, y, z, w). Without it they are (w, x, y, z).
ISAAC_VERSION = "attrs/format_version"

_ROBOSUITE_QUATERNION = re.compile(r"obs/robot\d+_(\w+_)?eef_quat(_site)?")
# robosuite takes each value of a change from -1 to 1, so no turn is longer than this.
_LONGEST_TURN = math.sqrt(3)
_GRIPPER = Form()


def described(dataset: Dataset, layout: Layout) -> Dataset:
    """Return the dataset of one file, with all that is known of its fields stated."""
    fields = {}
    for path, field in dataset.fields.items():
        stored = layout.stored_path(path)
        if paths.is_under(path, "infos/states"):
            field = _with_timing(dataset, path)
        if field.kind == "image":
            field = _with_way_up(dataset, field)
        elif is_isaac_lab(dataset):
            field = _of_isaac_lab(dataset, stored, field)
        else:
            field = _of_robosuite(dataset, stored, field)
        fields[path] = field
    return dataset.with_rows(fields)


def is_isaac_lab(dataset: Dataset) -> bool:
    if paths.under(dataset.columns, f"attrs/{INITIAL_STATE}"):
        return True
    return any((source.env_id or "").startswith("Isaac-") for source in dataset.manifest.sources)


def _with_timing(dataset: Dataset, path: str) -> Field:
    """Say whether the simulator's states were taken before or after each step."""
    if path not in dataset.finals and is_isaac_lab(dataset):
        return views.described(dataset[path], timing="after")
    if "attrs/model_file" in dataset.columns:  # robosuite's, or a relative's.
        return views.described(dataset[path], timing="before")
    return dataset[path]


def _with_way_up(dataset: Dataset, field: Field) -> Field:
    library = dataset.metadata.get("macros_image_convention")
    if library is None:
        return field
    return views.described(field, upright=library.tolist() != "opengl")


def _with_forms(field: Field, forms: list[Form]) -> Field:
    """State the forms, unless the field has other columns than they describe."""
    if field.row_shape != (len(forms),) or field.kind != "float":
        return field
    return views.described(field, forms=tuple(forms))


def _pose(motion: str, rotation: str) -> list[Form]:
    """Return the forms of x, y and z, and then of a rotation."""
    width = 4 if rotation.startswith("quat") else 3
    return [Form(motion=motion)] * 3 + [Form(rotation, motion)] * width


# Isaac Lab


def quaternion_order(metadata: Mapping[str, Array]) -> str | None:
    """Return that of an Isaac Lab file, or None if the file is of a version that is not known."""
    version = metadata[ISAAC_VERSION].tolist() if ISAAC_VERSION in metadata else 0
    if version == 0:
        return "wxyz"
    return "xyzw" if version == 1 else None


def _of_isaac_lab(dataset: Dataset, stored: str, field: Field) -> Field:
    task = dataset.manifest.sources[0].env_id or ""
    if stored == "actions" and "-IK-Rel" in task:
        return _with_forms(field, [*_pose("per-step", "axis-angle"), _GRIPPER])
    order = quaternion_order(dataset.metadata)
    if order is None:
        return field
    pose = _pose("absolute", f"quat-{order}")
    if stored == "actions" and "-IK-Abs" in task:
        return _with_forms(field, [*pose, _GRIPPER])
    if stored == "obs/eef_quat":
        return _with_forms(field, pose[3:])
    if stored.endswith("/root_pose") and field.row_shape == (len(pose),):
        names = ("x", "y", "z", *(f"q{axis}" for axis in order))
        named = views.described(field, names=names, units=("m", "m", "m", "", "", "", ""))
        return _with_forms(named, pose)
    return field


# robosuite


def _of_robosuite(dataset: Dataset, stored: str, field: Field) -> Field:
    if _ROBOSUITE_QUATERNION.fullmatch(stored):
        return _with_forms(field, [Form("quat-xyzw", "absolute")] * 4)
    if stored not in ("actions", "actions_abs"):
        return field
    forms = _action_forms(dataset.metadata)
    if stored == "actions_abs":
        forms = [form._replace(motion=form.motion and "absolute") for form in forms]
    result = _with_forms(field, forms)
    if result is not field and _turns_too_far(field.read(0, int(dataset.lengths[0])), forms):
        # diffusion_policy's files of absolute actions keep the controller that they came from.
        return field
    return result


def _turns_too_far(actions: Array, forms: list[Form]) -> bool:
    """Whether what should be small turns are mostly too large, as a gripper's orientation is."""
    columns = [i for i, form in enumerate(forms) if form == Form("axis-angle", "per-step")]
    lengths = np.linalg.norm(actions[:, columns[:3]], axis=1)
    return bool(np.median(lengths) > _LONGEST_TURN)


def _action_forms(metadata: Mapping[str, Array]) -> list[Form]:
    """Return the forms of the actions of robots with one arm and a gripper each; else none."""
    arguments = json_object(metadata.get("env_args")).get("env_kwargs")
    if not isinstance(arguments, dict):
        arguments = json_object(metadata.get("env_info"))
    robots, controller = arguments.get("robots"), arguments.get("controller_configs")
    match controller:
        case {"body_parts": dict(parts)}:  # From robosuite 1.5 on.
            controller = parts["right"] if list(parts) == ["right"] else None
    if not isinstance(controller, dict):
        return []
    return _arm_forms(controller) * (len(robots) if isinstance(robots, list) else 1)


def _arm_forms(controller: Json) -> list[Form]:
    # With any other impedance, the action starts with the gains.
    if controller.get("impedance_mode", "fixed") != "fixed":
        return []
    is_delta = controller.get("control_delta", True)
    if "input_type" in controller:
        is_delta = controller["input_type"] == "delta"
    pose = _pose("per-step" if is_delta else "absolute", "axis-angle")
    match controller.get("type"):
        case "OSC_POSE":
            return [*pose, _GRIPPER]
        case "OSC_POSITION":
            return [*pose[:3], _GRIPPER]
    return []
