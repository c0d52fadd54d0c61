import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures" / "minari"


@pytest.fixture
def root():
    """Minari's root folder, which is private to the test."""
    return Path(os.environ["MINARI_DATASETS_PATH"])


@pytest.fixture
def recorded(tmp_path):
    """Copy a dataset that a past release recorded, such as "0.5.3/hdf5-v0"."""
    return lambda name, to=None: shutil.copytree(FIXTURES / name, to or tmp_path / Path(name).name)


@pytest.fixture
def create(root):
    """Have Minari write episodes, given as the keywords of its buffers. Returns the folder.

    By default an episode has `steps` steps; its observations count from 0, its actions and rewards
    from 1; and it terminates.
    """
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    def buffer(steps=3, **given):
        counts = np.arange(steps + 1, dtype=np.float32)
        usual = {
            "observations": counts[:, None],
            "actions": counts[1:, None],
            "rewards": counts[1:],
            "terminations": counts[1:] == steps,
            "truncations": np.zeros(steps, bool),
        }
        return EpisodeBuffer(**usual | given)

    def write(*episodes, id="test/made-v0", **options):
        line = spaces.Box(0, np.inf, (1,), np.float32)
        options = {"observation_space": line, "action_space": line} | options
        with warnings.catch_warnings(action="ignore"):
            minari.create_dataset_from_buffers(id, [buffer(**e) for e in episodes], **options)
        return root / id

    return write


@pytest.fixture(params=["hdf5", "arrow", "parquet"])
def storage(request):
    return request.param


@pytest.fixture
def every_space(create):
    """Write two episodes of samples from every kind of space. Returns the folder and the space."""
    from gymnasium import spaces

    def stacked(space, rows):
        if isinstance(space, spaces.Dict):
            return {key: stacked(member, rows) for key, member in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(stacked(member, rows) for member in space)
        samples = [space.sample() for _ in range(rows)]
        return samples if isinstance(space, spaces.Text) else np.array(samples)

    def write(storage):
        bounds = np.array([[-1, -np.inf], [0.1, np.inf]], np.float32)
        seen = spaces.Dict(
            box=spaces.Box(*bounds),
            matrix=spaces.Box(-5, 2**62 + 1, (2, 3), np.int64),
            scalar=spaces.Box(0, 1, (), np.float64),
            camera=spaces.Box(0, 255, (64, 64, 3), np.uint8),
            grid=spaces.Box(0, 255, (7, 7, 3), np.uint8),
            mission=spaces.Text(6, min_length=2, charset="aé漢 "),
            switches=spaces.MultiBinary(3),
            panel=spaces.MultiBinary([2, 2]),
            dials=spaces.MultiDiscrete([3, 4], start=[1, -1]),
            numbered=spaces.Dict({"0": spaces.Discrete(2), "1": spaces.Discrete(3)}),
            many=spaces.Tuple([spaces.Discrete(2, start=10 * i) for i in range(11)]),
        )
        done = spaces.Tuple([spaces.Discrete(4, start=-2), spaces.Dict(say=spaces.Text(3))])
        seen.seed(0)
        done.seed(0)
        episodes = [
            {"steps": n, "observations": stacked(seen, n + 1), "actions": stacked(done, n)}
            for n in (3, 1)
        ]
        options = {"observation_space": seen, "action_space": done, "jpeg_encoding": False}
        return create(*episodes, data_format=storage, **options)

    return write


@pytest.fixture
def by_path():
    """Flatten one of the episodes that Minari loads into arrays keyed by path."""

    def leaves(value, path):
        if isinstance(value, tuple):
            value = {f"_index_{index}": member for index, member in enumerate(value)}
        if value is None:
            return {}
        if not isinstance(value, dict):
            return {path: np.array(value, object) if isinstance(value, list) else value}
        return {k: v for key in value for k, v in leaves(value[key], f"{path}/{key}").items()}

    names = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    return lambda episode: {
        path: array
        for name in names
        for path, array in leaves(getattr(episode, name), name).items()
    }
