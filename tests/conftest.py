import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import offlinekit
from offlinekit.base.messages import log
from offlinekit.cli.main import cli
from tests.support.data import counting, write_hdf5

pytest.register_assert_rewrite("tests.support.rules")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_caches(tmp_path_factory, monkeypatch):
    """No test reads or fills the user's own dataset caches."""
    root = tmp_path_factory.mktemp("caches")
    monkeypatch.setenv("D4RL_DATASET_DIR", str(root / "d4rl"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root / "minari"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # Nor does any look for cloud credentials.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("D4RL_SUPPRESS_IMPORT_ERROR", "1")


@pytest.fixture(autouse=True)
def only_expected_warnings(request):
    """A test fails on any warning that it does not name, as in `@pytest.mark.warns("name")`."""
    expected = {name for mark in request.node.iter_markers("warns") for name in mark.args}
    unexpected = []

    def notice(record):
        concern = getattr(record, "concern", None)
        if concern and concern not in expected:
            unexpected.append(f"{concern}: {record.getMessage()}")
        return True

    log.addFilter(notice)
    yield
    log.removeFilter(notice)
    assert not unexpected, "warnings that the test did not expect"


@pytest.fixture(scope="session")
def real():
    """The folder of files that other people recorded."""
    folder = os.environ.get("OFFLINEKIT_REAL_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("OFFLINEKIT_REAL_DATA does not name the folder of real recordings")
    return Path(folder).resolve()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command in the test's folder, and assert its exit status."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0, input=None):
        result = CliRunner().invoke(cli, [str(a) for a in arguments], input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Unexpected" not in result.stderr
        return result

    return invoke


@pytest.fixture
def flat(tmp_path):
    """Write arrays to a new HDF5 file, and return its path."""
    numbers = itertools.count()
    return lambda arrays, **options: write_hdf5(
        tmp_path / f"in{next(numbers)}.hdf5", arrays, **options
    )


@pytest.fixture
def episodes(flat):
    """Open episodes of these lengths, whose observation, action and reward are the row's number.

    The final observation of each is its last plus 0.5. `terminated` lists those that end in a
    terminal; other keywords add or replace arrays.
    """

    def make(lengths, terminated=(), **arrays):
        last = np.cumsum(lengths) - 1
        ends = last[list(terminated)]
        steps = counting(sum(lengths), ends, np.setdiff1d(last, ends))
        if "observations" not in arrays:
            steps["next_observations"] = steps["observations"] + 1
            steps["next_observations"][last] -= 0.5
        given = {
            name: np.asarray(values)
            for name, values in (steps | arrays).items()
            if values is not None
        }
        return offlinekit.open(flat(given))

    return make
