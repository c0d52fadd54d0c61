"""Opens one file of a bag, and gives its messages and their definitions."""

import os
import shutil
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from offlinekit.base.messages import DataError, import_extra, listing
from offlinekit.formats.rosbag.layout import METADATA, is_ros1
from offlinekit.storage import cache, temporary
from offlinekit.storage.inputs import read_text, reading

_MCAP_MAGIC = b"\x89MCAP0\r\n"
_IDL_RULE = "=" * 80 + "\n"


class Topic(NamedTuple):
    """`definition` is empty in bags from before ROS 2 Iron, which store none in SQLite."""

    type: str
    definition: str
    is_ros1: bool


class UnfinishedError(Exception):
    """A file has no index, as when its recorder was killed. The text is the command to mend it."""


class Storage:
    """An open file of a bag. Hold `lock` to read it."""

    def __init__(self, path: Path) -> None:
        self.lock = cache.Lock()
        self.topics: dict[str, Topic] = {}
        if path.suffix == ".zstd":
            path = self._unpacked(path)
        _require_finished(path)
        if _is_mcap_of_ros1(path):
            self._open_mcap_of_ros1(path)
        else:
            self._open_bag(path)

    def _unpacked(self, path: Path) -> Path:
        cleanup = ExitStack()
        folder = cleanup.enter_context(temporary.private("bag", is_folder=True))
        weakref.finalize(self, _close, cleanup.close, os.getpid())
        with _zstd().open(path) as packed, open(Path(folder, path.stem), "wb") as file:
            shutil.copyfileobj(packed, file)
        return Path(folder, path.stem)

    def _open_bag(self, path: Path) -> None:
        module = _library("rosbags.rosbag1" if is_ros1(path) else "rosbags.rosbag2")
        reader = module.Reader(path)
        try:
            reader.open()
        except module.ReaderError as error:
            if is_ros1(path) and "index" in str(error):
                raise UnfinishedError(f"rosbag reindex {path.name}") from error
            if "not ros2" in str(error) or "not supported" in str(error):
                raise DataError(f"it holds no ROS messages that can be read ({error}).") from error
            raise
        weakref.finalize(self, _close, reader.close, os.getpid())
        connections = list(reader.connections)
        for each in connections:
            self.topics[each.topic] = Topic(_full(each.msgtype), each.msgdef.data, is_ros1(path))
        self.span = (reader.start_time, reader.end_time)

        def messages(topics: Collection[str], start: int | None, stop: int | None) -> Iterator[Any]:
            chosen = [each for each in connections if each.topic in topics]
            for connection, logged, data in reader.messages(chosen, start, stop) if chosen else ():
                yield connection.topic, logged, data

        self._messages = messages

    def _open_mcap_of_ros1(self, path: Path) -> None:
        """`rosbags` reads MCAP only as ROS 2 writes it."""
        file = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, _close, file.close, os.getpid())
        reader = _library("mcap.reader").SeekingReader(file, validate_crcs=True)
        summary = reader.get_summary()
        if summary is None or summary.statistics is None:
            raise UnfinishedError(f"mcap recover {path.name} -o whole.mcap")
        for channel in summary.channels.values():
            if channel.message_encoding == "ros1":
                schema = summary.schemas[channel.schema_id]
                kind = _full(schema.name)
                self.topics[channel.topic] = Topic(kind, schema.data.decode(), is_ros1=True)
        self.span = (summary.statistics.message_start_time, summary.statistics.message_end_time)

        def messages(topics: Collection[str], start: int | None, stop: int | None) -> Iterator[Any]:
            found = reader.iter_messages(topics, starting_at=start, ending_before=stop)
            for _, channel, message in found:
                yield channel.topic, message.log_time, message.data

        self._messages = messages

    def messages(
        self, topics: Collection[str], start: int | None = None, stop: int | None = None
    ) -> Iterator[tuple[str, int, bytes]]:
        """Yield the topic, the time of logging and the bytes of each, from `start` until `stop`."""
        return self._messages(topics, start, stop)


def files_to_open(metadata: Path, where: str) -> list[Path]:
    """Return the files that a ROS 2 bag lists.

    They are opened one by one. Given their folder, `rosbags` silently passes over each topic that
    the metadata words otherwise than the data does.
    """
    with reading(f"{where}: {METADATA}"):
        text = read_text(metadata)
        stated = _library("ruamel.yaml").YAML(typ="safe").load(text)["rosbag2_bagfile_information"]
        files = [metadata.parent / Path(name).name for name in stated["relative_file_paths"]]
    missing = [file.name for file in files if not file.is_file()]
    if missing:
        raise DataError(
            f"{where} lacks {listing(missing, 4)}, which its {METADATA} lists. Copy the bag again, "
            "or name the files that it has."
        )
    return files


def _full(kind: str) -> str:
    """Return `std_msgs/msg/Header` for `std_msgs/Header`."""
    return kind.replace("/", "/msg/") if kind.count("/") == 1 else kind


def _library(module: str) -> Any:
    return import_extra(module, "ros", "Reading a bag")


def _zstd() -> Any:
    return _library("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _close(close: Callable[[], None], process: int) -> None:
    """A fork must not delete the unpacked copy of a compressed bag that its parent reads."""
    if os.getpid() == process:
        close()


def _require_finished(path: Path) -> None:
    if path.suffix == ".mcap":
        with open(path, "rb") as file:
            is_mcap = file.read(len(_MCAP_MAGIC)) == _MCAP_MAGIC
            if is_mcap and not (file.seek(-8, os.SEEK_END) and file.read() == _MCAP_MAGIC):
                raise UnfinishedError(f"mcap recover {path.name} -o whole.mcap")


def _is_mcap_of_ros1(path: Path) -> bool:
    """The header, which follows the magic, starts with the profile."""
    with open(path, "rb") as file:
        head = file.read(25)
    return head.startswith(_MCAP_MAGIC) and head.endswith(b"\x04\0\0\0ros1")


@lru_cache(maxsize=256)
def types_of(topic: Topic) -> Any:
    """Return a store of a topic's type, and of those within it."""
    typesys = _library("rosbags.typesys")
    if not topic.definition:
        store = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)
        if topic.type not in store.fielddefs:
            raise DataError(
                f"the bag has no definition of {topic.type}, as ROS 2 stored none in SQLite before "
                "Iron. Where that type is installed, make it an MCAP bag with `ros2 bag convert`."
            )
        return store
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    try:
        if topic.definition.startswith(_IDL_RULE + "IDL: "):
            for section in topic.definition.split(_IDL_RULE)[1:]:
                store.register(typesys.get_types_from_idl(section.partition("\n")[2]))
        else:
            store.register(typesys.get_types_from_msg(topic.definition, topic.type))
    except typesys.TypesysError as error:
        raise DataError(
            f"the definition of {topic.type} is not that of a ROS message. Choose another topic."
        ) from error
    return store


def decoder_of(topic: Topic) -> Callable[[bytes], Any]:
    store = types_of(topic)
    if topic.is_ros1:
        return partial(store.deserialize_ros1, typename=topic.type)

    def decode(data: bytes) -> Any:
        # ROS 2 may compress each message. One that it has not starts with a zero.
        return store.deserialize_cdr(_zstd().decompress(data) if data[0] else data, topic.type)

    return decode
