"""What is known of D4RL's datasets, none of which is stored in their files.

File names, step limits and reference scores are those of D4RL 1.1 (Fu et al., 2020).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, product
from pathlib import Path, PurePosixPath

from offlinekit.formats.arrays.options import BoundaryHints
from offlinekit.formats.d4rl import antmaze


@dataclass(frozen=True)
class Entry:
    id: str
    # Under the host's root.
    path: str
    step_limit: int
    # The returns of a random and of an expert policy.
    scores: tuple[float, float] | None
    # The columns of observations and of actions, where they are known.
    widths: tuple[int, int] | None
    boundaries: BoundaryHints

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def sha256(self) -> str | None:
        """The file's published sum, if it has one."""
        return _published_sums().get(self.file_name)

    @property
    def sum_may_be_outdated(self) -> bool:
        """D4RL replaced MuJoCo v2 files in place, and only ant's sums were never taken again."""
        return self.path.startswith("gym_mujoco_v2/ant_")


@cache
def _published_sums() -> dict[str, str]:
    lines = Path(__file__).with_name("SHA256SUMS").read_text("ascii").splitlines()
    pairs = (line.split() for line in lines if not line.startswith("#"))
    return {name: digest for digest, name in pairs}


# Environment: widths, scores.
_MUJOCO = {
    "hopper": ((11, 3), (-20.272305, 3234.3)),
    "halfcheetah": ((17, 6), (-280.178953, 12135.0)),
    "walker2d": ((17, 6), (1.629008, 4592.3)),
    "ant": ((111, 8), (-325.6, 3879.7)),
}
# Environment: scores.
_BULLET = {
    "hopper": (20.058972, 1441.8059623430963),
    "halfcheetah": (-1275.766996, 2381.6725),
    "walker2d": (16.523877, 1623.6476303317536),
    "ant": (373.705955, 2650.495),
}
_QUALITIES = ("random", "medium", "expert", "medium-replay", "medium-expert")

# Id: step limit, scores with sparse rewards, scores with dense rewards.
_MAZE2D = {
    "open-v0": (150, (0.01, 20.66), (11.17817, 27.166538620695782)),
    "umaze-v0": (150, (0.94, 62.6), (23.249793, 81.78995240126592)),
    "medium-v0": (250, (5.77, 85.14), (19.47762, 96.03474232952358)),
    "large-v0": (600, (4.83, 191.99), (27.38831, 215.09965671563742)),
    "umaze-v1": (300, (23.85, 161.86), (68.537689, 193.66285642381482)),
    "medium-v1": (600, (13.13, 277.39), (44.264742, 297.4552547777125)),
    "large-v1": (800, (6.7, 273.99), (30.569041, 303.4857382709002)),
    "eval-umaze-v1": (300, (36.63, 141.4), (56.95455, 178.21373133248397)),
    "eval-medium-v1": (600, (13.07, 204.93), (42.28578, 235.5658957482388)),
    "eval-large-v1": (800, (16.4, 302.22), (56.95455, 326.09647655082637)),
}
# Maze: step limit, scores.
_BULLET_MAZE2D = {
    "open": (150, (8.75, 64.15)),
    "umaze": (300, (32.46, 153.99)),
    "medium": (600, (14.87, 238.05)),
    "large": (800, (1.82, 285.92)),
}
# Id: maze, its older name, and whether starts and goals vary.
_ANTMAZE = {
    "umaze": ("umaze", "u-maze", False, False),
    "umaze-diverse": ("umaze", "u-maze", True, True),
    "medium-play": ("medium", "big-maze", True, False),
    "medium-diverse": ("medium", "big-maze", True, True),
    "large-play": ("large", "hardest-maze", True, False),
    "large-diverse": ("large", "hardest-maze", True, True),
}
# Task: widths, step limit, that of the long-horizon id, scores.
_ADROIT = {
    "pen": ((45, 24), 100, 200, (96.262799, 3076.8331017826877)),
    "door": ((39, 28), 200, 300, (-56.512833, 2880.5693087298737)),
    "hammer": ((46, 26), 200, 600, (-274.856578, 12794.134825156867)),
    "relocate": ((39, 30), 200, 500, (-6.425911, 4233.877797728884)),
}
_ADROIT_V0 = {
    "human": "v0_demos_clipped",
    "cloned": "demos-v0-bc-combined",
    "expert": "v0_expert_clipped",
}
_KITCHEN = {
    "complete": "mini_kitchen_microwave_kettle_light_slider",
    "partial": "kitchen_microwave_kettle_light_slider",
    "mixed": "kitchen_microwave_kettle_bottomburner_light",
}
_RING, _MERGE, _ROOMS = (-165.22, 24.42), (118.67993, 330.03179), (0.01442, 2.89685)
_LANE, _TOWN = (-0.8503839912088142, 1023.5784385429523), (-114.81579500772153, 2440.1772022247314)
# Id: path, step limit, scores.
_OTHERS = {
    "minigrid-fourrooms-v0": ("minigrid/minigrid4rooms", 50, _ROOMS),
    "minigrid-fourrooms-random-v0": ("minigrid/minigrid4rooms_random", 50, _ROOMS),
    "flow-ring-random-v0": ("flow/flow-ring-v0-random", 500, _RING),
    "flow-ring-controller-v0": ("flow/flow-ring-v0-idm", 500, _RING),
    "flow-merge-random-v0": ("flow/flow-merge-v0-random", 750, _MERGE),
    "flow-merge-controller-v0": ("flow/flow-merge-v0-idm", 750, _MERGE),
    "carla-lane-v0": ("carla/carla_lane_follow_flat-v0", 250, _LANE),
    "carla-lane-render-v0": ("carla/carla_lane_follow-v0", 250, _LANE),
    "carla-town-v0": ("carla/carla_town_subsamp_flat-v0", 1000, _TOWN),
    "carla-town-full-v0": ("carla/carla_town_flat-v0", 1000, _TOWN),
    "carla-town-render-v0": ("carla/carla_town_flat-v0", 1000, None),
}


