"""What a user, or a catalogue, may state about home-made arrays. The rest is inferred."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from offlinekit.base.messages import Setting, UsageError, log
from offlinekit.base.options import Option, text_of
from offlinekit.base.types import IndexArray
from offlinekit.formats.format import InapplicableOptionError, ReadOptions

_SETTLED = "its episodes are known, so every step with a next observation is kept"


def _with_commas(pairs: Mapping[str, Any], flag: str) -> dict[str, str]:
    """Python and recipes may give a list of names, which the shell writes with commas."""
    mapping = {}
    for ours, theirs in pairs.items():
        names = theirs if isinstance(theirs, list | tuple) else [theirs]
        mapping[ours] = ",".join(text_of(name, flag) for name in names)
    return mapping


# The type of `map`. Once it is parsed, each value is text.
NameMap: TypeAlias = Annotated[Mapping[str, Any], Option("FIELD=NAME", parse=_with_commas)]


@dataclass(frozen=True)
class FlatOptions(ReadOptions):
    """What a source's arrays are called, how they are laid out, and where its episodes end.

    Args:
        map: Read FIELD from the array NAME; with no NAME, ignore the input's FIELD. A glob or
            a list, as in 'observations=qpos,vel_*', joins arrays into one vector, and
            'actions=data[3:5]' takes some columns.
        axes: Arrays: what their leading axes are. Default: what the data shows.
        autoreset: Steps of a vector environment: whether the row after each flag only resets
            (next-step, Gymnasium 1's default), the flag's own row does (same-step), or neither.
        first_row: Arrays: whether an episode's first action and reward are placeholders, as in
            Dreamer, ExORL and V-D4RL.
        last_row: Arrays: whether an episode's last row holds only the final observation, as in
            RLDS and OGBench.
        filled_rows: A preallocated buffer: read only this many rows. Default: its stored size.
        oldest_row: A buffer that has wrapped around: start at this row. Default: its stored
            position.
        boundaries: Where episodes end.
        jump_distance: With `boundaries` jumps: a step longer than this is a jump. Default:
            estimated.
        max_episode_steps: End an episode after this many steps.
        qlearning: Flat files: keep what d4rl.qlearning_dataset keeps.
    """

    map: NameMap = field(default_factory=dict)
    axes: Literal["steps", "steps,envs", "episodes,steps"] | None = None
    autoreset: Literal["next-step", "same-step", "disabled"] | None = None
    first_row: Literal["step", "placeholder"] | None = None
    last_row: Literal["step", "final"] | None = None
    filled_rows: Annotated[int | None, Option("N", least=1)] = None
    oldest_row: Annotated[int | None, Option("ROW", least=0)] = None
    boundaries: Literal["auto", "flags", "timeouts", "jumps"] = "auto"
    jump_distance: Annotated[float | None, Option("D", least=0)] = None
    max_episode_steps: Annotated[int | None, Option("N", least=1)] = None
    qlearning: Annotated[bool, Option(needless_elsewhere=_SETTLED)] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qlearning and self.boundaries not in ("auto", "flags"):
            raise UsageError(
                "{qlearning} always cuts at flags. Leave out {boundaries}.",
                qlearning=Setting("qlearning"),
                boundaries=Setting("boundaries"),
            )
        if self.jump_distance is not None and self.boundaries != "jumps":
            raise UsageError(
                "{distance} goes with {jumps}.",
                distance=Setting("jump_distance"),
                jumps=Setting("boundaries", "jumps"),
            )
        if self.resets_itself and self.has_dummy_rows:
            raise UsageError(
                "{autoreset} already says what the rows at an episode's ends hold. Leave out "
                "{first} and {last}.",
                autoreset=Setting("autoreset"),
                first=Setting("first_row"),
                last=Setting("last_row"),
            )

    @property
    def resets_itself(self) -> bool:
        """Whether some rows hold a reset."""
        return self.autoreset in ("next-step", "same-step")

    @property
    def is_vector_env(self) -> bool:
        """Whether a vector environment gave the steps."""
        return self.resets_itself or self.axes == "steps,envs"

    @property
    def has_dummy_rows(self) -> bool:
        """Whether each episode has a row of actions and rewards that belongs to no step."""
        return self.first_row == "placeholder" or self.last_row == "final"

    def refuse_rings(self, where: str, kind: str) -> None:
        """For a source that turns out to keep its episodes apart."""
        for name in ("filled_rows", "oldest_row"):
            if getattr(self, name) is not None:
                fact = f"{where}: " + Setting(name) + f" does not apply to {kind}."
                raise InapplicableOptionError(fact, name)
        if self.qlearning:
            log.info(f"{where}: " + Setting("qlearning") + f" is not needed: {_SETTLED}.")


@dataclass(frozen=True)
class BoundaryHints:
    """What is known of a source's boundaries beforehand, as from the D4RL catalogue."""

    # One of the choices of `boundaries`.
    rule: str | None = None
    # The number of rows at which to cut a source that has no `timeouts`.
    step_limit: int | None = None
    # For the rule `jumps`: a move of more than this distance, in these columns, is a reset.
    jump_distance: float | None = None
    jump_columns: tuple[int | None, int | None] = (None, None)
    # The state runs on across the flags by design, so that is no reason for doubt.
    continuous: bool = False
    # For a collector whose resets can be too short to count as jumps. It gets the source's name,
    # the jumps, the timeouts and the number of steps, and returns all the last rows.
    find_resets: Callable[[str, IndexArray, IndexArray, int], IndexArray] | None = None
    # Why `rule` holds, as the log says it.
    reason: str = "the D4RL catalogue's rule"
