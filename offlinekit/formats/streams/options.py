"""What a user may state about streams that have clocks of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from offlinekit.base.messages import Setting, UsageError
from offlinekit.base.options import Option
from offlinekit.formats.arrays.options import NameMap
from offlinekit.formats.format import ReadOptions
from offlinekit.formats.tables.options import TableOptions


@dataclass(frozen=True)
class StreamOptions(ReadOptions):
    """Which streams make each field, and how they are lined up.

    Args:
        clock: Streams: steps fall at the messages of this stream or field. Default: evenly, if
            `fps` is given, or else at those of the slowest camera, or else of the actions.
        align: Streams: give FIELD the `nearest` message, or interpolate it (`linear`). Either may
            show the future.
        max_age: Streams: cut an episode where an observation is older than this. Default: three
            of its own periods.
    """

    map: NameMap = field(default_factory=dict)
    clock: Annotated[str | None, Option("STREAM")] = None
    align: Annotated[Mapping[str, str], Option("FIELD=RULE")] = field(default_factory=dict)
    max_age: Annotated[float | None, Option("SECONDS", least=0)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for path, rule in self.align.items():
            if rule not in ("nearest", "linear"):
                raise UsageError(
                    Setting("align") + f" takes {path}=nearest or {path}=linear, not {rule!r}."
                )


@dataclass(frozen=True)
class FolderOptions(StreamOptions, TableOptions):
    """With the options of the tables that a folder holds."""
