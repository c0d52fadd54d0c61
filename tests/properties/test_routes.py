"""Seeded chains of stages, on which different routes must give one result."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import offlinekit as ok
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField
from offlinekit.formats import registry
from offlinekit.training import Normalizer, Transitions, WeightedSampler


def recording(rng):
    episodes = []
    for steps in rng.integers(4, 9, 4):
        states = rng.normal(0, 3, 4) + rng.normal(0, 0.1, (steps + 1, 4)).cumsum(0)
        episode = {"observations": states, "actions": rng.normal(size=(steps, 4))}
        ends = (np.arange(steps) == steps - 1) & (rng.random() < 0.5)
        episodes.append(episode | {"rewards": rng.random(steps), "terminals": ends})
    return ok.from_episodes(episodes, fps=10)


STAGES = [
    lambda d, rng: ok.select(d, top="75%"),
    lambda d, rng: ok.select(d, where_step="step != 2"),
    lambda d, rng: ok.mask(d, name="best", top=1),
    lambda d, rng: ok.mix(d, recording(rng), balance=True),
    lambda d, rng: ok.mix(expert=recording(rng), offline=d, expert_episodes=2),
    lambda d, rng: ok.mix(d, d, weight=[1, 2]),
    lambda d, rng: ok.edit(d, delta="actions[0:2]"),
    lambda d, rng: ok.edit(d, rotation="actions[1:4]=euler:axis-angle"),
    lambda d, rng: ok.edit(d, scale="rewards=3"),
    lambda d, rng: ok.edit(d, slice="observations=3,2,1,0"),
    lambda d, rng: ok.derive(d, returns_to_go=True, discount=float(rng.choice([0.9, 1]))),
    lambda d, rng: ok.derive(d, sample_weights="return", next_actions=True),
    lambda d, rng: ok.derive(d, compute="rewards=reward - 1"),
    lambda d, rng: ok.normalize(d, field=["observations", "rewards"]),
    lambda d, rng: ok.normalize(d, inverse=True),
    lambda d, rng: ok.resample(d, every=2),
]


def blanked(dataset):
    return dataclasses.replace(dataset, manifest=dataclasses.replace(dataset.manifest, history=()))


def outcome(action):
    """Return what an action gives, or the text of its refusal."""
    try:
        return action()
    except ok.OfflinekitError as error:
        return str(error)


def contents(dataset):
    facts = {key: value for key, value in dataset.to_json().items() if key != "history"}
    return ok.load(dataset), dict(dataset.columns), dict(dataset.episode_masks), facts


def exported(dataset, to, path):
    ok.export(dataset, path, to=to)
    if to == "ted":  # It is not read back.
        return sorted(each.name for each in Path(path).rglob("*"))
    again = ok.open(path)
    return ok.load(again), again.lengths


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.warns("join-leaves-out-extras")
def test_blanking_the_history_changes_no_array_refusal_or_export(tmp_path, seed):
    kept = blank = recording(np.random.default_rng(seed))
    for number, stage in enumerate(np.random.default_rng(seed).choice(STAGES, 6)):
        one, other = (
            outcome(lambda: stage(each, np.random.default_rng([seed, number])))  # noqa: B023
            for each in (kept, blanked(blank))
        )
        if isinstance(one, str):
            assert other == one
            continue
        kept, blank = one, other
        np.testing.assert_equal(contents(blank), contents(kept))

    to = registry.writable()[seed % len(registry.writable())]
    results = []
    for name, dataset in (("kept", kept), ("blank", blanked(blank))):
        (tmp_path / name).mkdir()
        path = tmp_path / name / ("out-v0" if to != "dice" else "out.npz")
        export = outcome(lambda: exported(dataset, to, path))  # noqa: B023
        action = outcome(
            lambda: Normalizer.from_file(dataset).action(np.ones(4), np.ones(4))  # noqa: B023
        )
        results.append((export.replace(name, "") if isinstance(export, str) else export, action))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("seed", range(12))
def test_select_limit_and_where_agree(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dataset = ok.mix(recording(rng), recording(rng), balance=True)
    for stage in rng.choice([STAGES[index] for index in (0, 3, 4, 5, 8, 11)], 3):
        result = outcome(lambda: stage(dataset, rng))  # noqa: B023
        dataset = dataset if isinstance(result, str) else result
    ok.save(dataset, path := tmp_path / "mixture.hdf5")
    count = int(rng.integers(2, dataset.episodes))
    selected, limited = ok.select(path, where=f"episode < {count}"), ok.open(path, limit=count)
    np.testing.assert_equal(contents(limited), contents(selected))

    where = {"where": f"episode < {count}"}
    np.testing.assert_equal(Transitions(path, **where)[:], Transitions(selected)[:])
    by_where, by_select = WeightedSampler(path, 200, **where), WeightedSampler(selected, 200)
    np.testing.assert_equal(by_where.sample(), by_select.sample())


def test_a_refusal_tells_two_inputs_of_one_name_apart():
    steps = {"observations": np.arange(4.0), "actions": np.zeros(4), "terminals": [0, 0, 0, 1]}
    with pytest.raises(ok.DataError, match=r"\(input 2\) has 30 .* \(input 1\) has 10"):
        ok.mix(ok.from_arrays(steps, fps=10), ok.from_arrays(steps, fps=30))


@pytest.mark.parametrize("seed", range(100))
def test_flags_that_are_followed_through_views_are_those_that_are_read(seed):
    random = np.random.default_rng(seed)
    flags = views.flags_at(np.flatnonzero(random.random(30) < random.choice([0, 0.2])), 30)
    for _ in range(5):
        some = np.flatnonzero(random.random(len(flags)) < 0.2)
        starts = random.integers(0, len(flags), 8)
        other = ArrayField(random.random(10) < 0.3)
        flags = [
            views.filled(flags, some, random.random() < 0.5),
            views.take(flags, views.Runs(starts, random.integers(1, len(flags) - starts + 1))),
            views.concatenate([other, flags]),
        ][random.integers(3)]
        assert views.true_rows(flags).tolist() == np.flatnonzero(flags[:]).tolist()
