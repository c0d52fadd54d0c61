"""Takes the numbers out of messages, by the definitions of their types."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.fields.meaning import Form, Meaning
from offlinekit.formats.rosbag.storage import Topic, types_of
from offlinekit.formats.streams.stream import Stream

# These say when a message was sent or how it is laid out, and are none of its values.
_NO_VALUES = ("std_msgs/msg/Header", "std_msgs/msg/MultiArrayLayout")
# A list of text by one of these names says which joint each number of an array is of.
_JOINT_NAMES = ("name", "names", "joint_names")
_DTYPES = {"byte": "int8", "char": "uint8", "octet": "uint8"}
# ROS has standard units (REP 103). By type, or by type and member.
_MEANINGS = {
    "Point": ("m", Form()),
    "Quaternion": ("", Form(rotation="quat-xyzw")),
    "Transform.translation": ("m", Form()),
    "Pose2D.theta": ("rad", Form(rotation="angle")),
    "Twist.linear": ("m/s", Form(motion="per-second")),
    "Twist.angular": ("rad/s", Form(motion="per-second")),
    "Wrench.force": ("N", Form()),
    "Wrench.torque": ("N m", Form()),
    "JointState.position": ("", Form(motion="absolute")),
    "JointState.velocity": ("", Form(motion="per-second")),
    "JointTrajectoryPoint.positions": ("", Form(motion="absolute")),
    "JointTrajectoryPoint.velocities": ("", Form(motion="per-second")),
}

Route = tuple[str | int, ...]


class Member(NamedTuple):
    """A number, a text or an array of them, within a message."""

    route: Route
    type: str
    is_array: bool
    unit: str = ""
    form: Form = Form()

    @property
    def name(self) -> str:
        return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in self.route).lstrip(".")

    @property
    def is_text(self) -> bool:
        return self.type in ("string", "wstring")

    def of(self, message: Any) -> Any:
        """Return its value, or no values if it lies in an item that this message lacks."""
        for step in self.route:
            if isinstance(step, str):
                message = getattr(message, step)
            elif -len(message) <= step < len(message):
                message = message[step]
            else:
                return ()
        return message


def route_of(text: str) -> Route:
    """Read `points[0].positions`."""
    steps = re.findall(r"[^.\[\]]+", text)
    return tuple(int(step) if re.fullmatch(r"-?\d+", step) else step for step in steps)


def members_of(topic: Topic, route: Route = ()) -> list[Member]:
    """Return all that lies at or under `route`. Of a list of messages, the first is the default."""
    return list(_members(types_of(topic).fielddefs, topic.type, Member((), "", False), route))


def _members(types: Any, kind: str, parent: Member, wanted: Route) -> Iterator[Member]:
    short = kind.rpartition("/")[2]
    for name, (node, detail) in types[kind][1]:
        if wanted and wanted[0] != name:
            continue
        stated = _MEANINGS.get(f"{short}.{name}") or _MEANINGS.get(short)
        unit, form = stated or (parent.unit, parent.form)
        is_array = node.name in ("ARRAY", "SEQUENCE")
        if is_array:
            (node, detail), _ = detail
        member, rest = Member((*parent.route, name), "", is_array, unit, form), wanted[1:]
        is_indexed = is_array and bool(rest) and isinstance(rest[0], int)
        if is_indexed or (is_array and node.name == "NAME"):
            item = rest[0] if is_indexed else 0
            member = member._replace(route=(*member.route, item), is_array=False)
            rest = rest[is_indexed:]
        if node.name == "BASE" and not rest:
            yield member._replace(type=_DTYPES.get(detail[0], detail[0]))
        elif node.name == "NAME" and (wanted or detail not in _NO_VALUES):
            yield from _members(types, detail, member, rest)


def outline(topic: Topic) -> list[str]:
    """Return the members that a user would choose among: `pose.position`, not each of x, y, z."""
    names = []
    for member in members_of(topic):
        if not member.is_text and not {"time_from_start", "stamp"} & set(member.route):
            is_part = len(member.route) > 1 and member.route[-1] in ("x", "y", "z", "w")
            names.append(member.name[:-2] if is_part else member.name)
    return list(dict.fromkeys(names))


class Numbers:
    """Collects one member of a topic's messages, as a vector."""

    def __init__(self, name: str, topic: Topic, route: Route) -> None:
        self.name, self._depth = name, len(route)
        self._members = [member for member in members_of(topic, route) if not member.is_text]
        arrays = [member for member in self._members if member.is_array]
        self._joints = _joint_names(topic, self._members[0]) if self._members else None
        is_several = len(self._members) > 1 and (self._joints or len(route) == 0 < len(arrays) - 1)
        if not self._members or is_several:
            if not outline(topic):
                example = Setting("map", {"language": name})
                raise DataError(
                    f"{name} holds no numbers. For an instruction, use " + example + "."
                )
            problem = "holds several arrays" if self._members else "holds no numbers"
            raise DataError(f"{name} {problem}. Name one of: {listing(outline(topic), 30)}.")
        if self._joints and not arrays:
            raise DataError(
                f"{name} is a joint by its place, which may change from message to message. Read "
                "them all, and then choose by name with `edit`."
            )
        self._dtype = np.result_type(*(member.type for member in self._members))
        # By the joints' names, or else by the lengths of the arrays: which messages, and values.
        self._groups: dict[tuple[Any, ...], tuple[array[int], bytearray]] = {}

    def add(self, number: int, message: Any) -> None:
        parts = [member.of(message) for member in self._members]
        values = parts[0] if len(parts) == 1 and self._members[0].is_array else np.hstack(parts)
        if len(values) == 0:
            return  # Publishers leave empty what they do not have.
        key = tuple(self._joints.of(message)) if self._joints else ()
        if key and len(key) != len(values):
            raise DataError(
                f"a message of {self.name} has {len(values)} values for {listing(key)}."
            )
        key = key or tuple(np.size(part) for part in parts)
        if key not in self._groups:
            self._groups[key] = array("q"), bytearray()
        numbers, content = self._groups[key]
        numbers.append(number)
        content += values.astype(self._dtype, copy=False).tobytes()

    def streams(self, times: IndexArray) -> list[Stream]:
        """`times` has an entry for each message of the topic."""
        groups = {}
        for key, (numbers, content) in self._groups.items():
            values = np.frombuffer(content, self._dtype).reshape(len(numbers), -1)
            groups[key] = (np.array(numbers), values)
        if not groups:
            raise DataError(f"{self.name} is empty in every message. Choose another member.")
        if all(isinstance(key[0], str) for key in groups):
            return self._streams_of_joints(groups, times)
        if len(groups) > 1:
            widths = listing(sorted(values.shape[1] for _, values in groups.values()))
            raise DataError(
                f"{self.name} has messages of {widths} values, with no names to match them by. "
                "Choose one value, as in data[0]."
            )
        ((sizes, (rows, values)),) = groups.items()
        field = views.with_description(ArrayField(values), self._meaning(sizes))
        return [Stream(self.name, times[rows], field)]

    def _meaning(self, sizes: Sequence[int]) -> Meaning:
        names, units, forms = [], [], []
        is_whole_rotation = sum(bool(each.form.rotation) for each in self._members) >= 4
        for member, size in zip(self._members, sizes, strict=True):
            name = member._replace(route=member.route[self._depth :]).name
            is_lone_array = member.is_array and len(self._members) == 1
            for index in range(size):
                names.append("" if is_lone_array else f"{name}[{index}]" if size > 1 else name)
            is_piece = member.form.rotation.startswith("quat") and not is_whole_rotation
            units += [member.unit] * size
            forms += [Form() if is_piece else member.form] * size
        return Meaning(names=tuple(names), units=tuple(units), forms=tuple(forms))

    def _streams_of_joints(
        self, groups: dict[tuple[str, ...], tuple[IndexArray, Array]], times: IndexArray
    ) -> list[Stream]:
        """An arm and its gripper often share a topic. Joints that come together are one stream."""
        together = defaultdict(list)
        for joint in dict.fromkeys(joint for key in groups for joint in key):
            together[tuple(key for key in groups if joint in key)].append(joint)
        streams = []
        for keys, joints in together.items():
            rows = np.concatenate([groups[key][0] for key in keys])
            parts = [groups[key][1][:, [key.index(joint) for joint in joints]] for key in keys]
            order = rows.argsort()
            meaning = Meaning(names=tuple(joints), forms=(self._members[0].form,) * len(joints))
            field = views.with_description(ArrayField(np.concatenate(parts)[order]), meaning)
            name = self.name if len(together) == 1 else f"{self.name} ({listing(joints, 2)})"
            streams.append(Stream(name, times[rows[order]], field, are_joints=True))
        return streams


def _joint_names(topic: Topic, member: Member) -> Member | None:
    """Return the list of names that lies beside an array, or beside a message that holds it."""
    if not (member.is_array or isinstance(member.route[-1], int)):
        return None
    for depth in reversed(range(len(member.route))):
        for name in _JOINT_NAMES:
            found = members_of(topic, (*member.route[:depth], name))
            if len(found) == 1 and found[0].is_text and found[0].is_array:
                return found[0]
    return None
