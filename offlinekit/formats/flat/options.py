"""The reading options of sources whose episodes lie end to end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from offlinekit.core.errors import UsageError
from offlinekit.core.feedback import log
from offlinekit.core.parameters import Option
from offlinekit.core.spelling import flag_of
from offlinekit.formats.options import InapplicableOptionError, ReadOptions

_SETTLED = "its episodes are known, so every step with a next observation is kept"


@dataclass(frozen=True)
class FlatOptions(ReadOptions):
    """How to name the arrays of a flat source, and where its episodes end.

    Args:
        map: Read FIELD from the array NAME; with no NAME, ignore the input's FIELD.
        boundaries: Flat files: where episodes end.
        jump_distance: With `boundaries` jumps: a step longer than this is a jump. Default:
            estimated.
        max_episode_steps: Flat files with no timeouts: end an episode after this many steps.
        qlearning: Flat files: keep what d4rl.qlearning_dataset keeps.
    """

    map: Annotated[Mapping[str, str], Option("FIELD=NAME")] = field(default_factory=dict)
    boundaries: Literal["auto", "flags", "timeouts", "jumps"] = "auto"
    jump_distance: Annotated[float | None, Option("D", least=0)] = None
    max_episode_steps: Annotated[int | None, Option("N", least=1)] = None
    qlearning: Annotated[bool, Option(needless_elsewhere=_SETTLED)] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qlearning and self.boundaries not in ("auto", "flags"):
            raise UsageError("--qlearning always cuts at flags. Leave out --boundaries.")
        if self.jump_distance is not None and self.boundaries != "jumps":
            raise UsageError("--jump-distance goes with --boundaries jumps.")

    def refuse_boundaries(self, where: str, kind: str) -> None:
        """For a source that turns out to keep its episodes apart."""
        for name in ("boundaries", "jump_distance", "max_episode_steps"):
            if getattr(self, name) != getattr(FlatOptions, name):
                fact = f"{where}: {flag_of(name)} does not apply to {kind}."
                raise InapplicableOptionError(fact, name)
        if self.qlearning:
            log.info(f"{where}: --qlearning is not needed: {_SETTLED}.")
