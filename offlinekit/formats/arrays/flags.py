"""The flags of a flat source. They are believed unless the data proves them wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted, log
from offlinekit.base.types import TEXT, BoolArray, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_flags
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.evidence import Move, move_after, state_in
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.order import Recordings
from offlinekit.formats.assemble.breaks import NO_ROWS, among, leads_to, union
from offlinekit.measure.resets import Motion

# Guesses about resets look at this many rows, so that they never cost a pass over the file.
_GLANCE_ROWS = 1 << 16
_SAMPLED_ROWS = 100
# What holds after fewer flags than this may be chance.
_FEWEST_FLAGS = 3
# Where environments reset themselves, it shows at this share of the flags. A user may reset too.
_HABIT = 0.9
# In a small world, a few episodes may end where the next ones start.
_FEWEST_UNENDING = 10
# Shorter episodes of one length may well be games of so many moves.
_SHORTEST_TIME_LIMIT = 20

_NEXT_STEP = Reading(
    "the row after each flag only resets, as in Gymnasium 1's vector environments",
    autoreset="next-step",
)
_SAME_STEP = Reading("the environment resets within the flagged step", autoreset="same-step")
_NO_RESET_ROWS = Reading("no row holds a reset", autoreset="disabled")


@dataclass(frozen=True, eq=False)
class FlatSteps:
    """A source's per-step fields, and the rows at which its flags are set."""

    where: str
    count: int
    fields: Mapping[str, Field]
    terminals: IndexArray
    # None if the source has no such flag.
    timeouts: IndexArray | None
    episode_terminals: IndexArray | None
    recordings: Recordings
    # The rows whose stored next observation is only a stand-in.
    without_next: IndexArray
    # What the source calls its terminals.
    terminals_name: str

    @classmethod
    def of(
        cls,
        fields: Mapping[str, Field],
        where: str,
        recordings: Recordings,
        without_next: IndexArray,
        terminals_name: str,
    ) -> Self:
        """Check that the fields have a row per step, and read their flags."""
        count = _common_length(fields, where)
        for path in paths.under(fields, "next_observations"):
            _require_twin(fields, path, where)
        terminals = _flag_rows(fields, "terminals", where)
        return cls(
            where,
            count,
            fields,
            NO_ROWS if terminals is None else terminals,
            _flag_rows(fields, "timeouts", where),
            _flag_rows(fields, "episode_terminals", where),
            recordings,
            without_next,
            terminals_name,
        )

    @property
    def has_successors(self) -> bool:
        return bool(paths.under(self.fields, "next_observations"))

    @property
    def dead_ends(self) -> IndexArray:
        """The rows that nothing follows: where a recording stops, or the successor is unknown."""
        return union(self.recordings.last_rows(self.count), self.without_next)

    def first(self, count: int) -> Self:
        """Return only the first rows."""

        def among_first(rows: IndexArray | None) -> IndexArray | None:
            return None if rows is None else rows[rows < count]

        return replace(
            self,
            count=count,
            fields={path: views.first_rows(values, count) for path, values in self.fields.items()},
            terminals=self.terminals[self.terminals < count],
            timeouts=among_first(self.timeouts),
            episode_terminals=among_first(self.episode_terminals),
            without_next=self.without_next[self.without_next < count],
        )

    def flagged(self, rule: str) -> IndexArray:
        """Return the rows whose flags end an episode under this rule."""
        timeouts = NO_ROWS if self.timeouts is None else self.timeouts
        if rule == "episode_terminals" and self.episode_terminals is not None:
            return union(self.episode_terminals, timeouts)
        if rule == "flags":
            return union(self.terminals, timeouts)
        return timeouts if rule == "timeouts" else NO_ROWS

    def followed(self, rows: IndexArray) -> IndexArray:
        """Return those of these rows that another row follows."""
        return rows[~among(rows, self.dead_ends)]

    def glance(self, rows: IndexArray) -> IndexArray:
        """Return the first few of these rows, of those that another row follows."""
        rows = self.followed(rows)
        return rows[rows < rows[0] + _GLANCE_ROWS] if len(rows) else rows


