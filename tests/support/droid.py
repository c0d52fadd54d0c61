"""Synthetic DROID episodes and trees, laid out as the release is, with real MP4 files.

In episode `seed`, every robot value at row i is `1000 * seed + i`, and each frame shows its own
number, which `frame_numbers` reads back. `eye_of` tells which camera and eye a frame came from.
"""

import json
from pathlib import Path

import av
import h5py
import numpy as np

COLLECTOR = "Collector Name"
# Wrist, ext1, ext2. Sorted as text, the wrist's serial is in the middle.
SERIALS = ("23000001", "11000002", "9000003")
SPARE_SERIAL = "55000004"
ROLES = ("wrist", "ext1", "ext2")
START_MS = 1_691_882_767_000

_BITS = 8
_STATE = {"cartesian_position": (6,), "gripper_position": (), "joint_positions": (7,)}
_STATE |= {"joint_velocities": (7,), "motor_torques_measured": (7,)}
_COMMANDS = {"cartesian_position": (6,), "cartesian_velocity": (6,), "gripper_position": ()}
_COMMANDS |= {"gripper_velocity": (), "joint_position": (7,), "joint_velocity": (7,)}


def uuid_of(seed):
    return f"LAB+0a1b2c3d+2023-08-12-16h-{seed // 60:02}m-{seed % 60:02}s"


