"""Reads the chosen topics of each bag as streams, or lists the topics if none is chosen."""

import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, suggestion
from offlinekit.base.types import IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths
from offlinekit.formats.format import Probe
from offlinekit.formats.rosbag.cameras import CAMERAS, Camera
from offlinekit.formats.rosbag.layout import METADATA, bags_in, series_in
from offlinekit.formats.rosbag.members import Member, Numbers, members_of, outline, route_of
from offlinekit.formats.rosbag.storage import (
    Storage,
    Topic,
    UnfinishedError,
    decoder_of,
    files_to_open,
)
from offlinekit.formats.streams.align import EVENTS
from offlinekit.formats.streams.options import StreamOptions
from offlinekit.formats.streams.recordings import Recording, read_recordings
from offlinekit.formats.streams.stream import SECOND, Streams, Ticks
from offlinekit.formats.streams.survey import UnchosenError, entry_of
from offlinekit.storage.inputs import InputFile, reading

# Messages that were logged together have stamps this close, if those are from one clock.
_MOST_SKEW = SECOND
# A recorder goes on in its next file at once. To stop one and start another takes longer.
_MOST_SPLIT_GAP = SECOND // 4
_MOST_SURVEYED = 8
# A stamp that lies further before its time of logging is from another clock.
_LONGEST_DELAY = 10 * SECOND
_LOGGED = "times of logging"
_TEXT_COLUMNS = ("language", "task")
_COMMANDS = re.compile("command|cmd|action|target|leader|master|teleop|joint_trajectory")


def read(probe: Probe[StreamOptions]) -> Dataset:
    found = bags_in(probe.path.absolute())
    if not found:
        raise DataError(f"{probe.name}: it holds no .bag, .mcap or .db3 files. Check the path.")
    bags = []
    for name, files in _with_parts_joined(found).items():
        is_whole_input = not name or not probe.path.is_dir()
        where = probe.name if is_whole_input else f"{probe.name.rstrip('/')}/{name}"
        bags.append(_Bag(name or probe.base_name, where, files, probe.options))
    for path in probe.options.map:
        if path not in _TEXT_COLUMNS and paths.root_of(path) not in paths.ROOTS:
            raise DataError(
                f"{probe.name}: " + Setting("map") + f" names no field {path}. Call it "
                f"observations/{path} if the policy sees it, actions if it gives it, or else "
                f"infos/{path}."
            )
    if not probe.options.map:
        raise _survey(bags, probe.name)
    return read_recordings(bags, Source(probe.base_name, "rosbag"), probe.options, probe.name)


