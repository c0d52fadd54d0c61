import pytest

import offlinekit
from offlinekit.formats.export import write_parts
from tests.support.data import counting, rows_of, write_hdf5


def summary(part):
    return part.number, part.count, part.first_episode, part.first_row, rows_of(part.dataset)


@pytest.mark.parametrize("jobs", [1, 2])
def test_parts_are_whole_episodes_in_order(tmp_path, jobs):
    dataset = offlinekit.open(write_hdf5(tmp_path / "in.hdf5", counting(8, [0, 4, 5, 7])))
    with offlinekit.workers(jobs):
        assert write_parts(dataset, summary, 3) == [
            (0, 3, 0, 0, [[0], [1, 2, 3, 4]]),
            (1, 3, 2, 5, [[5]]),
            (2, 3, 3, 6, [[6, 7]]),
        ]