def picture(number, eye=0, size=(64, 48)):
    """A frame. The top third spells `number` in binary, and the middle third's grey tells `eye`.

    `eye` is twice the camera's index, plus one for the right eye. The bottom third is a moving
    texture, mostly red, which gives a decoder work.
    """
    width, height = size
    x, y = np.arange(width), np.arange(height)[:, None]
    image = np.empty((height, width, 3), np.uint8)
    image[:] = (255 * (number >> (x * _BITS // width) & 1))[:, None]
    image[height // 3 :] = 40 * eye + 20
    rest = y[2 * height // 3 :]
    texture = (30 * (np.sin((x + 3 * number) / 7) + np.cos((rest + number) / 5))).astype(int)
    image[2 * height // 3 :] = texture[..., None] + np.array([190, 70, 70])
    return image


def frame_numbers(images):
    """Return the number that each frame shows, modulo 256, at whatever size."""
    images = np.asarray(images)
    _, height, width, _ = images.shape
    centres = (2 * np.arange(_BITS) + 1) * width // (2 * _BITS)
    return ((images[:, height // 6, centres, 1] > 127) @ (1 << np.arange(_BITS))).tolist()


def eye_of(image):
    """Return the name of the picture that a frame belongs to, such as `ext1_right`."""
    eye = int(image[len(image) // 2].mean() // 40)
    return ROLES[eye // 2] + ("_right" if eye % 2 else "")


def write_video(
    path, frames, camera=0, size=(64, 48), stereo=False, codec="libx264", rate=60, **options
):
    """Write `frames` numbered frames. `options` go to the encoder: `g=5` sets the key frames."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    eyes = (2 * camera, 2 * camera + 1) if stereo else (2 * camera,)
    defaults = {"preset": "veryfast", "crf": "18"} if codec == "libx264" else {}
    pix_fmt = options.pop("pix_fmt", "yuv420p")
    with av.open(str(path), "w", format="mp4") as container:
        settings = defaults | {name: str(value) for name, value in options.items()}
        stream = container.add_stream(codec, rate=rate, options=settings)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = size[0] * len(eyes), size[1], pix_fmt
        encoder.thread_count = 1
        for number in range(frames):
            image = np.hstack([picture(number, eye, size) for eye in eyes])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return Path(path)


def trajectory_arrays(steps, seed=0, serials=SERIALS, idle=()):
    rows = np.arange(steps)

    def counting(shape, offset=0.0):
        column = (1000.0 * seed + rows + offset).reshape(steps, *[1] * len(shape))
        return column + np.zeros(shape)

    enabled = ~np.isin(rows, list(idle))
    arrays = {f"action/{name}": counting(shape, 0.5) for name, shape in _COMMANDS.items()}
    for name, shape in _STATE.items():
        arrays[f"observation/robot_state/{name}"] = counting(shape)
        arrays[f"action/robot_state/{name}"] = counting(shape, 0.25)
    arrays["observation/controller_info/movement_enabled"] = enabled
    arrays["observation/controller_info/success"] = rows == steps - 1
    arrays["observation/timestamp/skip_action"] = ~enabled
    arrays["observation/timestamp/control/step_start"] = START_MS + 70 * rows
    for camera, serial in enumerate((*serials, SPARE_SERIAL)):
        for eye in ("left", "right"):
            pose = np.full((steps, 6), float(camera))
            arrays[f"observation/camera_extrinsics/{serial}_{eye}"] = pose
    for camera, serial in enumerate(serials):
        arrays[f"observation/camera_type/{serial}"] = np.full(steps, min(camera, 1))
        arrays[f"observation/timestamp/cameras/{serial}_frame_received"] = START_MS + 70 * rows
    return arrays


def write_trajectory(path, arrays, success=True, task="wipe the table"):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            row = values.shape[1:]
            file.create_dataset(name, data=values, chunks=(1, *row), maxshape=(None, *row))
        file.attrs.update(user=COLLECTOR, building="North", scene_id=8_833_514_968)
        file.attrs.update(current_task=task, version_number="1.3")
        file.attrs.update(fixed_tasks=[], new_tasks=[task])
        if success is not None:
            file.attrs.update(success=success, failure=not success)
    return path


def write_episode(
    folder,
    steps=10,
    *,
    seed=0,
    success=True,
    serials=SERIALS,
    idle=(),
    frames=None,
    mono=True,
    stereo=False,
    **video,
):
    """Write an episode's folder, and return it.

    `frames` is the length of its videos: None for no recordings, a number, or one per camera.
    `video` goes to `write_video`, as in `size=(1280, 720)`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    arrays = trajectory_arrays(steps, seed, serials, idle)
    write_trajectory(folder / "trajectory.h5", arrays, success)
    metadata = {"uuid": uuid_of(seed), "lab": "LAB", "user": COLLECTOR, "user_id": "0a1b2c3d"}
    (folder / f"metadata_{uuid_of(seed)}.json").write_text(json.dumps(metadata))
    counts = frames if isinstance(frames, list | tuple) else [frames] * len(serials)
    for camera, (serial, count) in enumerate(zip(serials, counts, strict=True)):
        stem = folder / "recordings" / "MP4" / serial
        if count is not None and mono:
            write_video(f"{stem}.mp4", count, camera, **video)
        if count is not None and stereo:
            write_video(f"{stem}-stereo.mp4", count, camera, stereo=True, **video)
    return folder


def episode_folder(root, seed, outcome="success"):
    time = f"Sat_Aug_12_16:{seed // 60:02}:{seed % 60:02}_2023"
    return Path(root) / "LAB" / outcome / "2023-08-12" / time


def write_tree(root, episodes=3, steps=10, *, frames=None, **options):
    """Write successful episodes with seeds 0, 1 and so on, and return `root`.

    They share the first one's videos, through hard links, so a large tree is quick to make.
    """
    first = write_episode(episode_folder(root, 0), steps, frames=frames, **options)
    for seed in range(1, episodes):
        folder = write_episode(episode_folder(root, seed), steps, seed=seed, **options)
        for video in first.glob("recordings/MP4/*"):
            (folder / "recordings" / "MP4").mkdir(parents=True, exist_ok=True)
            (folder / video.relative_to(first)).hardlink_to(video)
    return Path(root)


def write_im128(folder, steps=10, *, seed=0, idle=(), size=32):
    """Write the copy that convert_droid.py makes: with pictures, and without the idle rows."""
    arrays = trajectory_arrays(steps, seed, idle=idle)
    for name in ("action/gripper_position", "action/gripper_velocity"):
        arrays[name] = arrays[name][:, None]
    arrays["action/abs_rot_6d"] = np.ones((steps, 6))
    for camera, name in enumerate(("hand_camera", "varied_camera_1", "varied_camera_2")):
        for half, eye in enumerate(("left", "right")):
            images = [picture(row, 2 * camera + half, (size, size)) for row in range(steps)]
            arrays[f"observation/camera/image/{name}_{eye}_image"] = np.stack(images)
            arrays[f"observation/camera/extrinsics/{name}_{eye}"] = np.ones((steps, 4, 4)) * camera
    Path(folder).mkdir(parents=True, exist_ok=True)
    kept = {name: np.delete(values, list(idle), axis=0) for name, values in arrays.items()}
    return write_trajectory(Path(folder) / "trajectory_im128.h5", kept)
