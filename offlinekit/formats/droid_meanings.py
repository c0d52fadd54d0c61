"""What DROID's numbers mean, in its raw logs and in its RLDS sets alike."""

import re
from dataclasses import replace

from offlinekit.base.types import Shape
from offlinekit.fields.meaning import Form, Meaning, column_count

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
