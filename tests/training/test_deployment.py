"""`Normalizer(raw=True)`: from what a robot reports to a batch, and from an action to a command."""

import json
import pickle
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import offlinekit
from offlinekit import DataError, OfflinekitError, UsageError, edit, normalize
from offlinekit.dataset.manifest import Manifest
from offlinekit.extend import mapped
from offlinekit.fields.nesting import nest
from offlinekit.training import Normalizer, Transitions, Windows
from offlinekit.training.batches import map_arrays
from tests.support.data import GOLDEN

FIXTURES = GOLDEN.parent / "fixtures" / "normalizers"
STEPS = 12


def recording(seed):
    """A pose is a position and Euler angles. These are well away from gimbal lock."""
    rng = np.random.default_rng(seed)
    return {
        "observations/pose": rng.uniform(-0.6, 0.6, (STEPS, 6)),
        "observations/width": rng.uniform(0, 1, STEPS),
        "observations/camera": rng.integers(0, 256, (STEPS, 12, 16, 3), np.uint8),
        "actions/pose": rng.uniform(-0.6, 0.6, (STEPS, 6)),
        "actions/grip": rng.uniform(0, 1, STEPS),
        "actions/tool": rng.integers(0, 3, STEPS),
        "rewards": rng.normal(size=STEPS),
        "infos/goal": rng.normal(size=(STEPS, 2)),
        "terminals": np.zeros(STEPS, bool),
        "timeouts": np.arange(STEPS) % 6 == 5,
    }


def random_chain(rng):
    """Return stages and options, in an order in which they can follow each other."""
    form, order = rng.choice(["6d", "axis-angle", "quat-wxyz", "quat-xyzw"]), rng.permutation(6)
    method, factor = rng.choice(["standard", "min-max", "quantile"]), rng.uniform(0.5, 2)
    shuffle = (edit, {"slice": {"observations/pose": order[:4]}})
    geometry = [
        (edit, {"delta": "actions/pose=observations/pose", "wrap": "actions/pose=3:6"}),
        (edit, {"rotation": {"actions/pose[3:6]": ("euler", form)}, "euler": "ZYX"}),
        (edit, {"rot6d": "observations/pose=3:6"}),
    ]
    anywhere = [
        shuffle,
        (edit, {"slice": {"actions/pose": "3:,0:3"}}),
        (edit, {"scale": {"actions/grip": -1, "actions/pose[1]": factor}, "shift": "actions/*=1"}),
        (edit, {"scale": {"observations": factor, "rewards": factor}, "shift": "rewards=2"}),
        (edit, {"clip": "observations/pose[0]=0.3"}),
        (edit, {"crop": "observations=12x10+1+2", "swap_red_blue": "observations"}),
        (edit, {"resize": "observations=14x14:pad", "flip": "observations=vertical"}),
        (edit, {"cast": "*/pose=float32"}),
        (edit, {"pad": "actions/grip=2"}),
        (edit, {"rename": ["observations/width=infos/goal", "infos/goal=observations/width"]}),
        (normalize, {"field": {"observations": method, "actions": method, "rewards": "standard"}}),
        (normalize, {"field": "actions/pose", "leave": "actions/pose=0"}),
    ]
    endings = [
        (edit, {"join": {"actions": rng.permutation(["*/grip", "actions/pose", "*/tool"])}}),
        (edit, {"join": "observations=observations/*,infos/goal", "drop": "observations/camera"}),
        (normalize, {"field": ["observations", "actions=min-max"], "eps": 1e-3}),
        (edit, {"pad": "observations=20"}),
    ]
    middle = [anywhere[i] for i in rng.permutation(len(anywhere))]
    chain = [each for each in (*geometry, *middle) if rng.random() < 0.5]
    chain += endings[: rng.integers(len(endings) + 1)]
    return chain + [(offlinekit.absorb, {})] * (endings[1] in chain)


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_same(ours[name], theirs[name])
    else:
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        assert np.shape(ours) == np.shape(theirs)


