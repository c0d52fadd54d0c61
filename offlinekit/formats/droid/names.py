"""Our names for DROID's cameras and arrays."""

import re
from collections.abc import Mapping

from offlinekit.fields import paths

IMAGES = "observations/images/"
RIGHT = "_right"

# False while the operator has let go of the controller, so that the robot is idle.
MOVEMENT_ENABLED = "infos/controller_info/movement_enabled"
JOINT_VELOCITY_COMMAND = "actions/joint_velocity"
# The gripper's position runs from 0, open, to 1, closed.
GRIPPER_READING = "observations/robot_state/gripper_position"
GRIPPER_COMMAND = "actions/gripper_position"
GRIPPER_CLOSED = f"{GRIPPER_READING} > 0.5"

_WRIST_TYPE = 0
# An array that is named after a camera: its group, the serial, and the rest of its name.
_BY_SERIAL = re.compile(
    r"((?:camera_(?:type|extrinsics|intrinsics)|timestamp/cameras)/)([^_/]+)(.*)"
)
# An array that convert_droid.py adds: its group, the number of an external camera, and the eye.
_ADDED = re.compile(r"camera/(\w+)/(?:hand_camera|varied_camera_(\d))_(left|right)(?:_image)?")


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
