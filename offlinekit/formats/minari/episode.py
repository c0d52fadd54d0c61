"""What episodes mean in every storage: their numbers, their members' lengths, their attributes."""

from collections.abc import Collection, Mapping

from offlinekit.base.messages import DataError, Setting, counted, warn
from offlinekit.base.types import Array, Shape
from offlinekit.dataset.columns import column_path
from offlinekit.fields import paths
from offlinekit.formats.minari.layout import MEMBERS, PADDED
from offlinekit.formats.minari.meta import Description

_MOST_MISSING_EPISODES = 100_000


def episode_count(numbers: Collection[int], description: Description) -> int:
    """Return how many episodes there should be, given the numbers of those that are there.

    Minari numbers them from 0 with no gaps, so any that is missing counts as a bad episode.
    """
    stated = description.total_episodes
    count = max(max(numbers, default=-1) + 1, stated or 0)
    if count - len(numbers) > _MOST_MISSING_EPISODES:
        raise DataError(
            f"{description.where}: there should be {count:,} episodes, but there are "
            f"{len(numbers):,}. Copy or download the dataset again."
        )
    if stated is not None and count > stated:
        warn(
            "uncounted-episodes",
            f"{description.where} counts {counted(stated, 'episode')}, but there are more, as "
            f"after an interrupted recording. Reading all {len(numbers):,}.",
        )
    return count


def require_members(present: Collection[str], where: str) -> None:
    for member in MEMBERS.values():
        if member not in present and member != "infos":
            raise DataError(f"{where} has no {member}. Record or download the dataset again.")


def other_members(present: Collection[str], infos: Collection[str]) -> dict[str, str]:
    """Return the members that Minari does not define, such as `state`, by our path: as infos."""
    others = {}
    for member in sorted(present):
        if member in MEMBERS.values():
            continue
        name = paths.escape(member)
        while name in infos or f"infos/{name}" in others:
            name += "_"
        others[f"infos/{name}"] = member
    return others


def require_rows(path: str, shape: Shape, steps: int, where: str) -> None:
    """Hold an array to Minari's rule, which Minari itself never checks. An empty one is absent."""
    rows, root = shape[0] if shape else 1, paths.root_of(path)
    if root == "observations" and rows not in (0, steps + 1):
        raise DataError(f"{where} has {rows:,} {path} for {steps:,} steps; Minari stores one more.")
    if root == "actions" and rows not in (0, steps):
        raise DataError(f"{where} has {rows:,} {path} for {steps:,} steps.")
    if root == "infos" and rows not in (0, steps, steps + 1):
        raise DataError(
            f"{where} has {rows:,} rows of {path} for {steps:,} steps, so they cannot be matched "
            "to steps. Leave it out with " + Setting("drop", path) + "."
        )


def not_frames(where: str) -> DataError:
    return DataError(f"{where}: frame 0 is not a JPEG file. Copy or download the dataset again.")


def columns_of(attributes: Mapping[str, Array]) -> dict[str, Array]:
    """Return the episode columns for attributes whose names are paths."""
    columns = {}
    for name, value in attributes.items():
        # Releases before 0.5 say "None" where there was no seed.
        if name == PADDED or (name == "seed" and value.tolist() == "None"):
            continue
        if name in ("seed", "task", "language") or (name == "success" and value.dtype == bool):
            path, column = column_path(name, value[None])
            columns[path] = column[0]
        else:
            columns[f"attrs/{name}"] = value
    return columns