@given(st.integers(0, 2**32))
def test_random_chains_are_replayed_and_undone(tmp_path, seed):
    rng, arrays = np.random.default_rng(seed), recording(seed)
    dataset = offlinekit.from_arrays(arrays)
    for stage, options in random_chain(rng):
        dataset = stage(dataset, **options)
        if rng.random() < 0.3:
            stored = json.loads(json.dumps(dataset.manifest.to_json()))
            dataset = replace(dataset, manifest=Manifest.from_json(stored))
    Normalizer.from_file(dataset, raw=True).save(tmp_path / "normalizer.json")
    normalizer, step = Normalizer.load(tmp_path / "normalizer.json"), nest(arrays)
    rows = [row for row in range(STEPS) if row % 6 < 5]
    batch = Transitions(dataset)[:]
    kept = np.arange(STEPS) if len(batch["rewards"]) == STEPS else rows
    for chosen, places in ((kept, slice(None)), (0, 0)):
        live = map_arrays(lambda values, chosen=chosen: values[chosen], step)
        wanted = map_arrays(lambda values, places=places: values[places], batch)
        assert_same(normalizer.observation(live), wanted["observations"])
        assert_same(normalizer.reward(live["rewards"]), wanted["rewards"])
        assert_same(normalizer.action(wanted["actions"], live), live["actions"])
        assert_same(normalizer.policy_action(live["actions"], live), wanted["actions"])


def any_chain(rng):
    """Return stages in any order, some of which lose columns or cannot be replayed."""
    steps = [
        *random_chain(rng),
        (edit, {"slice": "actions/pose=0:3"}),
        (edit, {"delta": "actions/pose[0:2]=observations/pose[0:2]"}),
        (normalize, {"inverse": True}),
        (mapped, {"path": "actions/grip", "function": np.square}),
    ]
    return [steps[i] for i in rng.permutation(len(steps))[: rng.integers(5)]]


@given(st.integers(0, 2**32))
def test_after_any_edits_it_gives_the_raw_action_or_refuses(seed):
    rng, arrays = np.random.default_rng(seed), recording(seed)
    dataset = offlinekit.from_arrays(arrays)
    for stage, options in any_chain(rng):
        with suppress(OfflinekitError):  # Not every stage can follow every other.
            dataset = stage(dataset, **options)
    windows = Windows(dataset, normalize={} if "absorbing" in dataset else {"actions": "standard"})
    live = nest({path: values[3] for path, values in arrays.items()})
    types = {step.type for step in dataset.manifest.sources[0].edits}
    for normalizer in (windows.normalizer, windows.normalizer.raw):
        try:
            command = normalizer.action(windows[3]["actions"][0], live)
        except OfflinekitError:
            is_raw = normalizer is not windows.normalizer
            assert types & ({"slice", "unrecorded"} if is_raw else MOVING)
            continue
        if not isinstance(command, dict):
            command = normalizer.split_action(command)
        assert_same(command, live["actions"])


MOVING = {"slice", "unrecorded", "relative", "rotation", "pad", "join"}


@pytest.fixture
def raw():
    return offlinekit.from_arrays(recording(0))


@pytest.fixture
def live():
    return nest({path: values[3] for path, values in recording(0).items()})


def test_a_joined_action_becomes_the_robots_dict_with_its_integers(raw, live, tmp_path):
    joined = edit(
        raw, drop="*/camera", join=["actions", "observations=observations/width,observations/pose"]
    )
    offlinekit.save(ready := normalize(joined, field="*s=min-max"), tmp_path / "ready.hdf5")
    normalizer = Normalizer.from_file(tmp_path / "ready.hdf5", raw=True)
    seen = {name: live["observations"][name].tolist() for name in ("pose", "width")}
    assert_array_equal(normalizer.observation(seen), ready["observations"][3])
    command = normalizer.action(ready["actions"][3] + 1e-7)
    assert_same(command, live["actions"])
    assert isinstance(command["tool"], np.int64)


def test_live_values_of_another_shape_or_name_are_refused(raw, live):
    joined = edit(
        raw,
        drop=["*/camera", "*/width"],
        slice="observations/pose=0:3",
        join="observations=observations/pose,infos/goal",
    )
    normalizer = Normalizer.from_file(edit(joined, drop="rewards"), raw=True)
    with pytest.raises(DataError, match=r"takes infos/goal.*a dict of the whole step"):
        normalizer.observation(live["observations"])
    with pytest.raises(DataError, match=r"observations/pose has rows of shape \(6,\)"):
        normalizer.observation(live | {"observations": {"pose": np.zeros(3)}})


def test_columns_that_were_sliced_off_are_refused_until_they_are_filled(raw):
    sliced = edit(raw, slice="actions/pose=2,0", keep=["observations", "actions/pose"])
    normalizer = Normalizer.from_file(sliced, raw=True)
    with pytest.raises(UsageError, match="fill=0"):
        normalizer.action([7.0, 8])
    assert_array_equal(normalizer.action([7.0, 8], fill=0)["pose"], [8, 0, 7, 0, 0, 0])