def _locomotion() -> Iterator[Entry]:
    rule = BoundaryHints("flags", step_limit=1000)
    for env, (widths, scores) in _MUJOCO.items():
        for quality in (*_QUALITIES, "random-expert") if env == "ant" else _QUALITIES:
            name = f"{env}_{quality}".replace("-", "_")
            if quality == "medium-replay":
                name = f"{env.removesuffix('2d')}_mixed"
            yield Entry(
                f"{env}-{quality}-v0", f"gym_mujoco/{name}.hdf5", 1000, scores, widths, rule
            )
        for version, quality in product(("v1", "v2"), (*_QUALITIES, "full-replay")):
            path = f"gym_mujoco_{version}/{env}_{quality.replace('-', '_')}-{version}.hdf5"
            yield Entry(f"{env}-{quality}-{version}", path, 1000, scores, widths, rule)
    for (env, scores), quality in product(_BULLET.items(), _QUALITIES):
        path = f"bullet/bullet-{env}_{quality.replace('-', '_')}.hdf5"
        yield Entry(f"bullet-{env}-{quality}-v0", path, 1000, scores, None, rule)


def _antmaze() -> Iterator[Entry]:
    """Terminals mark the goal and reset nothing. Only v2's timeouts can be relied on."""
    for name, (maze, old_maze, starts, goals) in _ANTMAZE.items():
        limit = 700 if maze == "umaze" else 1000
        kind = f"noisy_multistart_{starts}_multigoal_{goals}_sparse"
        # In the evaluation sets of the larger mazes, `play` and `diverse` change places.
        eval_kind = f"noisy_multistart_True_multigoal_{goals == (maze == 'umaze')}_sparse"
        # The collector notices its limit one step late.
        by_timeouts = BoundaryHints("timeouts", step_limit=limit + 1)
        by_jumps = BoundaryHints(
            "jumps",
            jump_distance=antmaze.JUMP_DISTANCE,
            jump_columns=(0, 2),
            find_resets=partial(antmaze.find_resets, limit),
        )
        for id, path, rule in (
            (f"{name}-v0", f"ant_maze_new/Ant_maze_{old_maze}_{kind}", by_jumps),
            (f"{name}-v1", f"ant_maze_v1/Ant_maze_{maze}_{kind}", by_jumps),
            (f"{name}-v2", f"ant_maze_v2/Ant_maze_{old_maze}_{kind}_fixed", by_timeouts),
            (f"eval-{name}-v0", f"ant_maze_new/Ant_maze_{maze}_eval_{eval_kind}", by_jumps),
        ):
            yield Entry(f"antmaze-{id}", f"{path}.hdf5", limit, (0.0, 1.0), (29, 8), rule)


def _maze2d() -> Iterator[Entry]:
    """One unbroken walk, flagged at each waypoint, however long it takes to reach."""
    rule = BoundaryHints("flags", continuous=True)
    for name, (limit, sparse, dense) in _MAZE2D.items():
        maze, _, version = name.rpartition("-")
        stem = f"maze2d/maze2d-{maze}-{{}}{'' if version == 'v0' else '-v1'}.hdf5"
        yield Entry(f"maze2d-{name}", stem.format("sparse"), limit, sparse, (4, 2), rule)
        yield Entry(
            f"maze2d-{maze}-dense-{version}", stem.format("dense"), limit, dense, (4, 2), rule
        )
    for maze, (limit, scores) in _BULLET_MAZE2D.items():
        path = f"bullet/bullet-maze2d-{maze}-sparse.hdf5"
        yield Entry(f"bullet-maze2d-{maze}-v0", path, limit, scores, None, rule)


def _manipulation() -> Iterator[Entry]:
    """People's demonstrations run past the step limit, so it cuts only a policy's rollouts."""
    for task, (widths, limit, long_limit, scores) in _ADROIT.items():
        for (quality, old_name), version in product(_ADROIT_V0.items(), ("v0", "v1")):
            id = f"{task}-{quality}-{version}"
            path = f"hand_dapg/{task}-{old_name}" if version == "v0" else f"hand_dapg_v1/{id}"
            rule = BoundaryHints("flags", step_limit=limit if quality == "expert" else None)
            yield Entry(id, f"{path}.hdf5", limit, scores, widths, rule)
            if quality == "human":
                id = f"{task}-human-longhorizon-{version}"
                yield Entry(id, f"{path}.hdf5", long_limit, scores, widths, rule)
    for name, stem in _KITCHEN.items():
        path = f"kitchen/{stem}-v0.hdf5"
        yield Entry(f"kitchen-{name}-v0", path, 280, (0.0, 4.0), (60, 9), BoundaryHints("flags"))


def _others() -> Iterator[Entry]:
    for id, (stem, limit, scores) in _OTHERS.items():
        yield Entry(id, f"{stem}.hdf5", limit, scores, None, BoundaryHints())


@cache
def entries() -> dict[str, Entry]:
    known = chain(_locomotion(), _antmaze(), _maze2d(), _manipulation(), _others())
    return {entry.id: entry for entry in known}


def entry_for_file(name: str) -> Entry | None:
    """Return the entry whose file has this name, or whose id does, with an HDF5 ending."""
    path = PurePosixPath(name.lower())
    if path.suffix not in (".hdf5", ".h5"):
        return None
    by_file = (e for e in entries().values() if e.file_name.lower() == f"{path.stem}.hdf5")
    return next(by_file, None) or entries().get(path.stem)
