"""One thing that is wrong. The codes are stable: see docs/checking.md."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias, get_args

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError
from offlinekit.core.naming import episodes_text, file_of
from offlinekit.core.types import IndexArray, Json

Error: TypeAlias = Literal["unreadable", "broken-format", "digest-mismatch", "not-finite"]
Code: TypeAlias = Literal[
    Error,
    "no-digest",
    "text-observations",
    "black-camera",
    "frozen-camera",
    "frozen-values",
    "spike",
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
    "split-leak",
]
ERRORS, CODES = get_args(Error), get_args(Code)
# These are faults of the flags or of a split. The steps of the episodes that they name are sound.
_NOT_OF_STEPS = ("no-reset", "time-limit-terminal", "unflagged-tail", "split-leak")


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
