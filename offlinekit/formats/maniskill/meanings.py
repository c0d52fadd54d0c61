"""What the columns of ManiSkill's arrays mean, by their names and the control mode."""

from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Form

_ABSOLUTE = Form(motion="absolute")
_CHANGE = Form(motion="per-step")
_RATE = Form(motion="per-second")
_POSE = (_ABSOLUTE,) * 3 + (Form("quat-wxyz", "absolute"),) * 4
# A body's state is its pose, and then its linear and angular velocities.
_BODY = _POSE + (_RATE,) * 6

# The columns that move a Panda's arm, by control mode. How a change of orientation is written
# differs between ManiSkill 2 and 3, and a recording does not say which made it.
_PANDA_ARM = {
    "pd_joint_pos": (_ABSOLUTE,) * 7,
    "pd_joint_delta_pos": (_CHANGE,) * 7,
    "pd_joint_target_delta_pos": (_CHANGE,) * 7,
    "pd_joint_vel": (_RATE,) * 7,
    "pd_joint_pos_vel": (_ABSOLUTE,) * 7 + (_RATE,) * 7,
    "pd_joint_delta_pos_vel": (_CHANGE,) * 7 + (_RATE,) * 7,
    "pd_ee_delta_pos": (_CHANGE,) * 3,
    "pd_ee_target_delta_pos": (_CHANGE,) * 3,
    "pd_ee_delta_pose": (_CHANGE,) * 6,
    "pd_ee_target_delta_pose": (_CHANGE,) * 6,
    "pd_ee_pose": (_ABSOLUTE,) * 6,
}
# The tasks whose own robot is known to be a Panda. The JSON names a robot only if one was chosen.
_PANDA_TASKS = (
    *("LiftCube", "LiftPegUpright", "PegInsertionSide", "PickCube", "PickSingleYCB", "PlaceSphere"),
    *("PlugCharger", "PokeCube", "PullCube", "PullCubeTool", "PushCube", "PushT", "RollBall"),
    *("StackCube", "TurnFaucet"),
)


def is_panda(env_id: object, robot: object) -> bool:
    """Whether a recording's robot is a Panda, the one whose columns are known here."""
    if robot is not None:
        return isinstance(robot, str) and robot.startswith("panda")
    return str(env_id).partition("-")[0] in _PANDA_TASKS


def described(field: Field, stored: str, panda_mode: str) -> Field:
    """Return an array of a trajectory with all that is known of its columns.

    Args:
        stored: Its path in the trajectory's group.
        panda_mode: The control mode, or "" if the robot is no Panda.
    """
    if stored in ("success", "fail"):
        return views.described(field, timing="after")
    if len(field.row_shape) != 1 or field.kind != "float":
        return field
    forms = _forms(stored, field.row_shape[0], panda_mode)
    return views.described(field, forms=forms) if len(forms) == field.row_shape[0] else field


def _forms(stored: str, width: int, panda_mode: str) -> tuple[Form, ...]:
    if stored == "actions" and panda_mode in _PANDA_ARM:
        arm = _PANDA_ARM[panda_mode]
        # In every mode the gripper is given a position. A Panda that holds a stick has none.
        return arm if width == len(arm) else (*arm, _ABSOLUTE)
    if stored.startswith("env_states/actors/"):
        return _BODY
    if stored.startswith("env_states/articulations/"):
        joints = (width - len(_BODY)) // 2
        return _BODY + (_ABSOLUTE,) * joints + (_RATE,) * joints
    if stored.startswith("obs/extra/") and stored.endswith("_pose"):
        return _POSE
    if stored == "obs/agent/qpos":
        return (_ABSOLUTE,) * width
    if stored == "obs/agent/qvel":
        return (_RATE,) * width
    return ()
