import json
import os
from pathlib import Path

import offlinekit
from tests.support.data import rollouts


def test_ids_by_part_or_glob(run):
    listed = json.loads(run("list", "Kitchen", "--json").stdout)
    assert listed == [
        {"id": f"kitchen-{name}-v0", "format": "d4rl", "path": None}
        for name in ("complete", "mixed", "partial")
    ]
    assert len(run("list", "antmaze-*-v2").stdout.splitlines()) == 1 + 6


def test_what_is_local_of_d4rl_and_minari(run, flat):
    assert "There is no local dataset" in run("list", "--local").stderr
    cache, root = (Path(os.environ[name]) for name in ("D4RL_DATASET_DIR", "MINARI_DATASETS_PATH"))
    cache.mkdir()
    offlinekit.export(path := flat(rollouts([3])), root / "mine/walk-v0", to="minari")
    path.rename(cache / "hopper_mixed.hdf5")
    assert offlinekit.list_datasets(local=True) == [
        {"id": "hopper-medium-replay-v0", "format": "d4rl", "path": f"{cache}/hopper_mixed.hdf5"},
        {"id": "mine/walk-v0", "format": "minari", "path": f"{root}/mine/walk-v0"},
    ]
    assert f"{cache}/hopper_mixed.hdf5" in run("list").stdout
