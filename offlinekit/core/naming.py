"""How `info`, `check`, `diff` and `report` name a type, a column, an episode and a step."""

from typing import NamedTuple

from offlinekit.core.dataset import Dataset
from offlinekit.core.description import Description
from offlinekit.core.errors import counted, listing
from offlinekit.core.fields import Field, dtype_name
from offlinekit.core.types import Array, IndexArray

_MOST_NAMES = 64
_MOST_EPISODES = 6


def type_name(values: Field | Array) -> str:
    """Return `float32`, `bool`, `text`, `bytes` or the like."""
    is_bytes = isinstance(values, Field) and values.kind == "bytes"
    return "bytes" if is_bytes else dtype_name(values.dtype)


def column_name(values: Field | Array, index: tuple[int, ...]) -> str:
    """Return the name of the column in which this index into a row lies, or "" if it has none."""
    return (
        values.description.name_of(index[-1] if index else 0) if isinstance(values, Field) else ""
    )


def column_unit(field: Field, index: tuple[int, ...]) -> str:
    return field.description.unit_of(index[-1] if index else 0)


def columns_text(description: Description) -> str:
    """Return `x (m), y (m), 2`; or `in m`, where there is only a unit; or nothing."""
    names, units = description.names, description.units
    if not names and not isinstance(units, tuple):
        return f"in {units}" if units else ""
    columns = range(len(names or units or ()))
    labels = (noted(description.name_of(i) or str(i), description.unit_of(i)) for i in columns)
    return listing(labels, _MOST_NAMES)


def noted(text: str, note: str) -> str:
    """Return `text (note)`, or the text alone if there is no note."""
    return f"{text} ({note})" if note else text


def file_of(dataset: Dataset, episode: int) -> str:
    """Return the file or group that an episode was read from, or else the name of its source."""
    sources, names = dataset.manifest.sources, dataset.columns.get("name")
    source = sources[int(dataset.columns["source"][episode])].name
    if names is None or not names[episode]:
        return source
    return f"{source}: {names[episode]}" if len(sources) > 1 else str(names[episode])


def episodes_text(dataset: Dataset, episodes: IndexArray) -> str:
    """Return `episode 4 (demo_4)`, or `2 episodes [0 (demo_0), 4 (demo_4)]`.

    Files are named where they tell episodes apart.
    """
    has_files = "name" in dataset.columns or len(dataset.manifest.sources) > 1
    files = {e: file_of(dataset, e) for e in episodes[:_MOST_EPISODES].tolist()}
    shown = [
        noted(str(episode), file if has_files and file != f"episode {episode}" else "")
        for episode, file in files.items()
    ]
    if len(episodes) == 1:
        return f"episode {shown[0]}"
    more = f" and {len(episodes) - len(shown):,} more" if len(episodes) > len(shown) else ""
    return f"{counted(len(episodes), 'episode')} [{', '.join(shown)}{more}]"


class Place(NamedTuple):
    """An episode, and a step of it."""

    episode: int
    step: int

    @classmethod
    def of_row(cls, offsets: IndexArray, row: int) -> "Place":
        episode = int(offsets.searchsorted(row, "right")) - 1
        return cls(episode, row - int(offsets[episode]))

    def text(self, dataset: Dataset) -> str:
        """Return `episode 3, step 40 (2.67 s)`."""
        return f"episode {self.episode:,}, {self.step_text(dataset)}"

    def step_text(self, dataset: Dataset) -> str:
        """Where the source states its rate, add the time at which its recording shows the step."""
        fps = dataset.manifest.sources[dataset.columns["source"][self.episode]].fps
        recorded_step = int(dataset.columns["first_step"][self.episode]) + self.step
        return noted(f"step {self.step:,}", f"{recorded_step / fps:.2f} s" if fps else "")
