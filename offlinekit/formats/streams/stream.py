"""A stream: messages that each have a time. All times are whole nanoseconds, so none is rounded."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from offlinekit.base.types import IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import Field

SECOND = 10**9
# Fewer long gaps than this are pauses, and not the stream's own rhythm.
_LEAST_BURSTS = 20


class Ticks:
    """When a stream's messages came, in order."""

    def __init__(self, times: IndexArray) -> None:
        self.times = times

    @cached_property
    def _gaps(self) -> IndexArray:
        """A network may hand messages over in bursts. Each burst then counts as one message."""
        gaps = np.diff(self.times)
        gaps = gaps[gaps > 0]
        mean = gaps.mean() if len(gaps) else 0
        if np.count_nonzero(gaps > mean) >= _LEAST_BURSTS and np.median(gaps) < mean / 10:
            gaps = gaps[gaps > mean / 10]
        return gaps

    @cached_property
    def period(self) -> float:
        """The usual time between messages. It is infinite for one that is sent only once."""
        return float(np.median(self._gaps)) if len(self._gaps) else np.inf

    @property
    def rate(self) -> float:
        """Messages per second, while none is dropped."""
        usual = self._gaps[self._gaps < 1.5 * self.period]
        return SECOND / float(usual.mean()) if len(usual) else 0.0

    @property
    def dropped(self) -> int:
        """How many messages the gaps have room for."""
        long = self._gaps[self._gaps >= 1.5 * self.period]
        return int((np.rint(long / self.period) - 1).sum())

    @property
    def longest_gap(self) -> float:
        """In seconds."""
        return int(self._gaps.max(initial=0)) / SECOND


class Stream(Ticks):
    """Messages in the order of their times, whatever the order in which they were recorded.

    Args:
        name: What the recording calls it.
        values: A row for each message.
        are_joints: Whether its columns are joints that are known by name.
    """

    def __init__(
        self, name: str, times: IndexArray, values: Field, *, are_joints: bool = False
    ) -> None:
        if (times[1:] < times[:-1]).any():
            order = times.argsort(kind="stable")
            times, values = times[order], views.take(values, order)
        super().__init__(times)
        self.name, self.values, self.are_joints = name, values, are_joints

    @property
    def is_camera(self) -> bool:
        return self.values.kind == "image"


@dataclass(frozen=True)
class Streams:
    """What was chosen of one recording.

    Attributes:
        fields: For each field, the streams whose columns it joins.
        times: What the times are, such as `header stamps`. None if they only number the rows.
        clock: The times of the stream that `clock` names, if that is no field.
        columns: Values that describe the whole recording.
        unread: The fields that `keep` and `drop` leave out.
        silent: For each field of events of which none came: what to say if none does anywhere.
        delays: By stream, how many seconds its messages are older than their times say.
    """

    fields: dict[str, list[Stream]]
    times: str | None
    clock: Ticks | None = None
    columns: dict[str, str] = field(default_factory=dict)
    unread: tuple[str, ...] = ()
    silent: dict[str, str] = field(default_factory=dict)
    delays: dict[str, float] = field(default_factory=dict)
