import numpy as np
import pytest

import offlinekit
from offlinekit import DataError, mix, normalize
from offlinekit.training import Normalizer, Windows
from tests.support.rules import assert_canonical


def robot(seed, joints, cameras, steps=5):
    rng = np.random.default_rng(seed)
    observations = {"state": rng.normal(seed, 1, (steps + 1, joints)).astype(np.float32)}
    observations |= {name: rng.integers(1, 256, (steps + 1, 8, 8, 3), np.uint8) for name in cameras}
    actions = rng.normal(seed, 2, (steps, joints)).astype(np.float32)
    return offlinekit.from_episodes([{"observations": observations, "actions": actions}])


@pytest.fixture
def robots():
    return [robot(1, 2, ["front"]), robot(2, 3, ["front", "wrist"]), robot(3, 4, ["wrist"])]


def test_padding_is_zeros_with_masks_of_what_is_real(robots, tmp_path, caplog):
    offlinekit.save(mix(*robots, pad=True), path := tmp_path / "all.hdf5")
    assert_canonical(path)
    loaded = offlinekit.load(path)
    for number, each in enumerate(map(offlinekit.load, robots)):
        rows, joints = slice(5 * number, 5 * number + 5), each["actions"].shape[1]
        for name in ("actions", "observations/state", "next_observations/state"):
            assert (loaded[name][rows] == np.pad(each[name], ((0, 0), (0, 4 - joints)))).all()
        assert (loaded["infos/real/actions"][rows] == (np.arange(4) < joints)).all()
        for camera in ("observations/front", "observations/wrist"):
            assert (loaded[camera][rows] == each.get(camera, 0)).all()
            assert loaded[f"infos/real/{camera}"][rows].tolist() == [camera in each] * 5
    assert loaded["has_next"].all() and not caplog.text


def test_padding_a_padded_mixture_gives_what_padding_once_does(robots):
    for order in (robots, robots[::-1]):
        at_once, in_turn = mix(*order, pad=True), mix(mix(*order[:2], pad=True), order[2], pad=True)
        np.testing.assert_equal(offlinekit.load(in_turn), offlinekit.load(at_once))


def test_each_source_goes_back_to_its_own_commands(robots, tmp_path, caplog):
    methods = {"observations": "standard", "actions": "min-max"}
    parts = [normalize(each, field=methods) for each in robots]
    with pytest.raises(DataError, match=r"normalized differently.*per_source"):
        mix(*parts, pad=True)
    offlinekit.save(mix(*parts, pad=True, per_source=True), path := tmp_path / "all.hdf5")
    loaded, normalizer = offlinekit.load(path), Normalizer.from_file(path)
    for number, raw in enumerate(robots):
        row = 5 * number
        command = normalizer.action(loaded["actions"][row], source=number)
        np.testing.assert_allclose(command, raw["actions"][0], atol=1e-5)
        live = {path.partition("/")[2]: raw[path][0] for path in raw.paths("observations")}
        for name, values in normalizer.observation(live, source=number).items():
            np.testing.assert_allclose(values, loaded[f"observations/{name}"][row], atol=1e-6)
    assert not caplog.text


def test_only_the_fields_that_differ_are_per_source(robots):
    same = [robot(1, 2, []), robot(2, 2, [])]
    figures = offlinekit.stats(same)
    parts = [normalize(normalize(each, stats=figures), field="actions") for each in same]
    types = {step.field: step.type for step in mix(*parts, per_source=True).manifest.transforms}
    assert types == {"actions": "per_source", "observations/state": "normalize"}


def test_unlike_names_go_only_where_the_widths_differ(robots):
    def named(dataset, names):
        return offlinekit.edit(dataset, names={"actions": list(names)})

    first, second, _ = robots
    assert mix(named(first, "xy"), named(second, "xyz"), pad=True)["actions"].description.names == (
        *"xyz",
    )
    assert (
        mix(named(first, "ab"), named(second, "xyz"), pad=True)["actions"].description.names is None
    )
    with pytest.raises(DataError, match="described differently"):
        mix(named(first, "xy"), named(first, "yx"), pad=True)


def test_the_refusal_of_unlike_widths_points_to_padding(robots):
    with pytest.raises(DataError, match=r"widen the narrower with mix\(pad=True"):
        mix(*robots)


@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_a_padded_camera_stays_encoded(robots, tmp_path, codec):
    offlinekit.save(robots[1], both := tmp_path / "both.hdf5", image_codec=codec)
    offlinekit.save(mix(both, robot(3, 3, []), pad=True), padded := tmp_path / "padded.hdf5")
    frames = offlinekit.open(padded)["observations/wrist"]
    assert frames.encoding == codec and not frames[5:].any()
    assert (frames[:5] == offlinekit.open(both)["observations/wrist"][:]).all()


def test_windows_pad_and_normalize_each_source_by_its_chosen_steps(robots):
    options = {"observations": ["state", "wrist"], "where_step": "step < 4"}
    windows = Windows(
        robots, pad=True, per_source=True, normalize={"actions": "standard"}, **options
    )
    batch = windows[:]
    for number, raw in enumerate(robots):
        actions, rows = raw["actions"][:4], slice(4 * number, 4 * number + 4)
        expected = (actions - actions.mean(0)) / actions.std(0)
        padded = np.pad(expected, ((0, 0), (0, 4 - actions.shape[1])))
        np.testing.assert_allclose(batch["actions"][rows, 0], padded, atol=1e-5)
        commands = windows.normalizer.action(batch["actions"][rows, 0], source=number)
        np.testing.assert_allclose(commands, actions, atol=1e-5)
    assert (
        batch["infos"]["real"]["observations"]["wrist"].ravel().tolist() == [False] * 4 + [True] * 8
    )
    assert batch["observations"].keys() == {"state", "wrist"}


def test_windows_take_figures_without_the_padding(robots):
    scaled = {"actions": "standard"}
    expected = offlinekit.normalize(offlinekit.mix(*robots, pad=True), field=scaled)["actions"][:]
    windows = Windows(robots, pad=True, normalize=scaled)
    np.testing.assert_allclose(windows[:]["actions"][:, 0], expected, 1e-5, 1e-6)