def _with_parts_joined(bags: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Numbered files are parts of one bag where each starts as the one before it ends."""
    joined = dict(bags)
    for names in series_in(bags):
        spans = list(runner.in_processes(_span, [bags[name][0] for name in names]))
        first = names[0]
        for name, (before, after) in zip(names[1:], pairwise(spans), strict=True):
            if before and after and before[0] < after[0] and _meet(before[1], after[0]):
                joined[first] = joined[first] + joined.pop(name)
            else:
                first = name
    return joined


def _meet(end: int, start: int) -> bool:
    return abs(start - end) < _MOST_SPLIT_GAP


def _span(file: Path) -> tuple[int, int] | None:
    with suppress(DataError), _opened(InputFile(file)) as storage:  # Reading it will say why not.
        return storage.span
    return None


@contextmanager
def _opened(file: InputFile) -> Iterator[Storage]:
    """Inside, a fault is told as one of this file."""
    with reading(file.name):
        try:
            yield Storage(file.path)
        except UnfinishedError as error:
            raise DataError(
                f"{file.name} was not finished, as when its recorder is killed or a copy is cut "
                f"short. To keep what it holds, run: {error}"
            ) from error
        except DataError as error:
            raise DataError(f"{file.name}: " + error.message) from error


class _Heard:
    """The messages of one topic: their times, and the members that are chosen of them."""

    def __init__(self, topic: Topic) -> None:
        self.topic, self.decode = topic, decoder_of(topic)
        self.has_stamps = bool(members_of(topic, ("header", "stamp", "nanosec")))
        self.logged, self.stamps = array("q"), array("q")
        self.numbers: list[Numbers] = []
        self.cameras: list[Camera] = []
        self.first: Any = None

    def add(self, file: InputFile, logged: int, data: bytes) -> None:
        message = self.decode(data)
        for numbers in self.numbers:
            numbers.add(len(self.logged), message)
        for camera in self.cameras:
            camera.add(file, logged, message)
        if self.has_stamps:
            stamp = message.header.stamp
            self.stamps.append(stamp.sec * SECOND + stamp.nanosec)
        self.first = self.first or message
        self.logged.append(logged)


class _Bag(Recording):
    def __init__(self, name: str, where: str, files: list[Path], options: StreamOptions) -> None:
        super().__init__(name, where, files)
        self.options = options

    @property
    def parts(self) -> list[InputFile]:
        files = self.files
        if files[0].name == METADATA:
            files = files_to_open(files[0], self.where)
        if len(files) == 1:
            return [InputFile(files[0], self.where)]
        return [InputFile(file, f"{self.where} ({file.name})") for file in files]

    def streams(self) -> Streams:
        options = self.options
        chosen = {path: names.split(",") for path, names in options.map.items() if names}
        texts = {name: chosen.pop(name)[0] for name in _TEXT_COLUMNS if name in chosen}
        unread = tuple(path for path in chosen if not options.wants(path))
        fields = {path: names for path, names in chosen.items() if path not in unread}
        clock = options.clock and chosen.get(options.clock, [options.clock])[0]
        wanted = list(dict.fromkeys(name for names in fields.values() for name in names))
        timed = [*wanted, clock] if clock else wanted
        heard, collectors, faults = self._listen(wanted, [*timed, *texts.values()])

        # A topic of events, such as of successes, has no messages where there were none.
        silent = {}
        for path in EVENTS:
            topics = [_topic_of(name) for name in fields.get(path, ())]
            if topics and all(topic in faults for topic in topics):
                silent[path] = faults[topics[0]]
                del fields[path]
        lasting = [name for path in fields if path not in EVENTS for name in fields[path]]
        lasting += [clock] if clock else []
        timed = [*lasting, *chain.from_iterable(fields.values())]
        for topic in map(_topic_of, (*timed, *texts.values())):
            if topic in faults:
                raise DataError(faults[topic])
        used = {topic: heard[topic] for topic in map(_topic_of, timed)}
        kind, times = _times(used, set(map(_topic_of, lasting)))
        streams = {}
        for name, collector in collectors.items():
            try:
                streams[name] = collector.streams(times[_topic_of(name)])
            except DataError as error:
                raise DataError(
                    f"{self.where}: " + error.message.removeprefix(f"{self.where}: ")
                ) from error
        return Streams(
            {path: [s for name in names for s in streams[name]] for path, names in fields.items()},
            kind,
            Ticks(np.sort(times[_topic_of(clock)])) if clock else None,
            {column: self._text(heard[_topic_of(name)], name) for column, name in texts.items()},
            unread,
            silent,
            _delays(used) if kind == _LOGGED else {},
        )

    def _listen(
        self, wanted: Sequence[str], needed: Sequence[str]
    ) -> tuple[dict[str, _Heard], dict[str, Numbers | Camera], dict[str, str]]:
        """Go once through the messages of the topics that are needed.

        The last result says, for each of those that has no messages, which there are instead.
        """
        topics = dict.fromkeys(map(_topic_of, needed))
        heard: dict[str, _Heard] = {}
        collectors: dict[str, Numbers | Camera] = {}
        available: set[str] = set()
        for file in self.parts:
            with _opened(file) as storage:
                available.update(storage.topics)
                for topic in topics.keys() & storage.topics.keys() - heard.keys():
                    heard[topic] = _Heard(storage.topics[topic])
                    for name in wanted:
                        if _topic_of(name) == topic:
                            collectors[name] = self._collector(name, heard[topic])
                for topic, logged, data in storage.messages(topics):
                    heard[topic].add(file, logged, data)
        faults = {}
        for topic in topics:
            if topic not in heard or not heard[topic].logged:
                hint = suggestion(topic, sorted(available - {topic}))
                faults[topic] = f"{self.where} has no messages of {topic}. {hint}"
        collectors = {n: each for n, each in collectors.items() if _topic_of(n) not in faults}
        return heard, collectors, faults

    def _collector(self, name: str, heard: _Heard) -> Numbers | Camera:
        topic, _, member = name.partition(".")
        if heard.topic.type in CAMERAS and member in ("", "data"):
            heard.cameras.append(Camera(topic, heard.topic, self.where))
            return heard.cameras[-1]
        heard.numbers.append(Numbers(name, heard.topic, route_of(member)))
        return heard.numbers[-1]

    def _text(self, heard: _Heard, name: str) -> str:
        members: list[Member] = members_of(heard.topic, route_of(name.partition(".")[2]))
        if len(members) != 1 or not members[0].is_text or members[0].is_array:
            raise DataError(f"{self.where}: {name} is not one text. Check " + Setting("map") + ".")
        return str(members[0].of(heard.first))


def _topic_of(name: str) -> str:
    """The name of a topic has no dot, so what follows one is a member."""
    return name.partition(".")[0]


def _times(
    heard: Mapping[str, _Heard], lasting: Collection[str]
) -> tuple[str, dict[str, IndexArray]]:
    """Return what the times are, and those of each topic.

    Only the `lasting` topics decide, or a bag with a success would be timed unlike one without.
    """
    logged = {topic: np.array(each.logged) for topic, each in heard.items()}
    stamps = {topic: np.array(each.stamps) for topic, each in heard.items()}
    if heard and _are_on_one_clock(stamps, logged):
        return "header stamps", stamps
    times = {topic: stamps[topic] for topic in heard if topic in lasting}
    if not times or not _are_on_one_clock(times, {topic: logged[topic] for topic in times}):
        return _LOGGED, logged
    densest = max(times, key=lambda topic: len(logged[topic]))
    lags = logged[densest] - stamps[densest]
    for topic in heard:
        if topic not in lasting:
            # An event gets the stamp that a message which was logged just then would have.
            nearby = logged[densest].searchsorted(logged[topic]).clip(max=len(lags) - 1)
            times[topic] = logged[topic] - lags[nearby]
    return "header stamps", times


def _delays(heard: Mapping[str, _Heard]) -> dict[str, float]:
    """Return the usual seconds from stamp to logging, of the topics stamped by the same clock."""
    delays = {}
    for topic, each in heard.items():
        if each.has_stamps:
            delay = float(np.median(np.subtract(each.logged, each.stamps)))
            if 0 < delay < _LONGEST_DELAY:
                delays[topic] = delay / SECOND
    return delays


def _are_on_one_clock(stamps: dict[str, IndexArray], logged: dict[str, IndexArray]) -> bool:
    """That clock need not be the recorder's, nor run at its speed: a simulator's does not."""
    for stamped in stamps.values():
        is_stuck = len(stamped) > 1 and np.ptp(stamped) == 0
        # A simulator's clock starts at zero. Anywhere else, zero is a stamp that nobody set.
        if len(stamped) == 0 or is_stuck or not stamped[1:].all():
            return False
        if (np.diff(stamped) < -_MOST_SKEW).any():  # The clock was set back.
            return False
    densest = max(logged, key=lambda topic: len(logged[topic]))
    usual_lags = logged[densest] - stamps[densest]
    for topic, times in logged.items():
        skews = times - stamps[topic] - np.interp(times, logged[densest], usual_lags)
        if np.median(np.abs(skews)) > _MOST_SKEW:
            return False
    return True


def _survey(bags: list[_Bag], where: str) -> DataError:
    """List the topics of the first few bags."""
    topics: dict[str, Topic] = {}
    runs: dict[str, list[Ticks]] = defaultdict(list)
    results = list(runner.in_processes(_topics_in, bags[:_MOST_SURVEYED]))
    for result in results:
        for name, (topic, times) in {} if isinstance(result, str) else result.items():
            topics[name] = topic
            runs[name].append(Ticks(times))
    if not topics:
        faults = [result for result in results if isinstance(result, str)]
        return DataError(faults[0] if faults else f"{where} holds no messages. Record it again.")

    members: dict[str, list[str]] = {name: [] for name in sorted(topics)}
    for name in members:
        with suppress(DataError):  # Its type has no definition.
            members[name] = [] if topics[name].type in CAMERAS else outline(topics[name])
    entries = []
    for name, names in members.items():
        kind = topics[name].type.replace("/msg/", "/")
        entries.append(entry_of(name, kind, runs[name], names))
    if len(bags) > _MOST_SURVEYED:
        where += f" (the first {_MOST_SURVEYED} of {len(bags):,} bags)"
    return UnchosenError(where, entries, _suggested(topics, members))


def _topics_in(bag: _Bag) -> dict[str, tuple[Topic, IndexArray]] | str:
    topics: dict[str, Topic] = {}
    times: dict[str, array[int]] = defaultdict(lambda: array("q"))
    try:
        for file in bag.parts:
            with _opened(file) as storage:
                topics |= storage.topics
                for topic, logged, _ in storage.messages(storage.topics):
                    times[topic].append(logged)
    except DataError as error:
        return error.message
    return {name: (topics[name], np.sort(logged)) for name, logged in times.items()}


def _suggested(topics: Mapping[str, Topic], members: Mapping[str, list[str]]) -> dict[str, str]:
    """Guess by names. It is only shown, for the user to correct."""
    found: dict[str, str] = {}
    for name, names in members.items():
        kind = topics[name].type
        if kind in CAMERAS:
            words = re.sub(r"/(image(_raw|_rect\w*)?|compressed\w*)(?=/|$)", "", name)
            camera = words.strip("/").replace("/", "_") or "camera"
            found[f"observations/images/{camera}"] = name
        elif names and _COMMANDS.search(name):
            found.setdefault("actions", name if kind.endswith("Twist") else f"{name}.{names[0]}")
        elif kind == "std_msgs/msg/String" and re.search("task|instruction|language", name):
            found.setdefault("language", f"{name}.data")
        elif kind.endswith("/JointState"):
            found.setdefault("observations/state", f"{name}.position")
        elif kind.endswith("/Odometry"):
            found.setdefault("observations/pose", f"{name}.pose.pose")
        elif kind.endswith(("/Pose", "/PoseStamped")):
            found.setdefault("observations/pose", name)
    return dict(sorted(found.items(), key=lambda item: paths.root_of(item[0]) == "actions"))
