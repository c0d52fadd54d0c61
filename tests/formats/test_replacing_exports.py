"""An export replaces an earlier one, and never a file that someone else wrote."""

import pytest

import offlinekit
from tests.support.saving import walks


def export(folder, to, episodes):
    offlinekit.export(offlinekit.from_episodes(walks([5] * episodes), fps=10), folder, to=to)


@pytest.mark.parametrize("to", ["lerobot", "lerobot-v2", "aloha", "zarr", "rlds"])
def test_an_earlier_export_is_replaced_and_git_is_kept(tmp_path, to):
    export(tmp_path / "out", to, 3)
    (tmp_path / "out/.git").mkdir()
    (tmp_path / "out/.git/HEAD").write_text("main")
    export(tmp_path / "out", to, 2)
    assert offlinekit.open(tmp_path / "out").episodes == 2
    assert (tmp_path / "out/.git/HEAD").read_text() == "main"


@pytest.mark.parametrize(
    ("to", "added"),
    [
        ("lerobot", "meta/relative_stats.json"),
        ("lerobot-v2", "data/mine.parquet"),
        ("aloha", "episode_3.hdf5"),
    ],
)
def test_a_file_that_was_added_is_kept(tmp_path, to, added):
    export(tmp_path / "out", to, 3)
    (tmp_path / "out" / added).write_text("mine")
    with pytest.raises(offlinekit.OfflinekitError, match="earlier"):
        export(tmp_path / "out", to, 2)
    assert (tmp_path / "out" / added).read_text() == "mine"


@pytest.mark.parametrize(("to", "mark"), [("lerobot", "meta/offlinekit.json"), ("zarr", ".zattrs")])
def test_a_recording_is_kept(tmp_path, to, mark):
    export(tmp_path / "out", to, 3)
    (tmp_path / "out" / mark).unlink()
    with pytest.raises(offlinekit.OfflinekitError, match="earlier"):
        export(tmp_path / "out", to, 2)
    assert offlinekit.open(tmp_path / "out").episodes == 3
