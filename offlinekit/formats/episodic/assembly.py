"""The earlier way to call `assemble`, for the readers that have not moved to `Episodes`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from offlinekit.core.dataset import Dataset, Input
from offlinekit.core.manifest import Source
from offlinekit.formats import episodic
from offlinekit.formats.options import ReadOptions


class _Keyed(episodic.Episodes):
    def __init__(self, reader: Any, keys: Sequence[Any], where: str) -> None:
        super().__init__(where, [reader.label(key) for key in keys])
        self.reader, self.keys = reader, keys
        self.batch_size, self.most_open = reader.batch_size, reader.most_open

    def open(self, index: int) -> Any:
        return self.reader.open(self.keys[index])

    def place(self, index: int) -> Any:
        return self.reader.where(self.keys[index])

    def files(self, index: int) -> Iterable[Path]:
        return list(self.reader.files(self.keys[index]))


def assemble(
    reader: Any,
    keys: Sequence[Any],
    *,
    name: str,
    source: Source,
    options: ReadOptions,
    inputs: tuple[Input, ...] = (),
) -> Dataset:
    return episodic.assemble(_Keyed(reader, keys, name), source, options, inputs)
