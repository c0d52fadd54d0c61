from dataclasses import replace

import pytest

import offlinekit
from offlinekit import DataError
from offlinekit.training import normalized_score


def scored(path, low, high):
    dataset = offlinekit.open(path)
    source = replace(dataset.manifest.sources[0], ref_min_score=low, ref_max_score=high)
    return replace(dataset, manifest=replace(dataset.manifest, sources=(source,)))


def test_the_references_score_0_and_100_whatever_was_done_to_the_rewards(make, tmp_path):
    mixture = offlinekit.mix(make([2]), scored(make([2]), -20.0, 180.0))
    offlinekit.save(
        offlinekit.normalize(mixture, field={"rewards": "standard"}), tmp_path / "s.hdf5"
    )
    assert normalized_score(tmp_path / "s.hdf5", [-20, 180, 280]).tolist() == [0, 100, 150]
    assert normalized_score(tmp_path / "s.hdf5", 80) == 50.0


def test_absent_or_conflicting_references_are_refused(make):
    path = make([2])
    with pytest.raises(DataError, match="records no reference scores"):
        normalized_score(path, 1.0)
    with pytest.raises(DataError, match="different reference scores"):
        normalized_score(offlinekit.mix(scored(path, 0.0, 1.0), scored(path, 0.0, 2.0)), 1.0)
