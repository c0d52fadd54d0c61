"""Our names for DROID's cameras and arrays, and what their numbers mean."""

import re
from collections.abc import Mapping
from dataclasses import replace

from offlinekit.base.types import Shape
from offlinekit.fields import paths
from offlinekit.fields.meaning import Form, Meaning, column_count

IMAGES = "observations/images/"
RIGHT = "_right"

# False while the operator has let go of the controller, so that the robot is idle.
MOVEMENT_ENABLED = "infos/controller_info/movement_enabled"
JOINT_VELOCITY_COMMAND = "actions/joint_velocity"
# The gripper's position runs from 0, open, to 1, closed.
GRIPPER_READING = "observations/robot_state/gripper_position"
GRIPPER_COMMAND = "actions/gripper_position"
GRIPPER_CLOSED = f"{GRIPPER_READING} > 0.5"

# The nominal steps per second. Real logs run a little slower, as their timestamps show.
CONTROL_RATE = 15.0

_XYZ, _ANGLES = ("x", "y", "z"), ("roll", "pitch", "yaw")
_ABSOLUTE, _PER_STEP = Form(motion="absolute"), Form(motion="per-step")
_EULER = Form("euler", "absolute", "xyz")
_POSE = Meaning(
    names=_XYZ + _ANGLES, units=("m",) * 3 + ("rad",) * 3, forms=(_ABSOLUTE,) * 3 + (_EULER,) * 3
)
# A "velocity" command is a fraction of the largest move in one step: 1.0 means 0.075 m. So its
# turns are not in radians, and are no Euler angles until they are scaled.
_MOVE, _TURN = "0.075 m/step", "0.15 rad/step"
# By a pattern of paths. A single form stands for all the columns, however many the robot has.
_MEANINGS = {
    r".*[/_]cartesian_position": _POSE,
    r"infos/camera_extrinsics/.*": _POSE,
    r"actions/cartesian_velocity": Meaning(
        names=_XYZ + _ANGLES, units=(_MOVE,) * 3 + (_TURN,) * 3, forms=(_PER_STEP,)
    ),
    r"actions/joint_velocity": Meaning(units="0.2 rad/step", forms=(_PER_STEP,)),
    r"actions/gripper_velocity": Meaning(units="0.25 closed/step", forms=(_PER_STEP,)),
    r".*[/_]gripper_position": Meaning(units="fraction closed", forms=(_ABSOLUTE,)),
    r".*/joint_positions?": Meaning(units="rad", forms=(_ABSOLUTE,)),
    r".*/joint_velocities": Meaning(units="rad/s", forms=(Form(motion="per-second"),)),
    r".*_torques_\w+": Meaning(units="N m"),
    r".*_ms|infos/timestamp/(control/.*|cameras/.*|robot_state/read_.*)": Meaning(units="ms"),
    r"actions/abs_pos": Meaning(names=_XYZ, units="m", forms=(_ABSOLUTE,)),
    r"actions/abs_rot_euler": Meaning(names=_ANGLES, units="rad", forms=(_EULER,)),
    r"actions/abs_rot_6d": Meaning(forms=(_ABSOLUTE,)),
    r"actions/rel_pos": Meaning(names=_XYZ, units=_MOVE, forms=(_PER_STEP,)),
    r"actions/rel_rot_euler": Meaning(names=_ANGLES, units=_TURN, forms=(_PER_STEP,)),
}

_WRIST_TYPE = 0
# An array that is named after a camera: its group, the serial, and the rest of its name.
_BY_SERIAL = re.compile(
    r"((?:camera_(?:type|extrinsics|intrinsics)|timestamp/cameras)/)([^_/]+)(.*)"
)
# An array that convert_droid.py adds: its group, the number of an external camera, and the eye.
_ADDED = re.compile(r"camera/(\w+)/(?:hand_camera|varied_camera_(\d))_(left|right)(?:_image)?")


def meaning_of(path: str, row_shape: Shape) -> Meaning:
    """Return what DROID's own code says of the field at one of our paths."""
    found = (meaning for pattern, meaning in _MEANINGS.items() if re.fullmatch(pattern, path))
    meaning = next(found, Meaning())
    if meaning.forms and len(meaning.forms) == 1:
        meaning = replace(meaning, forms=meaning.forms * column_count(row_shape))
    # All is read before the command is sent, but for the clock, which also times the step's end.
    if path.startswith("infos/") and not path.startswith("infos/timestamp/"):
        meaning = replace(meaning, timing="before")
    return meaning


def roles_of(camera_types: Mapping[str, int]) -> dict[str, str]:
    """Return each serial's role. As in DROID's metadata, serials are sorted as text."""
    wrists = sorted(serial for serial, kind in camera_types.items() if kind == _WRIST_TYPE)
    others = sorted(serial for serial in camera_types if serial not in wrists)
    roles = {}
    for number, serial in enumerate(wrists, 1):
        roles[serial] = "wrist" if number == 1 else f"wrist{number}"
    for number, serial in enumerate(others, 1):
        roles[serial] = f"ext{number}"
    return roles


def our_path(stored: str, roles: Mapping[str, str]) -> str | None:
    """Return the path of a stored array, or None if it is about a camera that did not record."""
    root, _, inner = stored.partition("/")
    if root == "action" and not paths.is_under(inner, "robot_state"):
        return f"actions/{inner}".rstrip("/")
    if root != "observation":
        return f"infos/{stored}"
    if paths.is_under(inner, "robot_state"):
        return f"observations/{inner}"

    by_serial = _BY_SERIAL.fullmatch(inner)
    if by_serial:
        group, serial, rest = by_serial.groups()
        return f"infos/{group}{roles[serial]}{rest}" if serial in roles else None

    added = _ADDED.fullmatch(inner)
    if not added:
        return f"infos/{inner}"
    group, number, eye = added.groups()
    role = f"ext{number}" if number else "wrist"
    if group == "image":
        return IMAGES + role + (RIGHT if eye == "right" else "")
    return f"infos/camera/{group}/{role}_{eye}"


def stored_paths(path: str, roles: Mapping[str, str]) -> list[str]:
    """Return where the array that we call `path` may be stored: the inverse of `our_path`."""
    root, slash, inner = path.partition("/")
    if root == "actions":
        return [f"action{slash}{inner}"]
    by_role = _BY_SERIAL.fullmatch(inner)
    if by_role:
        group, role, rest = by_role.groups()
        serials = {name: serial for serial, name in roles.items()}
        return [f"observation/{group}{serials[role]}{rest}"]
    added = re.sub(r"/ext(?=\d_)", "/varied_camera_", inner).replace("/wrist_", "/hand_camera_")
    candidates = (f"observation/{inner}", inner, f"observation/{added}")
    return [stored for stored in candidates if our_path(stored, roles) == path]
