"""The same four episodes, in the spellings, orders and containers that loggers choose."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import offlinekit
from offlinekit import DataError
from tests.support.saving import (
    assert_episodes,
    save_as,
    stacked,
    transitions,
    walks,
    warnings_in,
    with_next,
    without,
)

LENGTHS = [5, 7, 4, 6]
EPISODES = walks(LENGTHS)
STEPS = transitions(EPISODES)
EPISODE = np.repeat(range(4), LENGTHS)
STEP = np.concatenate([np.arange(length) for length in LENGTHS])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(arrays):
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def named(*names):
    return dict(zip(names, (STEPS[name] for name in ORDER), strict=True))


def saved(value, name="a.pkl"):
    return save_as(Path(name), value)


def as_json(value, name="a.json", lines=False):
    values = value if lines else [value]
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(json.dumps(v, default=lambda a: a.tolist()) for v in values))
    return name


def folder(save, values):
    for name, value in values.items():
        save(value, f"run/{name}")
    return "run"


def reordered(marks, order):
    return saved({name: values[order] for name, values in (STEPS | marks).items()}, "a.npz")


def alternating():
    env = EPISODE // 2
    tick = np.concatenate([np.arange(12), np.arange(10)])
    return reordered({"env_id": env}, np.lexsort((env, tick)))


def appended():
    Path("a.pkl").write_bytes(b"".join(map(pickle.dumps, EPISODES)))
    return "a.pkl"


def with_reset_infos():
    rows = rows_of(STEPS)
    for first in np.flatnonzero(STEP == 0):
        rows[first]["observations"] = (rows[first]["observations"], {})
    return saved(rows)


def unfilled_with_rubbish():
    padded = {name: np.concatenate([values, values[3:9]]) for name, values in STEPS.items()}
    return saved(padded | {"_n": 22, "_p": 22, "buffer_size": 28})


def compound():
    records = np.zeros(22, [(name, v.dtype, v.shape[1:]) for name, v in STEPS.items()])
    for name, values in STEPS.items():
        records[name] = values
    with h5py.File("a.h5", "w") as file:
        file["transitions"] = records
    return "a.h5"


def as_feather():
    feather.write_feather(pa.table({k: v.tolist() for k, v in STEPS.items()}), "a.feather")
    return "a.feather"


def as_csv(values, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(name, values, delimiter=",")


def as_torchrl():
    done = STEPS["terminals"] | STEPS["timeouts"]
    outcomes = {"reward": STEPS["rewards"], "done": done, "terminated": STEPS["terminals"]}
    following = {name: values[:, None] for name, values in outcomes.items()}
    return saved(
        {
            "observation": STEPS["observations"],
            "action": STEPS["actions"],
            "done": np.zeros((22, 1), bool),
            "next": following | {"observation": STEPS["next_observations"]},
        }
    )


ORDER = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
LISTED = [rows_of(with_next(each)) for each in EPISODES]
NESTED = [{"seed": seed, "steps": steps} for seed, steps in enumerate(LISTED)]
SOURCES = {
    "camel case": lambda: saved(
        named("State", "Action", "Reward", "NextState", "IsDone", "TimeOut")
    ),
    "primes": lambda: saved(named("s", "a", "r", "s_prime", "is_terminals", "truncated")),
    "lists": lambda: saved({f"{name}_list": [*values] for name, values in STEPS.items()}),
    "shuffled": lambda: reordered(
        {"episode": EPISODE, "t": STEP}, np.random.default_rng(0).permutation(22)
    ),
    "by step": lambda: reordered({"EpisodeID": EPISODE, "step": STEP}, np.lexsort((EPISODE, STEP))),
    "alternating environments": alternating,
    "appended pickles": appended,
    "all that reset returns": with_reset_infos,
    "torch.empty": unfilled_with_rubbish,
    "steps under a key": lambda: saved(NESTED),
    "a pickle per field": lambda: folder(saved, {f"{k}.pkl": v for k, v in STEPS.items()}),
    "a table per field": lambda: folder(as_csv, {f"{k}.csv": v for k, v in STEPS.items()}),
    "a pickle per step": lambda: folder(
        saved, {f"ep{i}/{t}.p": s for i, steps in enumerate(LISTED) for t, s in enumerate(steps)}
    ),
    "JSON arrays": lambda: as_json(STEPS),
    "JSON of pandas": lambda: as_json({k: dict(enumerate(v)) for k, v in STEPS.items()}),
    "JSON by row number": lambda: as_json(dict(enumerate(rows_of(STEPS)))),
    "JSON rows under column names": lambda: as_json(
        {"columns": [*STEPS], "data": [*zip(*STEPS.values(), strict=True)]}
    ),
    "tables per field in a folder per episode": lambda: folder(
        as_csv, {f"ep{i}/{k}.csv": v for i, each in enumerate(EPISODES) for k, v in each.items()}
    ),
    "episodes named by letters": lambda: folder(
        saved, {f"{letter}.pkl": each for letter, each in zip("qrst", EPISODES, strict=True)}
    ),
    "JSON steps by number": lambda: as_json(
        {f"ep{i}": dict(enumerate(steps)) for i, steps in enumerate(LISTED)}
    ),
    "JSON lists of steps": lambda: as_json(LISTED),
    "JSON episodes under a key": lambda: as_json({"env": "Walk", "episodes": NESTED}),
    "a JSON line per episode": lambda: as_json(NESTED, "a.jsonl", lines=True),
    "a JSON file per episode": lambda: folder(
        as_json, {f"ep{i}.json": each for i, each in enumerate(NESTED)}
    ),
    "Feather": as_feather,
    "HDF5 records": compound,
    "TorchRL": as_torchrl,
}


@pytest.mark.parametrize("case", SOURCES)
def test_with_no_options(case, caplog):
    assert_episodes(offlinekit.open(SOURCES[case]()), EPISODES)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("first", [0, 1])
def test_step_numbers_show_the_ends_that_have_no_flag(first):
    arrays = without(STEPS, "next_observations", "timeouts") | {"timestep": STEP + first}
    assert_episodes(offlinekit.open(saved(arrays)), EPISODES, known=False)


@pytest.mark.parametrize("numbers", [np.arange(22), np.arange(22) % 3, STEP * 2, STEP * 0])
def test_other_numbers_do_not(numbers):
    arrays = without(STEPS, "next_observations") | {"t": numbers}
    assert offlinekit.open(saved(arrays)).lengths.tolist() == LENGTHS


def test_runs_that_number_their_episodes_alike_keep_their_order():
    marks = {"episode": EPISODE % 2, "step": STEP}
    assert_episodes(offlinekit.open(saved(STEPS | marks)), EPISODES)


def test_a_flattened_rollout_of_several_environments():
    episodes = walks([9, 11, 12, 8, 20])
    envs = [transitions(episodes[start : start + 2]) for start in (0, 2, 4)]
    flat = {name: rows.reshape(60, *rows.shape[2:]) for name, rows in stacked(envs, 1).items()}
    assert_episodes(offlinekit.open(saved(flat)), episodes)


def test_steps_of_a_vector_environment_of_one():
    rows = rows_of(stacked([STEPS], axis=1))
    for row, following in zip(rows, [*rows[1:], rows[0]], strict=True):
        if row["terminals"] or row["timeouts"]:
            row["info"] = {"final_obs": row["next_observations"]}
            row["next_observations"] = following["observations"]
    rows = [{"info": {}} | row for row in rows]
    assert_episodes(offlinekit.open(saved(rows), autoreset="same-step"), EPISODES)


def test_the_order_of_the_file_can_be_kept():
    dataset = offlinekit.open(SOURCES["by step"](), axes="steps")
    assert dataset["infos/step"][:].tolist() == sorted(STEP)


def test_a_text_file_of_numpy():
    np.savetxt("a.txt", [[0.5, 1.5, 1], [2.5, 3.5, 0]], header="obs0 obs1 action")
    assert offlinekit.open("a.txt")["observations"][:].tolist() == [[0.5, 1.5], [2.5, 3.5]]


def test_columns_of_one_matrix():
    path = saved(np.column_stack([STEPS[name] for name in ORDER]), "data.npy")
    slices = ("data[:3]", "data[3:5]", "data[5:6]", "data[6:9]", "data[9:10]", "data[-1:]")
    assert_episodes(offlinekit.open(path, map=dict(zip(ORDER, slices, strict=True))), EPISODES)
    with pytest.raises(DataError, match=r"data\[0:12\], but data has shape \(22, 11\)"):
        offlinekit.open(path, map={"observations": "data[0:12]"})


@pytest.mark.parametrize("container", [list, lambda matrices: dict(enumerate(matrices))])
def test_a_bare_matrix_for_each_episode(container):
    matrices = [np.column_stack([e["observations"][:-1], e["actions"]]) for e in EPISODES]
    columns = {"observations": "array[:3]", "actions": "array[3:]"}
    dataset = offlinekit.open(saved(container(matrices)), map=columns)
    assert_episodes(dataset, [{k: each[k] for k in columns} for each in EPISODES], known=False)


def test_next_columns_give_the_observations_away(run):
    columns = {name: STEPS["observations"][:, i] for i, name in enumerate("xyz")}
    columns |= {f"{name}_next": STEPS["next_observations"][:, i] for i, name in enumerate("xyz")}
    path = saved(without(STEPS, "observations", "next_observations") | columns, "a.npz")
    run(*run("info", path, status=1).stderr.splitlines()[-1].split()[1:])
    assert_episodes(offlinekit.open("converted.hdf5"), EPISODES)


@pytest.mark.parametrize("cell", ["0.5 1.5 2", "0.5;1.5;2", '"0.5,1.5,2"'])
def test_a_vector_with_no_brackets(cell):
    Path("a.csv").write_text(f"obs,action\n{cell},1\n{cell},0\n")
    assert offlinekit.open("a.csv")["observations"][:].tolist() == [[0.5, 1.5, 2]] * 2
