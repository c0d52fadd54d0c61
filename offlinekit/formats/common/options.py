"""How to read an input: the options of `convert` and `offlinekit.open`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from offlinekit.core import paths
from offlinekit.core.errors import DataError, UsageError, require_choice
from offlinekit.core.types import Json, PathLike

BOUNDARY_RULES = ("auto", "flags", "timeouts", "jumps")
FLAT_OPTIONS = ("boundaries", "jump_distance", "max_episode_steps", "qlearning")
_FORMAT_OPTIONS = (*FLAT_OPTIONS, "map", "cameras", "image_size", "language")
# These say where things are, or how to get them, and have no place in a manifest.
_UNRECORDED = ("allow_links", "refresh", "mirror")
_ALWAYS_KEPT = (*paths.FLAGS, "absorbing")


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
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

    def __post_init__(self) -> None:
        for name in ("keep", "drop", "allow_links", "cameras", "imports"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str | Path) else (*value,))
        require_choice("--boundaries", self.boundaries, BOUNDARY_RULES)
        require_choice("--on-error", self.on_error, ("stop", "skip"))
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise UsageError("--max-episode-steps must be at least 1.")
        if self.qlearning and self.boundaries not in ("auto", "flags"):
            raise UsageError("--qlearning always cuts at flags. Leave out --boundaries.")
        if self.jump_distance is not None and self.boundaries != "jumps":
            raise UsageError("--jump-distance goes with --boundaries jumps.")
        for pattern in self.drop:
            if pattern in _ALWAYS_KEPT:
                raise UsageError(f"{pattern} cannot be dropped: it marks how episodes end.")

    def given(self) -> Json:
        """Return the options that differ from their defaults, as the history records them."""
        default = ReadOptions()
        names = (option.name for option in fields(self) if option.name not in _UNRECORDED)
        given = {n: getattr(self, n) for n in names if getattr(self, n) != getattr(default, n)}
        return given | ({"language": Path(self.language).name} if self.language else {})

    def allow_only(self, applicable: Iterable[str], where: str, kind: str) -> None:
        """Refuse the options that mean nothing to this kind of input, rather than ignore them."""
        for name in sorted(self.given().keys() & {*_FORMAT_OPTIONS} - {*applicable}):
            raise DataError(
                f"{where}: --{name.replace('_', '-')} does not apply to {kind}. Leave it out."
            )

    def wants(self, path: str) -> bool:
        """Whether `--keep` and `--drop` let a field be read.

        Next observations are read with their observations, unless they are dropped by name.
        """
        if path in _ALWAYS_KEPT:
            return True
        if any(paths.matches(path, pattern) for pattern in self.drop):
            return False
        if paths.root_of(path) == "next_observations":
            return self.wants(path.removeprefix("next_"))
        return not self.keep or any(paths.matches(path, pattern) for pattern in self.keep)

    def choose(self, available: Iterable[str], where: str) -> list[str]:
        """Return the wanted fields, having checked that each pattern matches something."""
        known = list(available)
        for pattern in (*self.keep, *self.drop):
            paths.matching(known, pattern, where)
        return [path for path in known if self.wants(path)]
