import itertools
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from offlinekit.cli.main import cli
from tests.support.data import write_hdf5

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
    monkeypatch.setenv("D4RL_SUPPRESS_IMPORT_ERROR", "1")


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