def test_moved_columns_are_refused_until_a_form_is_named(raw, live, tmp_path):
    moved = edit(raw, delta="actions/pose=observations/pose", scale="rewards=2")
    Normalizer.from_file(moved, actions="pose").save(tmp_path / "normalizer.json")
    normalizer, delta = Normalizer.load(tmp_path / "normalizer.json"), moved["actions/pose"][3]
    with pytest.raises(UsageError, match=r"raw=True.*raw=False"):
        normalizer.action(delta, live)
    assert_allclose(normalizer.raw.action(delta, live)["pose"], live["actions"]["pose"])
    assert_array_equal(normalizer.edited.action(delta), delta)
    assert normalizer.reward(1.5) == 3


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_from_a_policy_is_no_command(raw, bad):
    with pytest.raises(DataError, match="NaN or infinity"):
        Normalizer.from_file(raw, actions="grip").action([bad])


def test_a_rotation_of_zeros_is_no_command(raw):
    normalizer = Normalizer.from_file(edit(raw, rot6d="actions/pose=3:6"), actions="pose", raw=True)
    with pytest.raises(DataError, match="all zeros"):
        normalizer.action(np.zeros(9))


def test_the_saved_form_has_the_names_rate_and_bounds_of_the_actions(episodes, tmp_path):
    dataset = offlinekit.open(episodes([2], actions=[[0.0, 1], [2, 5]]), fps=30)
    stated = {"names": ["x", "y"], "units": "m", "space": {"type": "Box", "low": 0, "high": 5}}
    dataset = dataset.with_variables({"actions": dataset.variable("actions").described(**stated)})
    Windows(dataset, normalize={"actions": "standard"}).normalizer.save(tmp_path / "a.json")
    normalizer = Normalizer.load(tmp_path / "a.json")
    columns = normalizer.action_columns["actions"]
    assert (normalizer.fps, columns["names"]) == (30, ["x", "y"])
    assert_allclose(normalizer.action([columns["low"], columns["high"]]), [[0, 0], [5, 5]])


def test_a_chunk_is_relative_to_one_state_and_deltas_to_one_each(raw, live):
    relative = {"actions/pose[0:2]": "observations/pose[1,0]"}
    chunk, state = np.ones((4, 6)), live["observations"]["pose"]
    normalizer = Windows(raw, actions="pose", seq_length=4, relative=relative).normalizer
    assert_allclose(normalizer.action(chunk, live), chunk + np.append(state[[1, 0]], [0] * 4))
    with pytest.raises(UsageError, match="Give the observation"):
        normalizer.action(chunk)
    window = map_arrays(lambda values: values[:4], nest(recording(0)))
    with pytest.raises(DataError, match=r"one for each chunk.*actions\[:, None\]"):
        normalizer.action(chunk, window)
    single = Windows(raw, actions="pose", offsets={"observations": [0]}, relative=relative)
    for command in (
        normalizer.action(single[:4]["actions"][:, None], window)[:, 0],
        single.normalizer.action(single[:4]["actions"], window),
    ):
        assert_allclose(command, window["actions"]["pose"])
    deltas = edit(raw, delta="actions/pose=observations/pose")
    with pytest.raises(DataError, match="give one state for each"):
        Normalizer.from_file(deltas, actions="pose", raw=True).action(chunk, live)


def test_a_chunk_of_deltas_adds_up_from_the_last_command(raw):
    deltas = normalize(edit(raw, delta="actions/pose"), field="actions/pose")
    normalizer, sent = Normalizer.from_file(deltas, actions="pose", raw=True), raw["actions/pose"]
    command = normalizer.action(deltas["actions/pose"][2:6], {"actions": {"pose": sent[1]}})
    assert_allclose(command["pose"], sent[2:6])


@pytest.mark.parametrize(
    ("labels", "source"), [(None, 1), (["arms", "base"], 1), (["a", "b"], "b")]
)
def test_a_dataset_of_a_list_is_known_by_its_place_or_its_label(episodes, labels, source):
    two_sources = offlinekit.mix(*(episodes([2], actions=[[0.0], [n]]) for n in (1, 2)))
    sources = [two_sources, episodes([2], actions=[[50.0], [70]])]
    windows = Windows(sources, labels=labels, per_source=True, normalize={"actions": "standard"})
    assert_allclose(windows.normalizer.action(windows[-1]["actions"], source=source), [[70]])
    with pytest.raises(UsageError, match="figures of its own"):
        _ = windows.stats


