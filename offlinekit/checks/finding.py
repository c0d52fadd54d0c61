"""A finding is one thing that is wrong. Its code is stable: see docs/checking.md.

Here too is how `info`, `check`, `diff` and `report` name a type, a column, an episode and a step.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np

from offlinekit.base.messages import DataError, counted, listing
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import Field, dtype_name
from offlinekit.fields.meaning import Meaning

_MOST_NAMES = 64
_MOST_EPISODES = 6


def type_name(values: Field | Array) -> str:
    """Return `float32`, `bool`, `text`, `bytes` or the like."""
    is_bytes = isinstance(values, Field) and values.kind == "bytes"
    return "bytes" if is_bytes else dtype_name(values.dtype)


def column_name(values: Field | Array, index: tuple[int, ...]) -> str:
    """Return the name of the column in which this index into a row lies, or "" if it has none."""
    if not isinstance(values, Field):
        return ""
    return values.description.name_of(index[-1] if index else 0)


def column_unit(field: Field, index: tuple[int, ...]) -> str:
    return field.description.unit_of(index[-1] if index else 0)


def columns_text(description: Meaning) -> str:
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
    shown = []
    for episode in episodes[:_MOST_EPISODES].tolist():
        file = file_of(dataset, episode)
        says_more = has_files and file != f"episode {episode}"
        shown.append(noted(str(episode), file if says_more else ""))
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


Error: TypeAlias = Literal[
    "unreadable", "broken-format", "digest-mismatch", "not-finite", "split-leak"
]
Code: TypeAlias = Literal[
    Error,
    "no-digest",
    "text-observations",
    "black-camera",
    "frozen-camera",
    "frozen-values",
    "spike",
    "stale-first-observation",
    "time-gap",
    "action-lag",
    "short-episode",
    "over-limit",
    "constant-column",
    "action-out-of-space",
    "state-jump",
    "no-reset",
    "time-limit-terminal",
    "unflagged-tail",
    "duplicate-episodes",
]
ERRORS, CODES = get_args(Error), get_args(Code)
# These are faults of the flags, of a split or of the recorder. Leaving episodes out mends none.
_NOT_OF_STEPS = (
    "no-reset",
    "time-limit-terminal",
    "unflagged-tail",
    "split-leak",
    "stale-first-observation",
)


@dataclass(frozen=True, eq=False)
class Finding:
    """One fault, however often it occurs. `episode` and `step` place its first occurrence."""

    code: str
    message: str
    field: str | None = None
    episode: int | None = None
    step: int | None = None
    count: int = 1
    # All the episodes that have it, in order.
    episodes: IndexArray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    # The step at which it starts in each of those, where the search knows that.
    steps: IndexArray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of_error(cls, code: str, error: DataError, field: str | None = None) -> Self:
        return cls(code, " ".join(error.message.split("\n")), field)

    def to_json(self, dataset: Dataset | None) -> Json:
        message, episodes, files = self.message, self.episodes.tolist(), []
        if dataset is not None and episodes:
            files = [file_of(dataset, episode) for episode in episodes]
            if self.code == "unreadable":
                message += f" That spoils {episodes_text(dataset, self.episodes)}."
        severity = "error" if self.code in ERRORS else "warning"
        details = {"message": message, "episodes": episodes, "files": files}
        return {"severity": severity, **vars(self), **details, "steps": self.steps.tolist()}


def spoils_episodes(code: str) -> bool:
    """Whether the episodes of a finding with this code are unfit to train on."""
    return code not in _NOT_OF_STEPS


def attempt(search: Callable[[], Iterable[Finding]], code: str) -> list[Finding]:
    """Return what a search finds. If the data stops it, that is one more finding."""
    found: list[Finding] = []
    try:
        found.extend(search())
    except DataError as error:
        found.append(Finding.of_error(code, error))
    return found


def verdict(
    findings: Iterable[Finding],
    dataset: Dataset | None = None,
    *,
    strict: bool = False,
    ignore: Collection[str] = (),
) -> Json:
    """Return what `check --json` prints, with each finding once and errors first."""
    distinct: dict[str, Finding] = {}
    for finding in findings:
        distinct.setdefault(finding.message, finding)
    kept = [finding for finding in distinct.values() if finding.code not in ignore]
    kept.sort(key=lambda finding: CODES.index(finding.code))
    errors = sum(finding.code in ERRORS for finding in kept)
    return {
        "ok": not (kept if strict else errors),
        "errors": errors,
        "warnings": len(kept) - errors,
        "findings": [finding.to_json(dataset) for finding in kept],
    }