def _common_length(fields: Mapping[str, Field], where: str) -> int:
    first = paths.under(fields, "observations")[0]
    count = len(fields[first])
    stepped = {len(fields[name]) for name in ("actions", "rewards") if name in fields}
    for path, field in fields.items():
        if len(field) == count:
            continue
        fact = f"{path} has {len(field):,} rows but {first} has {count:,}"
        if stepped == {count - 1}:
            raise DoubtError(where, fact, _NEXT_STEP, _SAME_STEP)
        raise DataError(
            f"{where}: {fact}. Every per-step array needs one row per step: save the file again."
        )
    if count == 0:
        raise DataError(f"{where}: the file has no steps. Record or download it again.")
    return count


def _require_twin(fields: Mapping[str, Field], path: str, where: str) -> None:
    """Next observations must be like their observations."""
    observed = path.removeprefix("next_")
    stored, twin = fields[path], fields.get(observed)
    if twin is None or twin.shape != stored.shape or twin.is_numeric != stored.is_numeric:
        raise DataError(
            f"{where}: {path}, of shape {stored.shape}, has no {observed} of that shape and "
            "type. Ignore the next observations with " + Setting("map", {"next_observations": ""})
        )


def _flag_rows(fields: Mapping[str, Field], flag: str, where: str) -> IndexArray | None:
    if not paths.under(fields, flag):
        return None
    if flag not in fields:
        fact = f"{where}: {flag} is a group, not an array of flags."
        raise DataError("{fact} Name them with {map}.", fact=fact, map=Setting("map"))
    return views.true_rows(views.Mapped(partial(as_flags, where=f"{where}: {flag}"), fields[flag]))


def with_true_terminals(steps: FlatSteps, options: FlatOptions) -> FlatSteps:
    """Put right terminals that are 0 at the ends, or that a time limit set."""
    if "terminals" in options.map:
        return steps
    if _are_inverted(steps):
        log.info(
            f"{steps.where}: the next observations show that {steps.terminals_name} is 0 at the "
            "ends, so it is inverted."
        )
        rows = np.arange(steps.count)
        ends = rows[~among(rows, steps.terminals)]
        steps = replace(steps, terminals=ends[~among(ends, steps.flagged("timeouts"))])
    if steps.timeouts is not None or options.max_episode_steps:
        return steps

    stated = NO_ROWS if steps.episode_terminals is None else steps.episode_terminals
    last_rows = union(steps.terminals, stated, steps.dead_ends)
    is_terminal = among(last_rows, steps.terminals)
    # A recording may stop anywhere, so the length of its last episode tells nothing.
    is_whole = is_terminal | ~among(last_rows, steps.dead_ends)
    lengths = np.diff(last_rows, prepend=-1)
    limit = time_limit(lengths[is_whole], is_terminal[is_whole], steps.terminals_name, steps.where)
    if limit is None:
        return steps
    timeouts = last_rows[is_terminal & (lengths == limit)]
    terminals = steps.terminals[~among(steps.terminals, timeouts)]
    return replace(steps, terminals=terminals, timeouts=timeouts)


def _are_inverted(steps: FlatSteps) -> bool:
    """Whether most rows are terminals, and the state goes on across those alone."""
    if not steps.count / 2 < len(steps.terminals) < steps.count:
        return False
    rows = np.arange(min(steps.count - 1, _GLANCE_ROWS))
    is_set = among(rows, steps.terminals)
    flagged, others = rows[is_set][:_SAMPLED_ROWS], rows[~is_set][:_SAMPLED_ROWS]
    if len(flagged) < _FEWEST_UNENDING or not len(others):
        return False
    if steps.has_successors:
        across_flagged = leads_to(steps.fields, flagged, flagged + 1)
        across_others = leads_to(steps.fields, others, others + 1)
        return bool(across_flagged.mean() > 0.5 > across_others.mean())
    if move_after(steps.fields, others, rows[~is_set]) is not Move.JUMPS:
        return False
    raise DoubtError(
        steps.where,
        "most rows are terminals, and the state goes on across those but not across the others",
        Reading("that array is 0 at the ends", map={"not_dones": steps.terminals_name}),
        Reading("it is right", map={"terminals": steps.terminals_name}),
    )


