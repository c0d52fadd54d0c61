"""The names that people give to observations, actions, rewards and flags.

Here and in the modules beside it, "ours" is a name in the canonical file, such as `observations`,
and "theirs" is the source's name for the same array, such as `obs`.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain

from offlinekit.base.messages import log
from offlinekit.fields import paths

# Our names at the top level of a flat source. Any other array with a row per step is an info.
FLAT_ROOTS = (
    *(root for root in paths.ROOTS if root != "absorbing"),
    "next_observations",
    "episode_terminals",
)
END_FLAGS = (*paths.FLAGS, "episode_terminals")
# What makes up a step. Unlike an info, none of these may be left out for being faulty.
STEP_ROOTS = tuple(root for root in FLAT_ROOTS if root != "infos")

# Observations go by two kinds of name. In a source with both, `next_obs` goes with `obs`, and
# `next_state` with `state`.
_OBSERVED = ("observations", "observation", "obs", "obses", "obs_old", "obs1", "ob")
_STATES = ("states", "state", "s")
# With none of those, robots' recorders have these, or LeRobot's names that start so.
_JOINTS = ("qpos", "qvel")
_DOTTED = "observation."
_NEXT_OBSERVED = (
    *(f"next_{name}" for name in _OBSERVED),
    *("obs_next", "obs_new", "new_obs", "obs2", "observation_next", "observations_next"),
    *("new_observation", "new_observations", "obs_prime", "obs_tp1"),
)
_NEXT_STATES = (
    *("next_states", "next_state", "state_next", "new_state", "s_next", "s2", "s_"),
    *("states_next", "new_states", "state_prime", "next_s", "s_prime"),
)
_TERMINATED = (
    *("terminals", "terminal", "terminations", "termination", "terminated", "terminateds"),
    *("is_terminal", "is_terminals"),
)
_TRUNCATED = (
    "timeouts",
    "timeout",
    "truncations",
    "truncation",
    "truncated",
    "truncateds",
    "is_truncated",
)
# A done flag is set at every end, whether it is a terminal state or a timeout.
DONE = ("dones", "done", "is_done", "d", "done_flag", "done_flags", "next.done")
NOT_DONE = ("not_dones", "not_done")
# What `map` calls those two.
DONE_ROLES = ("dones", "not_dones")

# In order of preference. Case does not matter.
ALIASES: Mapping[str, tuple[str, ...]] = {
    "infos": ("infos", "info", "env_infos"),
    "observations": _OBSERVED + _STATES,
    "next_observations": _NEXT_OBSERVED + _NEXT_STATES,
    "actions": ("actions", "action", "acts", "act", "acs", "ac", "a"),
    "rewards": ("rewards", "reward", "rews", "rew", "r", "next.reward"),
    "terminals": (*_TERMINATED, *DONE, *NOT_DONE),
    "timeouts": (*_TRUNCATED, "infos/timelimit.truncated", "info/timelimit.truncated"),
    "episode_terminals": ("episode_terminals", "dones_float", "is_last", *DONE),
}

# Episode marks: arrays that say where episodes end, and are not flags on their last rows.
EPISODE_STARTS = ("episode_starts", "episode_start", "is_first")
EPISODE_ENDS = ("episode_ends", "meta/episode_ends")
EPISODE_LENGTHS = ("episode_lengths", "traj_lengths", "ep_lens", "lengths")
EPISODE_IDS = (
    *("episode_ids", "episode_id", "episode_index", "traj_ids", "episode"),
    *("episode_idx", "traj_id", "trajectory_id", "eps_id", "ep", "ep_id", "ep_idx"),
    *("episode_num", "episode_number", "traj_idx"),
)
EPISODE_MARKS = (
    *("step_numbers", *EPISODE_STARTS, *EPISODE_ENDS, *EPISODE_LENGTHS, *EPISODE_IDS, "step_type"),
)
# These number the steps of each episode, and these say which environment gave a row.
STEP_NUMBERS = ("step", "steps", "t", "timestep", "timesteps", "time_step", "step_id", "step_idx")
ENV_IDS = ("env", "env_id", "env_idx", "env_index")

_USUAL = {*chain(*ALIASES.values()), *EPISODE_MARKS, *STEP_NUMBERS, *ENV_IDS, *_JOINTS}
# Separators count at the ends and beside a number: `s_` is not `s`, nor is `obs_2` `obs2`.
_SEPARATOR = re.compile(r"(?<=[a-z])[ _-](?=[a-z])")
_BY_LETTERS = {_SEPARATOR.sub("", name): name for name in _USUAL}

# In `map`, some columns of an array: `data[0:3]`.
COLUMNS = re.compile(r"(?P<name>.+)\[(?P<start>-?\d+)?:(?P<stop>-?\d+)?\]")

# Only a `dice` export has this.
DICE_MARK = "N_initial_observations"


@lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    """Return `next_state` for `NextState` or `next state`, and any other name in lower case."""
    lower = name.lower()
    return lower if lower in _USUAL else _BY_LETTERS.get(_SEPARATOR.sub("", lower), lower)


def is_usual(name: str) -> bool:
    return spelling(name) in _USUAL or name.startswith(_DOTTED)


def with_aliases(names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the source's name for each of ours: as `map` gives it, or else the usual one.

    Args:
        names: The paths of the source's arrays or groups.
        given: What `map` says. Ours that neither it nor the source has are left out.
            `dones` and `not_dones` give the terminals, which `settle_terminals` puts right.
    """
    # Of `obs` and `Obs`, the lower case comes first in this order, and wins.
    return dict(_with_aliases(tuple(sorted(names, reverse=True)), tuple(given.items())))


