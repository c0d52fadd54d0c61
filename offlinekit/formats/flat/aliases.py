"""The names that people give to observations, actions, rewards and flags."""

from collections.abc import Iterable, Mapping

from offlinekit.core import paths
from offlinekit.core.feedback import log

# Observations go by two kinds of name. A source with both pairs each with its own successors.
_OBSERVED = ("observations", "observation", "obs", "obses", "obs_old", "obs1", "ob")
_STATES = ("states", "state", "s")
_NEXT_OBSERVED = (*(f"next_{name}" for name in _OBSERVED), "obs_next", "obs_new", "new_obs", "obs2")
_NEXT_STATES = ("next_states", "next_state", "state_next", "new_state", "s_next", "s2", "s_")
_TERMINATED = ("terminals", "terminal", "terminations", "termination", "terminated", "terminateds")
_TRUNCATED = ("timeouts", "timeout", "truncations", "truncation", "truncated", "truncateds")
# Set at every end, a timeout too.
DONE = ("dones", "done", "is_done", "d")
NOT_DONE = ("not_dones", "not_done")

# In order of preference. Case does not matter.
ALIASES: Mapping[str, tuple[str, ...]] = {
    "infos": ("infos", "info", "env_infos"),
    "observations": _OBSERVED + _STATES,
    "next_observations": _NEXT_OBSERVED + _NEXT_STATES,
    "actions": ("actions", "action", "acts", "act", "acs", "ac", "a"),
    "rewards": ("rewards", "reward", "rews", "rew", "r"),
    "terminals": (*_TERMINATED, "is_terminal", *DONE, *NOT_DONE),
    "timeouts": (*_TRUNCATED, "infos/timelimit.truncated", "info/timelimit.truncated"),
    "episode_terminals": ("episode_terminals", "dones_float", "is_last", *DONE),
}

# Arrays that say where episodes end, and are not flags on the last rows.
EPISODE_STARTS = ("episode_starts", "episode_start", "is_first")
EPISODE_ENDS = ("episode_ends", "meta/episode_ends")
EPISODE_LENGTHS = ("episode_lengths", "traj_lengths", "ep_lens", "lengths")
EPISODE_IDS = ("episode_ids", "episode_id", "episode_index", "traj_ids", "episode")
EPISODE_MARKS = (*EPISODE_STARTS, *EPISODE_ENDS, *EPISODE_LENGTHS, *EPISODE_IDS)

# Only a `dice` export has this.
DICE_MARK = "N_initial_observations"


def with_aliases(names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the source's name for each of ours: as `--map` gives it, or else the usual one.

    `names` are the paths of the source's arrays or groups. Ours that it lacks are left out.
    """
    names = sorted(names, reverse=True)  # So that lower case wins.
    free: dict[str, str] = {}
    for name in (*map(paths.root_of, names), *names):
        if not any(paths.is_under(name, theirs) for theirs in given.values()):
            free.setdefault(name.lower(), name)

    found: dict[str, str] = {}
    for ours, aliases in ALIASES.items():
        if any(paths.root_of(name) == ours for name in given):
            continue
        if ours == "next_observations":
            aliases = _successors({**found, **given}.get("observations"), names)
        elif ours == "episode_terminals" and "timeouts" in {**found, **given}:
            aliases = (ours,)
        if alias := next((alias for alias in aliases if alias in free), None):
            found[ours] = free.pop(alias)
    if not any(paths.root_of(name) == "next_observations" for name in (*found, *given)):
        # Left under their name, these would pass for the successors of other observations.
        replaced = (o for o in given if paths.root_of(o) == "observations" and given[o] != o)
        for orphan in (f"next_{ours}" for ours in replaced):
            if any(paths.is_under(name, orphan) for name in free.values()):
                found[f"infos/{orphan}"] = orphan
    return {**found, **given}


def _successors(observed: str | None, names: Iterable[str]) -> tuple[str, ...]:
    """Return the names that may follow `observed`: its own, and those no other array claims."""
    if not observed:
        return ()
    observed = observed.lower()
    others = {paths.root_of(name).lower() for name in names} - {observed}
    families = {_OBSERVED: _NEXT_OBSERVED, _STATES: _NEXT_STATES}
    if observed not in _OBSERVED + _STATES and not others.isdisjoint(_OBSERVED + _STATES):
        families = {}
    unclaimed = (n for kind, after in families.items() if others.isdisjoint(kind) for n in after)
    return (f"next_{observed}", *unclaimed)


def report_aliases(where: str, mapping: Mapping[str, str], given: Mapping[str, str]) -> None:
    if guessed := [f"{mapping[o]} as {o}" for o in mapping if o not in given and mapping[o] != o]:
        log.info(f"{where}: read {', '.join(guessed)}.")