def time_limit(lengths: IndexArray, is_terminal: BoolArray, name: str, where: str) -> int | None:
    """Return the length at which a clock set the terminals of a source that has no timeouts.

    Older tools have one flag for every end. Episodes that end by their state have many lengths, so
    a time limit shows as a longest one that several share, and that stands out.

    Args:
        lengths: The steps of each episode.
        is_terminal: Whether each ends in a terminal.
        name: What the source calls that flag.
    """
    longest = int(lengths.max(initial=0))
    is_longest = lengths == longest
    count = int(is_longest.sum())
    if count < 2 or longest < _SHORTEST_TIME_LIMIT or not is_terminal[is_longest].all():
        return None
    meaning = aliases.undecorated(name)
    is_for_every_end = meaning in (*aliases.DONE, *aliases.NOT_DONE, "terminal")
    is_round = longest % 10 == 0
    if count < _FEWEST_FLAGS:
        is_limit = is_for_every_end and is_round and is_longest.all()
    elif is_longest.all():
        # Before D4RL had `timeouts`, its `terminals` were done flags.
        is_limit = is_for_every_end or meaning == "terminals"
    else:
        neighbours = [(lengths == longest - gap).sum() for gap in (1, 2, 3)]
        is_likely = is_round or 2 * count >= len(lengths)
        is_limit = is_for_every_end and is_likely and count > 2 * max(neighbours)
    if not is_limit:
        return None
    log.info(
        f"{where}: {name} ends {counted(count, 'episode')} after exactly {longest:,} steps, and "
        "none later, so those are read as timeouts. "
        + Reading("they are terminal states", map={"terminals": name}).advice
    )
    return longest


def check_resets(
    steps: FlatSteps,
    flagged: IndexArray,
    breaks: IndexArray,
    last_rows: IndexArray,
    options: FlatOptions,
) -> None:
    """Refuse flags after which no episode starts: rows then hold resets, or the flags are off.

    A flag that the state simply goes on across is believed, as in a task that never resets.
    """
    flagged = steps.followed(flagged)
    if steps.has_successors:
        _check_by_successors(steps, flagged, flagged[~among(flagged, breaks)], last_rows)
    elif len(flagged):
        _check_by_state(steps, steps.glance(flagged), last_rows, options)


def _check_by_successors(
    steps: FlatSteps, flagged: IndexArray, continuing: IndexArray, last_rows: IndexArray
) -> None:
    """`continuing` are the flagged rows whose next observation is the row after them."""
    # In a small world, an episode may end where the next one starts, but not every time. Some
    # loggers put in the final observation at one kind of end alone.
    kinds = [flagged[among(flagged, rows)] for rows in (steps.terminals, steps.flagged("timeouts"))]
    groups = [flagged, *(rows for rows in kinds if len(rows) >= _FEWEST_FLAGS)]
    if not len(continuing) or all(among(rows, continuing).mean() < _HABIT for rows in groups):
        return
    rows = steps.glance(continuing)
    earn_nothing, is_telling = _zero_rewards(steps, rows + 1)
    within = move_after(steps.fields, rows, last_rows)
    after = move_after(steps.fields, rows + 1, last_rows)
    is_seen = within is Move.JUMPS or (earn_nothing and after is Move.JUMPS)
    may_be_hidden = within is not Move.CONTINUES and len(continuing) >= _FEWEST_FLAGS
    if is_seen or may_be_hidden or is_telling or steps.recordings.is_vector_env:
        modes = [_NEXT_STEP, _SAME_STEP] if earn_nothing else [_SAME_STEP]
        fact = (
            f"at the flag of row {rows[0]:,}, the next observation is that of the following row, "
            "as it is where environments reset themselves"
        )
        raise DoubtError(steps.where, fact, *modes, _NO_RESET_ROWS)