@lru_cache(maxsize=16)  # Every episode of a source asks the same.
def _with_aliases(names: tuple[str, ...], pairs: tuple[tuple[str, str], ...]) -> dict[str, str]:
    given = {"terminals" if ours in DONE_ROLES else ours: theirs for ours, theirs in pairs}
    roots = [paths.root_of(name) for name in names]
    has_plain_names = any(spelling(root) in ALIASES["observations"] for root in roots)
    spell = spelling if has_plain_names else undecorated
    unclaimed: dict[str, str] = {}
    for name in (*roots, *names):
        if not any(paths.is_under(name, theirs) for theirs in given.values()):
            unclaimed.setdefault(spell(name), name)

    found: dict[str, str] = {}
    for ours, aliases in ALIASES.items():
        if paths.under(given, ours):
            continue
        so_far = found | given
        if ours == "next_observations":
            observed = so_far.get("observations")
            spelt_roots = {spell(root) for root in roots}
            aliases = _successor_names(spell(observed), spelt_roots) if observed else ()
        elif ours == "episode_terminals" and "timeouts" in so_far:
            aliases = (ours,)
        for alias in aliases:
            if alias in unclaimed:
                found[ours] = unclaimed.pop(alias)
                break

    if not paths.under(found | given, "observations"):
        found |= _observed_members(unclaimed)
    if not paths.under(found | given, "next_observations"):
        for ours in paths.under(given, "observations"):
            # `map` replaced these observations, so the source's next observations follow others.
            if given[ours] != ours and paths.under(unclaimed.values(), f"next_{ours}"):
                found[f"infos/next_{ours}"] = f"next_{ours}"
    return found | given


def _observed_members(unclaimed: Mapping[str, str]) -> dict[str, str]:
    """Make a group of `observation.state` and its like, or of `qpos` and `qvel`."""
    members = {}
    for spelt, name in unclaimed.items():
        if spelt.startswith(_DOTTED) and "/" not in name:
            members[name[len(_DOTTED) :].replace(".", "/")] = spelt
    if not members and "qpos" in unclaimed:
        members = {name: name for name in _JOINTS if name in unclaimed}
    found = {}
    for member, spelt in members.items():
        found[f"observations/{member}"] = unclaimed[spelt]
        for following in (f"next_{spelt}", f"next.{spelt}"):
            if following in unclaimed:
                found[f"next_observations/{member}"] = unclaimed[following]
    return found


def undecorated(name: str) -> str:
    """Return `obs` for the names that buffer classes use: `_obs`, `obs_buf` and `Obs_memory`."""
    return spelling(re.sub(r"^_+|_(buf|buffer|memory|list)$", "", name.lower()))


def flag_name(theirs: str, given: Mapping[str, str]) -> str:
    """Return the usual name that says what a flag means. `map` may call any array `dones`."""
    for role in DONE_ROLES:
        if given.get(role) == theirs:
            return role
    return undecorated(theirs)


def _successor_names(observed: str, roots: set[str]) -> tuple[str, ...]:
    """Return the names that the next observations of `observed` may have.

    `next_state` is one of them unless the source also has a `state` for it to go with.
    """
    others = roots - {observed}
    names = [f"next_{observed}"]
    if observed in ALIASES["observations"] or others.isdisjoint(ALIASES["observations"]):
        for family, successors in ((_OBSERVED, _NEXT_OBSERVED), (_STATES, _NEXT_STATES)):
            if others.isdisjoint(family):
                names += successors
    return tuple(names)


def members(theirs: str, names: Iterable[str]) -> list[str]:
    """Return the arrays that a `map` value names: an array, a group, a glob or a list of those.

    A glob's matches come in natural order, so `obs_2` is before `obs_10`. A name that the source
    has is never taken for a glob or a list.
    """
    names = list(names)
    exact = paths.under(names, theirs)
    if exact:
        return exact
    found: list[str] = []
    for part in parts_of(theirs):
        columns = COLUMNS.fullmatch(part)
        if columns and part not in names:
            part = columns["name"]
        matches = (name for name in names if fnmatchcase(name, part))
        found += paths.under(names, part) or sorted(matches, key=paths.natural_key)
    return list(dict.fromkeys(found))


def parts_of(theirs: str) -> list[str]:
    """Return the items of a list in `map`, such as `qpos, vel_*`."""
    return [part.strip() for part in theirs.split(",") if part.strip()]


def has_observations(names: Iterable[str], given: Mapping[str, str]) -> bool:
    """Whether these top-level names include that of the observations."""
    present = set(names)
    mapping = with_aliases(present, given)
    for ours in paths.under(mapping, "observations"):
        if members(paths.root_of(mapping[ours]), present):
            return True
    return False


def are_field_names(names: Collection[str], given: Mapping[str, str]) -> bool:
    """Whether files of these names hold a field each. Episodes `q`, `r`, `s` and `t` do not."""
    known = set()
    for theirs in with_aliases(names, given).values():
        known.update(members(theirs, names))
    return has_observations(names, given) and len(known) > max(1, len(names) / 2)


def report_aliases(where: str, mapping: Mapping[str, str], given: Mapping[str, str]) -> None:
    """Say which names were chosen for the user."""
    choices = []
    for ours, theirs in mapping.items():
        if ours not in given and theirs != ours:
            choices.append(f"{theirs} as {ours}")
    if choices:
        log.info(f"{where}: read {', '.join(choices)}.")
