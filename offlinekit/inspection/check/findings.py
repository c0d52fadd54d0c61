"""What `check` can find. The codes are stable: see docs/checking.md."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias, get_args

from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.types import IndexArray, Json

Error: TypeAlias = Literal["unreadable", "broken-format", "digest-mismatch", "not-finite"]
Code: TypeAlias = Literal[
    Error,
    "no-digest",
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


@dataclass(frozen=True)
class Finding:
    """One fault, however often it occurs. `episode` and `step` place its first occurrence."""

    code: str
    message: str
    field: str | None = None
    episode: int | None = None
    step: int | None = None
    count: int = 1

    @classmethod
    def of_error(cls, code: str, error: DataError, field: str | None = None) -> "Finding":
        return cls(code, " ".join(error.message.split("\n")), field)

    def to_json(self) -> Json:
        return {"severity": "error" if self.code in ERRORS else "warning", **asdict(self)}


def named(episodes: IndexArray) -> str:
    """Return "episode 4", or "3 episodes (0, 4, 9)"."""
    if len(episodes) == 1:
        return f"episode {episodes[0]:,}"
    return f"{counted(len(episodes), 'episode')} ({listing(episodes.tolist(), 6)})"


def attempt(search: Callable[[], Iterable[Finding]], code: str) -> list[Finding]:
    """Return what a search finds. If the data stops it, that is one more finding."""
    found: list[Finding] = []
    try:
        found.extend(search())
    except DataError as error:
        found.append(Finding.of_error(code, error))
    return found


def verdict(
    findings: Iterable[Finding], *, strict: bool = False, ignore: Collection[str] = ()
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
        "findings": [finding.to_json() for finding in kept],
    }
