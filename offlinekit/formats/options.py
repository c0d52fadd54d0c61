"""The reading options that every format has. A format with more of its own subclasses them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from offlinekit.core import paths
from offlinekit.core.errors import DataError, UsageError
from offlinekit.core.parameters import Option
from offlinekit.core.types import PathLike


@dataclass(frozen=True)
class ReadOptions:
    """What to read of an input.

    Args:
        format: The input's format. Default: told from its content.
        keep: Read only these fields: names, groups or globs.
        drop: Do not read these fields.
        limit: Read at most this many episodes, the first.
        on_error: Stop at a bad episode, or leave it out and list it.
        allow_links: Follow HDF5 links into these folders too.
        fps: Record this rate, in steps per second, for a source that states none.
    """

    format: str | None = None
    keep: Annotated[Sequence[str], Option("GLOB")] = ()
    drop: Annotated[Sequence[str], Option("GLOB")] = ()
    limit: Annotated[int | None, Option("N", least=1)] = None
    on_error: Literal["stop", "skip"] = "stop"
    allow_links: Annotated[Sequence[PathLike], Option("FOLDER", recorded=False)] = ()
    fps: Annotated[float | None, Option("RATE", least=0.001, most=1e6)] = None

    def __post_init__(self) -> None:
        for pattern in self.drop:
            if pattern in paths.END_MARKS:
                raise UsageError(f"{pattern} cannot be dropped: it marks how episodes end.")

    def wants(self, path: str) -> bool:
        """Whether `--keep` and `--drop` let a field be read.

        Next observations are read with their observations, unless they are dropped by name.
        """
        if not (self.keep or self.drop):  # This is asked of every array of every episode.
            return True
        if paths.root_of(path) == "next_observations":
            return paths.is_kept(path, (), self.drop) and self.wants(path.removeprefix("next_"))
        return paths.is_kept(path, self.keep, self.drop)

    def choose(self, available: Iterable[str], where: str) -> list[str]:
        """Return the wanted fields, having checked that each pattern matches something."""
        known = list(available)
        paths.choose(known, self.keep, self.drop, where)
        return [path for path in known if self.wants(path)]


class InapplicableOptionError(DataError):
    """A reading option means nothing to this input, so it is refused rather than ignored."""

    def __init__(self, fact: str, option: str) -> None:
        super().__init__(fact, option)
        # A recipe words the fix in its own terms.
        self.fact, self.option = fact, option

    @property
    def message(self) -> str:
        return f"{self.fact} Leave it out."