def test_each_source_of_a_mixture_gets_its_own_edits(episodes, tmp_path):
    metres = episodes([2], actions=[[0.0, 1], [2, 3]])
    other = edit(episodes([2], actions=[[4000.0], [6000]]), scale="actions=0.001", pad="actions=2")
    mixture = offlinekit.mix(metres, other, label=["franka", "ur5"], per_source=True)
    mixture = normalize(mixture, field="actions")
    offlinekit.save(mixture, tmp_path / "mixture.hdf5")
    normalizer = pickle.loads(pickle.dumps(Normalizer.from_file(tmp_path / "mixture.hdf5").raw))
    assert_allclose(normalizer.action(mixture["actions"][1], source="franka"), [2, 3])
    for source in (1, "ur5", "in1.hdf5"):
        assert_allclose(normalizer.action(mixture["actions"][3], source=source), [6000])
    assert normalizer.observation([5.0]) == 5
    with pytest.raises(UsageError, match=r"Say which is meant.*franka.*ur5"):
        normalizer.action([0.0, 0])
    with pytest.raises(UsageError, match="Did you mean franka"):
        normalizer.action([0.0, 0], source="franca")


def test_sources_with_their_own_statistics_and_a_missing_camera(raw, live, episodes):
    joined = edit(raw, join="actions=actions/pose", keep=["observations", "actions"])
    blind = edit(episodes([2], actions=[[10.0], [30]]), rename="observations=observations/pose")
    parts = [normalize(part, field=["observations", "actions"]) for part in (joined, blind)]
    mixture = offlinekit.mix(*parts, pad=True, per_source=True)
    normalizer, batch = Normalizer.from_file(mixture), Transitions(mixture)[-2]
    assert_same(normalizer.observation([0.0], source=1), batch["observations"])
    assert_allclose(normalizer.action(batch["actions"], source=1), [10])
    assert_same(
        normalizer.action(mixture["actions"][3], source=0), {"pose": live["actions"]["pose"]}
    )
    with pytest.raises(DataError, match="normalized differently in each source"):
        normalize(mixture, inverse=True)


def test_values_that_were_replaced_cannot_be_replayed(raw, live):
    replaced = offlinekit.derive(raw, attach={"observations/width": np.zeros(STEPS)})
    with pytest.raises(DataError, match="observations/width was changed by `derive`"):
        Normalizer.from_file(replaced, raw=True).observation(live)
    others = Normalizer.from_file(replaced, observations="pose", raw=True)
    assert_array_equal(others.observation(live)["pose"], live["observations"]["pose"])


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("[fs]*-*.*")), ids=lambda path: path.name)
def test_normalizers_of_earlier_releases_give_what_they_gave(path, tmp_path):
    release, _, name = path.stem.partition("-")
    record = json.loads((FIXTURES / f"gave-{release}.json").read_text())
    case, live = record["cases"][name], record["live"]
    live = {"pose": np.float32(live["pose"]), "camera": np.uint8(live["camera"])}
    old = Normalizer.load(path) if path.suffix == ".json" else pickle.loads(path.read_bytes())
    old.save(tmp_path / "again.json")
    for normalizer in (old, Normalizer.load(tmp_path / "again.json")):
        options = case["options"]
        assert_equal(normalizer.observation(live, **options), case["observation"])
        assert_equal(normalizer.action(case["policy"], live, **options), case["action"])
        assert normalizer.reward(0.25, **options) == case["reward"]


def test_a_normalizer_that_the_first_release_pickled():
    with open(GOLDEN.parent / "released" / "normalizer-0.1.0.pkl", "rb") as file:
        normalizer = pickle.load(file)
    raw = offlinekit.open(GOLDEN / "expert.hdf5")
    ready = offlinekit.absorb(normalize(raw, field=["observations", "actions=min-max"], clip=3))
    assert_array_equal(normalizer.observation(raw["observations"][0]), ready["observations"][0])
    assert_allclose(normalizer.action(ready["actions"][0]), raw["actions"][0], atol=1e-6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda stored: stored.update(format_version=3), "Upgrade offlinekit"),
        (lambda stored: stored.pop("fields"), "not a whole normalizer"),
        (lambda stored: stored.update(format="offlinekit-stats"), "not a whole normalizer"),
    ],
)
def test_a_file_that_is_no_normalizer(raw, tmp_path, spoil, message):
    Normalizer.from_file(raw).save(path := tmp_path / "normalizer.json")
    spoil(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    with pytest.raises(DataError, match=message):
        Normalizer.load(path)


def test_a_plug_ins_change_is_refused_unless_the_caller_makes_it(raw, live):
    Normalizer.from_file(mapped(raw, "infos/goal", np.negative)).observation(live)
    normalizer = Normalizer.from_file(mapped(raw, "observations/pose", np.negative))
    with pytest.raises(DataError, match=r"observations/pose was changed by.*raw=False"):
        normalizer.observation(live)
    assert_array_equal(normalizer.edited.observation(live)["pose"], live["observations"]["pose"])
