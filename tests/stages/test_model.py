"""Seeded chains of stages give what a plain list of episodes gives.

The inputs are of three formats, and each goes through stages of its own before it is mixed in. The
model is a list of `Episode`s, and each stage is written again here in a few lines of NumPy.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest

import offlinekit as ok
from offlinekit.training import Normalizer
from tests.support.data import write_hdf5
from tests.support.rules import assert_canonical

DISCOUNT = 0.9


@dataclass(frozen=True)
class Episode:
    # The input and the episode there that it is, or is a piece of.
    origin: tuple[str, int]
    # Arrays with a row per step. `success` and `costs` are those after the step.
    rows: dict
    masks: frozenset = frozenset()
    weight: float = 1.0
    # (the mix, its input) for each `mix --balance` that it went through.
    shares: tuple = ()

    def __len__(self):
        return len(self.rows["rewards"])

    def with_rows(self, **rows):
        return replace(self, rows=self.rows | rows)

    @property
    def chances(self):
        return self.weight * self.rows.get("sample_weights", np.ones(len(self)))


def record(rng, path, layout):
    """Write a few episodes, and return their model."""
    model, stored = [], []
    for number, steps in enumerate(rng.integers(2, 9, rng.integers(3, 6))):
        states = (rng.normal(0, 5, 2) + rng.normal(0, 0.1, (steps + 1, 2)).cumsum(0)).astype("f4")
        success, costs = rng.random(steps + 1) < 0.15, rng.integers(0, 3, steps + 1).astype("f4")
        success[0], ends = False, np.arange(steps) == steps - 1
        is_terminal = rng.random() < 0.5
        shared = {"actions": rng.normal(size=(steps, 1)), "rewards": rng.normal(size=steps)}
        rows = shared | {"observations": states[:-1], "next_observations": states[1:]}
        rows |= {"terminals": ends & is_terminal, "success": success[1:], "costs": costs[1:]}
        model.append(Episode((path.name, number), rows | {"step": np.arange(steps)}))
        if layout == "minari":
            arrays = shared | {"observations": states, "infos/success": success}
            arrays |= {"terminations": ends & is_terminal, "truncations": ends & (not is_terminal)}
            stored.append(arrays | {"infos/costs": costs})
        else:
            arrays = {name: rows[name] for name in rows if name not in ("success", "costs")}
            arrays |= {"timeouts": ends & (not is_terminal), "infos/success": success[1:]}
            stored.append(arrays | {"infos/costs": costs[1:]})
    if layout == "minari":
        groups = enumerate(stored)
        write_hdf5(path, {f"episode_{i}/{k}": v for i, arrays in groups for k, v in arrays.items()})
    else:
        flat = {name: np.concatenate([arrays[name] for arrays in stored]) for name in stored[0]}
        np.savez(path, **flat) if layout == "npz" else write_hdf5(path, flat)
    return model


def wholes(model):
    return [list(pieces) for _, pieces in itertools.groupby(model, lambda e: e.origin)]


def joined(model, name):
    return np.concatenate([episode.rows[name] for episode in model])


def with_joined(pieces, name, values):
    parts = np.split(values, np.cumsum([len(piece) for piece in pieces])[:-1])
    return [piece.with_rows(**{name: part}) for piece, part in zip(pieces, parts, strict=True)]


def cut(episode, kept):
    runs = np.split(np.arange(len(kept)), np.flatnonzero(np.diff(kept)) + 1)
    return [
        replace(episode, rows={name: rows[run] for name, rows in episode.rows.items()})
        for run in runs
        if kept[run[0]]
    ]


def rebalanced(before, after):
    """The inputs of each balanced mix share what is left of it as they did before."""

    def mass(model, share):
        return sum(episode.chances.sum() for episode in model if share in episode.shares)

    for mix in sorted({mix for episode in after for mix, _ in episode.shares}):
        shares = {share for episode in after for share in episode.shares if share[0] == mix}
        old, new = ({share: mass(model, share) for share in shares} for model in (before, after))
        for share in shares:
            factor = old[share] / sum(old.values()) * sum(new.values()) / new[share]
            after = [
                replace(e, weight=e.weight * factor) if share in e.shares else e for e in after
            ]
    return after


def with_sample_weights(model):
    returns = {pieces[0].origin: joined(pieces, "rewards").sum() for pieces in wholes(model)}
    spread = np.ptp(list(returns.values())) or 1
    scores = np.concatenate([np.full(len(e), returns[e.origin] / spread) for e in model])
    return with_joined(model, "sample_weights", np.exp(scores) / np.exp(scores).sum())


def drop_steps(dataset, model):
    after = [piece for e in model for piece in cut(e, np.arange(len(e)) % 3 != 1)]
    return ok.select(dataset, where_step="step % 3 != 1"), rebalanced(model, after)


def stop_at_success(dataset, model):
    after = []
    for pieces in wholes(model):
        success = joined(pieces, "success")
        marked = with_joined(pieces, "kept", success.cumsum() - success == 0)
        after += [p for e, m in zip(pieces, marked, strict=True) for p in cut(e, m.rows["kept"])]
    return ok.select(dataset, stop_at_success=True), rebalanced(model, after)


def keep_best(dataset, model):
    ranked = sorted(wholes(model), key=lambda pieces: -joined(pieces, "rewards").sum())
    best = {pieces[0].origin for pieces in ranked[: max(1, len(ranked) * 7 // 10)]}
    after = rebalanced(model, [episode for episode in model if episode.origin in best])
    return ok.select(dataset, top="70%", by="total(reward)"), after


def mask_safe(dataset, model):
    safe = {p[0].origin for p in wholes(model) if joined(p, "costs").sum() <= 4}
    model = [
        replace(e, masks=e.masks | {"safe"} if e.origin in safe or not n else e.masks - {"safe"})
        for n, e in enumerate(model)
    ]
    return ok.mask(dataset, name="safe", where="total(infos/costs) <= 4 or episode == 0"), model


def mask_starts(dataset, model):
    model = [episode.with_rows(start=np.arange(len(episode)) < 2) for episode in model]
    return ok.mask(dataset, name="start", first=2), model


def split(dataset, model):
    if len(wholes(model)) < 2:
        return dataset, model
    dataset = ok.mask(dataset, split={"train": 0.7, "valid": 0.3})
    valid = {e.origin for e, v in zip(model, dataset.episode_masks["valid"], strict=True) if v}
    assert len(valid) == max(1, len(wholes(model)) * 3 // 10)
    sides = ["valid" if episode.origin in valid else "train" for episode in model]
    pairs = zip(model, sides, strict=True)
    return dataset, [replace(e, masks=e.masks - {"train", "valid"} | {side}) for e, side in pairs]


def penalize(dataset, model):
    """What was derived from the rewards follows them, or has to be dropped first."""
    formula = "rewards=where(terminals, reward - 2, reward)"
    rewards = joined(model, "rewards") - 2 * joined(model, "terminals")
    try:
        computed = ok.derive(dataset, compute=formula)
    except ok.DataError as error:
        assert "cannot follow" in str(error)
        stale = {"returns_to_go", "sample_weights"} & {*dataset.fields}
        computed = ok.derive(ok.edit(dataset, drop=sorted(stale)), compute=formula)
        model = [replace(e, rows={k: e.rows[k] for k in e.rows.keys() - stale}) for e in model]
    model = with_joined(model, "rewards", rewards)
    if "returns_to_go" in computed:
        model = [each for pieces in wholes(model) for each in with_sums(pieces, "rewards")]
    if "sample_weights" in computed:
        model = rebalanced(model, with_sample_weights(model))
    return computed, model


def with_sums(pieces, name):
    terms = joined(pieces, name)
    sums = [terms[t:] @ DISCOUNT ** np.arange(len(terms) - t) for t in range(len(terms))]
    target = "returns_to_go" if name == "rewards" else f"infos/{name}_to_go"
    return with_joined(pieces, target, np.array(sums))


def sum_to_go(dataset, model):
    result = []
    for pieces in wholes(model):
        pieces = with_sums(with_sums(pieces, "rewards"), "costs")
        result += [piece.with_rows(timesteps=piece.rows["step"]) for piece in pieces]
    options = {"returns_to_go": True, "to_go": "costs", "discount": DISCOUNT, "timesteps": True}
    options["after_cut"] = True
    return ok.derive(dataset, **options), result


def weigh(dataset, model):
    return (
        ok.derive(dataset, sample_weights="return", temperature=1),
        with_sample_weights(model),
    )


STAGES = [drop_steps, stop_at_success, keep_best, mask_safe, mask_starts, penalize]
STAGES += [sum_to_go, weigh]


def mixed(models, balance, number, were_shares):
    """`were_shares` says of each input whether the last mix that made it was balanced."""
    shared = set.intersection(*(set(model[0].rows) for model in models))
    result = []
    for place, model in enumerate(models):
        model = [replace(e, rows={name: e.rows[name] for name in shared}) for e in model]
        total, steps = sum(e.weight * len(e) for e in model), sum(map(len, model))
        if balance:
            share = (number, place)
            model = [replace(e, weight=e.weight / total, shares=(*e.shares, share)) for e in model]
            if "sample_weights" in shared:
                mass = sum(e.chances.sum() for e in model) * sum(len(e) for m in models for e in m)
                model = with_joined(model, "sample_weights", joined(model, "sample_weights") / mass)
        elif were_shares[place]:
            model = [replace(e, weight=e.weight / total * steps) for e in model]
        result += model
    if "sample_weights" in shared and not balance:
        return rebalanced(result, with_sample_weights(result))
    return result


def unlike(one, other):
    """Return what only one of two inputs has, and that `mix` does not leave out unasked."""
    ours, theirs = ({*d.mask_paths, *d.paths("sample_weights")} for d in (one, other))
    return sorted(ours ^ theirs)


def assert_same(dataset, model):
    loaded, names = ok.load(dataset), model[0].rows.keys()
    assert dataset.lengths.tolist() == [len(episode) for episode in model]
    assert dataset.columns["first_step"].tolist() == [e.rows["step"][0] for e in model]
    derived = ("returns_to_go", "infos/costs_to_go", "timesteps", "sample_weights")
    assert {name for name in derived if name in dataset} == names & {*derived}
    for name in names - {"step", "start", "success", "costs"}:
        np.testing.assert_allclose(loaded[name], joined(model, name), 1e-5, 1e-6, err_msg=name)
    if "start" in names:
        assert (dataset.step_masks["start"][:] == joined(model, "start")).all()
    for name in ("safe", "train", "valid"):
        flags = dataset.episode_masks.get(name, np.zeros(len(model), bool))
        assert flags.tolist() == [name in episode.masks for episode in model]
    weights = dataset.columns.get("source_weight", np.ones(len(model)))
    np.testing.assert_allclose(weights, [episode.weight for episode in model], 1e-6)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.warns("join-leaves-out-extras")
def test_chains_over_mixed_inputs(tmp_path, seed):
    rng, numbers = np.random.default_rng(seed), itertools.count()

    def after_stages(dataset, model):
        for stage in rng.choice(STAGES, rng.integers(4)):
            dataset, model = stage(dataset, model)
            if rng.random() < 0.3:
                ok.save(dataset, path := tmp_path / f"{next(numbers)}.hdf5")
                dataset = ok.open(path)
            assert_same(dataset, model)
        return dataset, model

    def new_input():
        layout = rng.choice(["d4rl", "minari", "npz"])
        path = tmp_path / f"{next(numbers)}.{'npz' if layout == 'npz' else 'hdf5'}"
        model = record(rng, path, layout)
        dataset = ok.edit(path, scale="observations=2")
        return after_stages(dataset, scaled(model, lambda values: 2 * values))

    def scaled(model, function):
        names = ("observations", "next_observations")
        return [e.with_rows(**{name: function(e.rows[name]) for name in names}) for e in model]

    (dataset, model), is_balanced = new_input(), False
    for number in range(rng.integers(1, 4)):
        (other, other_model), balance = new_input(), rng.random() < 0.5
        if rng.random() < 0.3:
            (dataset, model), (other, other_model) = (
                weigh(dataset, model),
                weigh(other, other_model),
            )
        drop = unlike(dataset, other)
        if "masks/safe" in drop:
            model, other_model = (
                [replace(e, masks=e.masks - {"safe"}) for e in each]
                for each in (model, other_model)
            )
        model = mixed([model, other_model], balance, number, [is_balanced, False])
        dataset, is_balanced = ok.mix(dataset, other, balance=balance, drop=drop), balance
        assert_same(dataset, model)
        dataset, model = after_stages(dataset, model)

    dataset, model = split(dataset, model)
    assert_same(dataset, model)
    states = joined(model, "observations").astype(float)
    trained = joined([e for e in model if "valid" not in e.masks], "observations").astype(float)
    ok.save(ok.normalize(dataset, eps=1e-3), path := tmp_path / "normalized.hdf5")
    assert_canonical(path)
    expected = (states - trained.mean(0)) / (trained.std(0) + 1e-3)
    np.testing.assert_allclose(ok.load(path)["observations"], expected, 1e-4, 1e-4)
    replayed = Normalizer.from_file(path).observation(states / 2)
    np.testing.assert_allclose(replayed, expected, 1e-4, 1e-4)
