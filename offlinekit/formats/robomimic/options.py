"""The reading options of a file of demos."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from offlinekit.formats.arrays.options import FlatOptions, NameMap
from offlinekit.formats.format import ReadOptions


@dataclass(frozen=True)
class DemoOptions(ReadOptions):
    """The options that demos share with flat files, where `FlatOptions` explains them."""

    map: NameMap = field(default_factory=dict)
    first_row: Literal["step", "placeholder"] | None = None
    last_row: Literal["step", "final"] | None = None

    @cached_property
    def flat(self) -> FlatOptions:
        return FlatOptions(map=self.map, first_row=self.first_row, last_row=self.last_row)
