"""How to read an input: the options of `convert` and `offlinekit.open`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from offlinekit.core import paths
from offlinekit.core.errors import DataError, UsageError, require_choice
from offlinekit.core.options import Options, flag
from offlinekit.core.types import Json, PathLike

BOUNDARY_RULES = ("auto", "flags", "timeouts", "jumps")
FLAT_OPTIONS = ("boundaries", "jump_distance", "max_episode_steps", "qlearning")
_FORMAT_OPTIONS = (*FLAT_OPTIONS, "map", "cameras", "image_size", "language")
# These say where things are, or how to get them, and have no place in a manifest.
_UNRECORDED = ("allow_links", "refresh", "mirror")


class InapplicableOptionError(DataError):
    """A reading option means nothing to this input. A recipe words the fix in its own terms."""

    def __init__(self, fact: str, option: str) -> None:
        super().__init__(fact, option)
        self.fact, self.option = fact, option

    def __str__(self) -> str:
        return f"{self.fact} Leave it out."


@dataclass(frozen=True)
class ReadOptions(Options):
    format: str | None = None
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    limit: int | None = None
    on_error: str = "stop"
    allow_links: Sequence[PathLike] = ()
    # Flat files.
    boundaries: str = "auto"
    jump_distance: float | None = None
    max_episode_steps: int | None = None
    qlearning: bool = False
    # Our name for a field -> the source's. An empty name says that the source has no such field.
    map: Mapping[str, str] = field(default_factory=dict)
    # DROID. The size is (width, height).
    cameras: Sequence[str] = ()
    image_size: tuple[int, int] | None = None
    language: PathLike | None = None
    # Dataset ids.
    refresh: bool = False
    mirror: str | None = None
    imports: Sequence[str] = ()

    def check(self) -> None:
        cameras = (part.strip() for text in self.cameras for part in text.split(","))
        object.__setattr__(self, "cameras", tuple(filter(None, cameras)))
        object.__setattr__(self, "image_size", _size(self.image_size))
        require_choice("--boundaries", self.boundaries, BOUNDARY_RULES)
        require_choice("--on-error", self.on_error, ("stop", "skip"))
        self.require_at_least(1, "limit", "max_episode_steps")
        self.require_at_least(0, "jump_distance")
        if self.qlearning and self.boundaries not in ("auto", "flags"):
            raise UsageError("--qlearning always cuts at flags. Leave out --boundaries.")
        if self.jump_distance is not None and self.boundaries != "jumps":
            raise UsageError("--jump-distance goes with --boundaries jumps.")
        for pattern in self.drop:
            if pattern in paths.END_MARKS:
                raise UsageError(f"{pattern} cannot be dropped: it marks how episodes end.")

    def given(self) -> Json:
        """Return the options that differ from their defaults, as the history records them."""
        given = {name: v for name, v in super().given().items() if name not in _UNRECORDED}
        return given | ({"language": Path(self.language).name} if self.language else {})

    def allow_only(self, applicable: Iterable[str], where: str, kind: str) -> None:
        """Refuse the options that mean nothing to this kind of input, rather than ignore them."""
        for name in sorted(self.given().keys() & {*_FORMAT_OPTIONS} - {*applicable}):
            raise InapplicableOptionError(f"{where}: {flag(name)} does not apply to {kind}.", name)

    def wants(self, path: str) -> bool:
        """Whether `--keep` and `--drop` let a field be read.

        Next observations are read with their observations, unless they are dropped by name.
        """
        if paths.root_of(path) == "next_observations":
            return paths.is_kept(path, (), self.drop) and self.wants(path.removeprefix("next_"))
        return paths.is_kept(path, self.keep, self.drop)

    def choose(self, available: Iterable[str], where: str) -> list[str]:
        """Return the wanted fields, having checked that each pattern matches something."""
        known = list(available)
        paths.choose(known, self.keep, self.drop, where)
        return [path for path in known if self.wants(path)]


def _size(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    text = "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size)
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:[xX]([1-9]\d{0,3}))?", text.strip())):
        raise UsageError(f"--image-size takes a size such as 320x180 or 128, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])
