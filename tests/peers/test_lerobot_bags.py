"""LeRobot loads the folder that the tutorial makes of bags, with each frame beside its joints."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.peers

TUTORIAL = Path(__file__).parents[2] / "docs/tutorials/bags.md"


def test_it_loads_what_the_tutorials_pipe_writes(tmp_path, monkeypatch):
    if version("lerobot").startswith("0.3."):
        pytest.skip("The tutorial writes LeRobot's format 3.")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    from tests.support.demonstrations import TASK, joints_at, number_of, record

    record(tmp_path / "bags")
    (pipe,) = re.findall(r"```sh\n(offlinekit select.*?)```", TUTORIAL.read_text(), re.S)
    pipe = pipe.replace("offlinekit ", f"{sys.executable} -m offlinekit ")
    subprocess.run(["bash", "-o", "pipefail", "-c", pipe], cwd=tmp_path, check=True)

    theirs = LeRobotDataset("local/cups", root=tmp_path / "cups", video_backend="pyav")
    assert (theirs.num_episodes, theirs.fps) == (4, 10)
    assert theirs.features["observation.state"]["names"] == ["shoulder", "elbow", "wrist"]
    # Of each bag's 50 frames, the arm moves in about 30.
    assert 4 * 30 <= len(theirs) <= 4 * 33
    for index in range(0, len(theirs), 7):
        item = theirs[index]
        frame = number_of(item["observation.images.wrist"][0, 24])
        seconds, number = frame / 10, item["episode_index"].item()
        assert_allclose(item["observation.state"], joints_at(seconds, number), atol=1e-6)
        assert_allclose(item["action"], joints_at(seconds + 0.12, number), atol=1e-6)
        assert item["task"] == TASK
