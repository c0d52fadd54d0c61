"""Writes bags of each kind, through `rosbags` and through the MCAP project's own libraries."""

import dataclasses
from functools import cache

import numpy as np
import simplejpeg
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START = 1_700_000_000 * 10**9
JOINTS = ("shoulder", "elbow", "wrist")
MAP = {
    "observations/state": "/joint_states.position",
    "observations/images/wrist": "/wrist/image/compressed",
    "actions": "/arm_controller/commands.data",
}
# The first four are written by `rosbags`.
KINDS = ("ros1", "ros1-lz4", "sqlite", "mcap", "foxglove-ros2", "foxglove-ros1")
_OWN_TYPE = "std_msgs/Header header\ngeometry_msgs/Pose pose\nfloat32[2] fingers\nstring note"


@cache
def _store(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    store.register(get_types_from_msg(_OWN_TYPE, "lab_msgs/msg/Hand"))
    return store


def _built(store, kind, values):
    """Return a message with these values, and zeros for the rest."""
    members = {}
    for name, (node, detail) in store.fielddefs[kind][1]:
        value = values.get(name)
        if node.name == "NAME":
            members[name] = _built(store, detail, value or {})
        elif node.name == "BASE":
            members[name] = value if value is not None else "" if detail[0] == "string" else 0
        elif detail[0][0].name == "NAME":
            members[name] = [_built(store, detail[0][1], each) for each in value or ()]
        elif detail[0][1][0] == "string":
            members[name] = list(value or ())
        elif isinstance(value, bytes):
            members[name] = np.frombuffer(value, np.uint8)
        else:
            size = detail[1] if node.name == "ARRAY" else 0
            members[name] = np.array([0] * size if value is None else value, detail[0][1][0])
    return store.types[kind](**members)


def header(time):
    return {"header": {"stamp": {"sec": time // 10**9, "nanosec": time % 10**9}}}


def at(seconds):
    return START + round(seconds * 10**9)


def jpeg(level, size=(48, 64)):
    return simplejpeg.encode_jpeg(np.full((*size, 3), (level, 40, 200), np.uint8), 95)


def teleoperation(seconds=2.0, start=0.0):
    """Joints at 100 Hz that hold their time, commands at 50 from 0.25 s on, a camera at 10."""
    messages = []
    for index in range(round(100 * seconds)):
        time, order = start + index / 100, np.roll([0, 1, 2], index)
        joints = {"name": [JOINTS[i] for i in order], "position": time + 10.0 * order}
        message = header(at(time)) | joints
        messages.append(("/joint_states", "sensor_msgs/msg/JointState", at(time), message))
    for index in range(round(50 * (seconds - 0.25))):
        time = start + 0.25 + index / 50
        kind = "std_msgs/msg/Float64MultiArray"
        messages.append(("/arm_controller/commands", kind, at(time), {"data": [time, -time]}))
    for index in range(round(10 * seconds)):
        time = at(start + 0.005 + index / 10)
        frame = {"format": "bgr8; jpeg compressed bgr8", "data": jpeg(10 * index % 250)}
        kind = "sensor_msgs/msg/CompressedImage"
        messages.append(("/wrist/image/compressed", kind, time, header(time) | frame))
    return messages


def write_bag(stem, kind, messages):
    """`messages` are (topic, type, time of logging, values). Returns the path."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    messages = sorted(messages, key=lambda message: message[2])
    store = _store("ros1" in kind)
    if kind.startswith("foxglove"):
        return _write_with_mcap(stem.with_suffix(".mcap"), store, "ros1" in kind, messages)
    if "ros1" in kind:
        path, serialize = stem.with_suffix(".bag"), store.serialize_ros1
        writer = rosbag1.Writer(path)
        if kind.endswith("lz4"):
            writer.set_compression(writer.CompressionFormat.LZ4)
    else:
        plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
        path, serialize = stem, store.serialize_cdr
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if "-" in kind:  # As in sqlite-file.
            mode = rosbag2.CompressionMode[kind.partition("-")[2].upper()]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for topic, name, logged, values in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=store)
            writer.write(connections[topic], logged, serialize(_built(store, name, values), name))
    return path


def _write_with_mcap(path, store, is_ros1, messages):
    """Only the text of each definition is from `rosbags`."""
    from mcap_ros1._vendor.genpy import dynamic
    from mcap_ros1.writer import Writer as Writer1
    from mcap_ros2.writer import Writer as Writer2

    with open(path, "wb") as file:
        writer, types = (Writer1 if is_ros1 else Writer2)(file), {}
        for topic, name, logged, values in messages:
            short = name.replace("/msg/", "/")
            if name not in types:
                text, _ = store.generate_msgdef(name, ros_version=1 if is_ros1 else 2)
                if is_ros1:
                    types[name] = dynamic.generate_dynamic(short, text)[short]
                else:
                    types[name] = writer.register_msgdef(short, text)
            plain = _plain(_built(store, name, values))
            if is_ros1:
                writer.write_message(topic, _filled(types[name](), plain), logged, logged)
            else:
                writer.write_message(topic, types[name], plain, logged, logged)
        writer.finish()
    return path


def _plain(value):
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {
            name: _plain(getattr(value, name))
            for name in names
            if name.islower() and name[0] != "_"
        }
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype == np.uint8 else value.tolist()
    return [_plain(each) for each in value] if isinstance(value, list) else value


def _filled(message, values):
    for name, value in values.items():
        name = {"sec": "secs", "nanosec": "nsecs"}.get(name, name)
        if isinstance(value, dict):
            _filled(getattr(message, name), value)
        else:
            setattr(message, name, value)
    return message
