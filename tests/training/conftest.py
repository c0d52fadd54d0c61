import itertools
from dataclasses import replace

import numpy as np
import pytest

import offlinekit
from offlinekit.fields.field import ArrayField
from tests.support.data import counting, rollouts


@pytest.fixture
def make(flat, tmp_path):
    """Save a canonical file whose observation, action and reward are the row's number.

    An episode's final observation is its last row's number plus 0.5, unless `finals` is false.
    `terminated` lists the episodes that end in a terminal. `arrays` are added, or replace these;
    `masks` are episode masks, `step_masks` list rows, and `columns` have a value per episode.
    """
    numbers = itertools.count()

    def build(
        lengths, terminated=(), *, finals=True, arrays=(), masks=(), step_masks=(), columns=()
    ):
        steps, last = sum(lengths), np.cumsum(lengths) - 1
        ends = last[list(terminated)]
        data = counting(steps, ends, np.setdiff1d(last, ends))
        if finals:
            data["next_observations"] = data["observations"] + 1
            data["next_observations"][last] -= 0.5
        for root in {path.split("/")[0] for path in arrays}:
            data.pop(root, None)
            data.pop(f"next_{root}", None)
        data |= {path: values for path, values in dict(arrays).items() if values is not None}
        dataset = offlinekit.open(flat(data), boundaries="flags")
        rows = {name: np.isin(np.arange(steps), each) for name, each in dict(step_masks).items()}
        dataset = replace(
            dataset,
            episode_masks={name: np.array(each, bool) for name, each in dict(masks).items()},
            step_masks={name: ArrayField(each) for name, each in rows.items()},
            columns={**dataset.columns, **{k: np.array(v) for k, v in dict(columns).items()}},
        )
        path = tmp_path / f"canonical{next(numbers)}.hdf5"
        offlinekit.save(dataset, path)
        return path

    return build


@pytest.fixture
def robot(make):
    """Two episodes of 3 steps, with nested, scalar and image observations and grouped actions."""
    rows = np.arange(6, dtype=np.float32)
    pixels = np.broadcast_to(51 * rows.astype(np.uint8)[:, None, None, None], (6, 8, 8, 3))
    arrays = {
        "observations/arm/joints": np.stack([rows, 10 * rows], axis=1),
        "observations/arm/width": rows / 10,
        "observations/camera": pixels,
        "actions/move": np.stack([rows, -rows], axis=1),
        "actions/grip": 100 + 2 * rows,
    }
    return make([3, 3], arrays=arrays, masks={"first": [1, 0], "second": [0, 1]})


@pytest.fixture(params=["flat", "minari"])
def recorded(request, flat, tmp_path):
    """Random walks in a foreign format, and the same as a plain list of episodes.

    An episode has T + 1 observations, and T of its other arrays. Every second one is terminated.
    """
    lengths = [7, 1, 4, 12, 2, 3]
    arrays = rollouts(lengths)
    parts = {name: np.split(values, np.cumsum(lengths)[:-1]) for name, values in arrays.items()}
    plain = [dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=True)]
    for episode in plain:
        final = episode.pop("next_observations")[-1:]
        episode["observations"] = np.concatenate([episode["observations"], final])
    if request.param == "flat":
        return flat(arrays), plain
    offlinekit.export(flat(arrays), tmp_path / "walks-v0", to="minari")
    return tmp_path / "walks-v0", plain
