"""What a recording holds, for a user who has yet to choose among its streams."""

from collections.abc import Mapping, Sequence
from typing import Any

from offlinekit.base.messages import DataError, Message, Setting
from offlinekit.base.types import Json
from offlinekit.formats.streams.stream import Ticks

_HEADINGS = ("stream", "type", "messages", "rate", "longest gap", "members")


class UnchosenError(DataError):
    """Streams do not say which of them are observations, and which are actions.

    Attributes:
        streams: An entry for each, as `entry_of` makes it.
        suggested: A value of `map` to try.
    """

    def __init__(self, where: str, streams: Sequence[Json], suggested: Mapping[str, str]) -> None:
        self.where, self.streams, self.suggested = where, streams, suggested
        lines: list[str] = [f"{where}: say which streams make each field. There are:", *self.table]
        lines.append("Try: " + Setting("map", suggested or {"observations": "STREAM"}))
        super().__init__(Message("\n").join(lines))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.where, self.streams, self.suggested)

    @property
    def table(self) -> list[str]:
        rows = [_HEADINGS]
        for each in self.streams:
            rate = f"{each['rate']:,.1f} Hz" if each["rate"] else ""
            gap = f"{each['longest_gap']:.3f} s" if each["rate"] else ""
            members = ", ".join(each["members"])
            rows.append((each["stream"], each["type"], f"{each['messages']:,}", rate, gap, members))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def entry_of(name: str, kind: str, runs: Sequence[Ticks], members: Sequence[str]) -> Json:
    """Describe a stream, given its messages' times in each of some recordings."""
    rates = sorted(run.rate for run in runs)
    return {
        "stream": name,
        "type": kind,
        "messages": sum(len(run.times) for run in runs),
        "rate": round(rates[len(rates) // 2], 2),
        "longest_gap": max(run.longest_gap for run in runs),
        "members": list(members),
    }
