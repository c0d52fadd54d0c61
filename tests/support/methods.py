"""The steps that published methods share, in plain NumPy."""

import numpy as np

KEYS = ("observations", "actions", "next_observations", "rewards", "terminals")


def whole_episodes(arrays):
    """Cut after each flag. The last is the unflagged tail."""
    cuts = np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1
    return [
        {key: arrays[key][rows] for key in arrays}
        for rows in np.split(np.arange(len(arrays["rewards"])), cuts)
    ]


def qlearning_episodes(arrays):
    """Timeout rows and the file's last row go, and the next observation is the following row."""
    last = np.arange(len(arrays["rewards"])) == len(arrays["rewards"]) - 1
    following = np.roll(arrays["observations"], -1, axis=0)
    episodes = whole_episodes(
        arrays | {"next_observations": following, "goes": arrays["timeouts"] | last}
    )
    return [{key: episode[key][~episode["goes"]] for key in KEYS} for episode in episodes]


def joined(episodes, keys=KEYS):
    return {
        key: np.concatenate([episode[key] for episode in episodes]).astype(float) for key in keys
    }


def standardized(rows, by, eps, keys=("observations", "next_observations")):
    mean, std = by[keys[0]].mean(0), by[keys[0]].std(0)
    return rows | {key: (rows[key] - mean) / (std + eps) for key in keys}


def with_indicator(rows):
    return rows | {
        key: np.pad(rows[key], ((0, 0), (0, 1))) for key in ("observations", "next_observations")
    }


def absorbed(rows, entering=1, loop=1, action=1):
    rows, ends = with_indicator(rows), rows["terminals"] == 1
    state = np.eye(rows["observations"].shape[1])[-1]
    rows["next_observations"][ends] = state
    loops = {key: values[ends] for key, values in rows.items()}
    loops["observations"][:], loops["rewards"][:], loops["terminals"][:] = state, 0, loop
    loops["actions"] *= action
    rows["terminals"] = rows["terminals"] * entering
    return {key: np.concatenate([rows[key], loops[key]]) for key in rows}


def assert_has(arrays, expected):
    for key, values in expected.items():
        assert arrays[key].shape == np.shape(values), key
        np.testing.assert_allclose(arrays[key], values, 1e-5, 1e-5, err_msg=key)
