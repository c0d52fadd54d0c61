"""Our names for DROID's cameras and arrays, and what their numbers mean."""

import re
from collections.abc import Mapping

from offlinekit.fields import paths
from offlinekit.fields.meaning import Meaning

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
_POSE = (_XYZ + _ANGLES, ("m",) * 3 + ("rad",) * 3)
# A "velocity" command is a fraction of the largest move in one step: 1.0 means 0.075 m.
_MOVE, _TURN = "0.075 m/step", "0.15 rad/step"
# By a pattern of paths: the names of the columns, and their units.
_COLUMNS: dict[str, tuple[tuple[str, ...] | None, str | tuple[str, ...]]] = {
    r".*[/_]cartesian_position": _POSE,
    r"infos/camera_extrinsics/.*": _POSE,
    r"actions/cartesian_velocity": (_XYZ + _ANGLES, (_MOVE,) * 3 + (_TURN,) * 3),
    r"actions/joint_velocity": (None, "0.2 rad/step"),
    r"actions/gripper_velocity": (None, "0.25 closed/step"),
    r".*[/_]gripper_position": (None, "fraction closed"),
    r".*/joint_positions?": (None, "rad"),
    r".*/joint_velocities": (None, "rad/s"),
    r".*_torques_\w+": (None, "N m"),
    r".*_ms|infos/timestamp/(control/.*|cameras/.*|robot_state/read_.*)": (None, "ms"),
    r"actions/abs_pos": (_XYZ, "m"),
    r"actions/abs_rot_euler": (_ANGLES, "rad"),
    r"actions/rel_pos": (_XYZ, _MOVE),
    r"actions/rel_rot_euler": (_ANGLES, _TURN),
}

_WRIST_TYPE = 0
# An array that is named after a camera: its group, the serial, and the rest of its name.
_BY_SERIAL = re.compile(
    r"((?:camera_(?:type|extrinsics|intrinsics)|timestamp/cameras)/)([^_/]+)(.*)"
)
# An array that convert_droid.py adds: its group, the number of an external camera, and the eye.
_ADDED = re.compile(r"camera/(\w+)/(?:hand_camera|varied_camera_(\d))_(left|right)(?:_image)?")


def description_of(path: str) -> Meaning:
    """Return the column names, units and timing of the field at one of our paths."""
    found = (columns for pattern, columns in _COLUMNS.items() if re.fullmatch(pattern, path))
    names, units = next(found, (None, None))
    # All is read before the command is sent, but for the clock, which also times the step's end.
    is_before = path.startswith("infos/") and not path.startswith("infos/timestamp/")
    return Meaning(names=names, units=units, timing="before" if is_before else None)


def roles_of(camera_types: Mapping[str, int]) -> dict[str, str]:
    """Return each serial's role. As in DROID's metadata, serials are sorted as text."""
    wrists = sorted(serial for serial, kind in camera_types.items() if kind == _WRIST_TYPE)
    others = sorted(camera_types.keys() - wrists)
    return {
        **{serial: f"wrist{n if n > 1 else ''}" for n, serial in enumerate(wrists, 1)},
        **{serial: f"ext{n}" for n, serial in enumerate(others, 1)},
    }


def our_path(stored: str, roles: Mapping[str, str]) -> str | None:
    """Return the path of a stored array, or None if it is about a camera that did not record."""
    root, _, inner = stored.partition("/")
    if root == "action" and not paths.is_under(inner, "robot_state"):
        return f"actions/{inner}".rstrip("/")
    if root != "observation":
        return f"infos/{stored}"
    if paths.is_under(inner, "robot_state"):
        return f"observations/{inner}"
    if match := _BY_SERIAL.fullmatch(inner):
        group, serial, rest = match.groups()
        return f"infos/{group}{roles[serial]}{rest}" if serial in roles else None
    if match := _ADDED.fullmatch(inner):
        group, number, eye = match.groups()
        role = f"ext{number}" if number else "wrist"
        if group == "image":
            return IMAGES + role + (RIGHT if eye == "right" else "")
        return f"infos/camera/{group}/{role}_{eye}"
    return f"infos/{inner}"


def stored_paths(path: str, roles: Mapping[str, str]) -> list[str]:
    """Return where the array that we call `path` may be stored: the inverse of `our_path`."""
    root, slash, inner = path.partition("/")
    if root == "actions":
        return [f"action{slash}{inner}"]
    if match := _BY_SERIAL.fullmatch(inner):
        serials = {role: serial for serial, role in roles.items()}
        return [f"observation/{match[1]}{serials[match[2]]}{match[3]}"]
    added = re.sub(r"/ext(?=\d_)", "/varied_camera_", inner).replace("/wrist_", "/hand_camera_")
    candidates = (f"observation/{inner}", inner, f"observation/{added}")
    return [stored for stored in candidates if our_path(stored, roles) == path]
