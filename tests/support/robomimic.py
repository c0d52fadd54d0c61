"""Small files laid out as robomimic and its relatives write them."""

import json

import h5py
import numpy as np

ENV_ARGS = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {"robots": ["Panda"]}})


def write_demos(path, demos, masks=None, data_attrs=None, **options):
    """Write {demo name: {path: array}}. A key `@name` or `group@name` is an attribute."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        for name, members in demos.items():
            demo = data.create_group(name)
            for key, values in members.items():
                holder, at, attribute = key.partition("@")
                if at:
                    demo.require_group(holder or ".").attrs[attribute] = values
                else:
                    has_rows = np.ndim(values) and np.size(values)
                    demo.create_dataset(key, data=values, **(options if has_rows else {}))
        total = sum(members.get("@num_samples", 0) for members in demos.values())
        default = {"env_args": ENV_ARGS, "total": total}
        data.attrs.update(default if data_attrs is None else data_attrs)
        for name, listed in (masks or {}).items():
            file[f"mask/{name}"] = np.array(listed, "S")
    return path


def counting_demo(steps, first=0, *, images=False, without=()):
    """A demo in which every observation at step i is `first + i`. It is done at its last step."""
    values = first + np.arange(steps + 1)
    observed = {
        "eef_pos": np.repeat(values[:, None], 3, axis=1).astype(np.float64),
        "gripper": values[:, None].astype(np.float32),
    }
    if images:
        observed["camera_image"] = np.ones((16, 16, 3), np.uint8) * values.astype(np.uint8).reshape(
            -1, 1, 1, 1
        )
    members = {
        **{f"obs/{key}": rows[:-1] for key, rows in observed.items()},
        **{f"next_obs/{key}": rows[1:] for key, rows in observed.items()},
        "actions": np.stack([values[:-1], -values[:-1]], axis=1) / 1000,
        "rewards": values[:-1] / 2,
        "dones": (np.arange(steps) == steps - 1).astype(np.int64),
        "states": np.repeat(values[:-1, None], 5, axis=1) + 0.5,
        "@num_samples": steps,
        "@model_file": f"<mujoco model='{first}'/>",
    }
    return {key: value for key, value in members.items() if key.split("/")[0] not in without}


def counting_demos(lengths, **options):
    """Demo n counts from 100 n."""
    return {f"demo_{n}": counting_demo(t, 100 * n, **options) for n, t in enumerate(lengths)}


def isaac_demo(steps, *, obs=True):
    """Isaac Lab records `obs` before each step and `states` after it. Its state counts from 0."""
    joints = np.repeat(np.arange(steps + 1, dtype=np.float32)[:, None], 2, axis=1)
    members = {
        "actions": np.ones((steps, 3), np.float32),
        "processed_actions": np.full((steps, 3), 0.5, np.float32),
        "initial_state/articulation/robot/joint_position": joints[:1],
        "states/articulation/robot/joint_position": joints[1:],
        "@num_samples": steps,
        "@seed": 7,
        "@success": True,
    }
    if obs:
        members["obs/joint_pos"] = joints[:-1]
        members["obs/datagen_info/eef_pose/franka"] = np.ones((steps, 4, 4), np.float32)
    return members


def mimicgen_demo(steps):
    return counting_demo(steps, without=("next_obs", "rewards", "dones")) | {
        "datagen_info/object_poses/cube": np.ones((steps, 4, 4)),
        "datagen_info@env_interface_name": "MG_Stack",
        "src_demo_inds": np.array([4, 2]),
        "src_demo_labels": np.full((steps, 1), 4),
    }


def libero_demo(steps):
    last = (np.arange(steps) == steps - 1).astype(np.uint8)
    return counting_demo(steps, images=True, without=("next_obs",)) | {
        "rewards": last,
        "dones": last,
        "robot_states": np.ones((steps, 9)),
        "@init_state": np.arange(5.0),
    }


def contents(path):
    """Return every array and attribute of a file, keyed as `write_demos` takes them."""
    found = {}

    def note(name, node):
        found.update({f"{name}@{key}": value for key, value in node.attrs.items()})
        if isinstance(node, h5py.Dataset):
            found[name] = node[()]

    with h5py.File(path) as file:
        note("", file)
        file.visititems(note)
    found.pop("@offlinekit", None)  # The record, which robomimic does not see.
    return found