def _check_by_state(
    steps: FlatSteps, rows: IndexArray, last_rows: IndexArray, options: FlatOptions
) -> None:
    across = move_after(steps.fields, rows, last_rows)
    if across is Move.JUMPS:
        return
    earn_nothing, is_telling = _zero_rewards(steps, rows + 1)
    if earn_nothing:
        # In a log with no rewards at all, large steps are all the evidence: there must be several.
        is_only_flagged = steps.episode_terminals is None
        is_enough = _has_rewards(steps) or (is_only_flagged and len(rows) >= _FEWEST_FLAGS)
        is_seen = is_enough and move_after(steps.fields, rows + 1, last_rows) is Move.JUMPS
        if is_seen or is_telling or steps.recordings.is_vector_env:
            fact = "no episode seems to start right after a flag, and no such row has a reward"
            raise DoubtError(steps.where, fact, _NEXT_STEP, _NO_RESET_ROWS)

    state = state_in(steps.fields)
    if state is None or across is not Move.CONTINUES or options.boundaries != "auto":
        return
    if steps.episode_terminals is not None:
        return  # Ids or lengths state the episodes.
    jumps = Motion.of(state, last_rows).jumps()
    unflagged = jumps[~among(jumps, last_rows)]
    # Flags that are off by some rows leave about as many resets unflagged. One may be a glitch.
    if len(unflagged) > 1 and 2 * len(unflagged) >= len(last_rows):
        raise DoubtError(
            steps.where,
            f"the state goes on across the flag at row {rows[0]:,}, and jumps after row "
            f"{unflagged[0]:,}, which has none",
            Reading("episodes end at the jumps", boundaries="jumps"),
            Reading("the flags are right", boundaries="flags"),
        )


def _has_rewards(steps: FlatSteps) -> bool:
    rewards = steps.fields.get("rewards")
    return rewards is not None and bool(rewards.read(0, min(steps.count, _GLANCE_ROWS)).any())


def _zero_rewards(steps: FlatSteps, rows: IndexArray) -> tuple[bool, bool]:
    """Whether none of these rows has a reward, and whether that sets them apart from the others."""
    rewards = steps.fields.get("rewards")
    if rewards is None or rewards.dtype == TEXT:
        return True, False
    if rewards.take(rows).any():
        return False, False
    # The very first row is a step. If its reward is zero too, episodes just begin that way.
    first = rewards.read(0, min(steps.count, _GLANCE_ROWS))
    zeros = first.size - np.count_nonzero(first)
    is_rare = zeros <= 2 * len(rows)
    is_no_chance = len(rows) >= _FEWEST_FLAGS or zeros * _SHORTEST_TIME_LIMIT <= first.size
    return True, bool(first[0].any() and is_rare and is_no_chance)


def check_unused_flags(steps: FlatSteps, last_rows: IndexArray) -> None:
    """Done flags beside terminals and timeouts are only infos, but may know of more ends."""
    if steps.has_successors or steps.episode_terminals is not None:
        return  # Those show every end.
    for path in paths.under(steps.fields, "infos"):
        theirs = path.removeprefix("infos/")
        rows = _ends_marked_by(theirs.lower(), steps.fields[path])
        inner = rows[~among(rows, last_rows)]
        if len(inner):
            raise DoubtError(
                steps.where,
                f"{theirs} marks an end inside an episode, first at row {inner[0]:,}",
                Reading("it ends episodes", map={"episode_terminals": theirs}),
                Reading("only the terminals and timeouts do", boundaries="flags"),
            )


def _ends_marked_by(name: str, flags: Field) -> IndexArray:
    """Return the rows at which an array marks an end; none if it is no done flag."""
    if flags.row_shape not in ((), (1,)) or flags.dtype == TEXT:
        return NO_ROWS
    if name in aliases.NOT_DONE:
        return views.true_rows(views.Mapped(np.logical_not, flags))
    if name not in aliases.ALIASES["episode_terminals"]:
        return NO_ROWS
    # Other numbers are codes, or a distance `d`, and say nothing sure of the ends.
    if not all(np.isin(block, (0, 1)).all() for block in flags.blocks()):
        return NO_ROWS
    return views.true_rows(flags)
