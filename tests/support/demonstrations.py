"""Bags of an arm that rests, reaches and rests again, for the tutorial on bags."""

from pathlib import Path

import numpy as np
import simplejpeg

from tests.support.bags import JOINTS, at, header, write_bag

TASK = "stack the cups"
SECONDS = 5


def joints_at(seconds, demonstration):
    """The arm moves from the first second to the fourth."""
    progress = np.clip((seconds - 1) / 3, 0, 1)
    return progress * np.array([0.9, -0.6, 0.3]) * (1 + demonstration / 10)


def frame_of(index):
    """Its eight stripes are the bits of its number, which a lossy codec keeps."""
    stripes = 255 * np.unpackbits(np.uint8([index])).repeat(8)
    return simplejpeg.encode_jpeg(np.ascontiguousarray(np.tile(stripes[:, None], (48, 1, 3))))


def number_of(brightness):
    """Return the number of a frame, given one of its lines with values from 0 to 1."""
    return int(np.packbits(np.asarray(brightness)[4::8] > 0.5)[0])


def messages_of(number, start):
    messages = [("/task", "std_msgs/msg/String", at(start), {"data": TASK})]
    for seconds in np.arange(100 * SECONDS) / 100:
        time = at(start + seconds)
        joints = header(time) | {"name": JOINTS, "position": joints_at(seconds, number)}
        messages.append(("/joint_states", "sensor_msgs/msg/JointState", time, joints))
    for seconds in np.arange(50 * SECONDS) / 50:
        target = {"data": joints_at(seconds + 0.1, number)}
        kind = "std_msgs/msg/Float64MultiArray"
        messages.append(("/arm_controller/commands", kind, at(start + seconds), target))
    for index in range(10 * SECONDS):
        time = at(start + 0.005 + index / 10)
        frame = header(time) | {"format": "bgr8; jpeg compressed bgr8", "data": frame_of(index)}
        messages.append(("/wrist/image/compressed", "sensor_msgs/msg/CompressedImage", time, frame))
    return messages


def record(folder, count=4, kind="mcap"):
    for number in range(count):
        write_bag(Path(folder, f"demo_{number}"), kind, messages_of(number, 60.0 * number))
