import gc
import os
import pickle
import tempfile

import pytest

from offlinekit import DataError
from offlinekit.storage.scratch import ByteSpool, ScratchFile


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def read(scratch):
    scratch.read_into(memoryview(data := bytearray(scratch.size)), 0)
    return bytes(data)


def test_it_has_a_name_only_while_a_copy_may_need_one(folder):
    scratch = ScratchFile()
    assert [scratch.write(memoryview(part)) for part in (b"abc", b"de")] == [0, 3]
    assert os.listdir(folder) == []
    pickled = pickle.dumps(scratch)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600]
    assert read(pickle.loads(pickled)) == read(scratch) == b"abcde"
    del scratch
    gc.collect()
    assert os.listdir(folder) == []
    with pytest.raises(DataError, match="Save the dataset"):
        pickle.loads(pickled)


def test_files_in_a_spool_are_found_by_their_offsets(folder):
    spool = ByteSpool(folder)
    assert spool.append([b"ab", b"", b"c"]).tolist() == [0, 2, 2, 3]
    assert spool.append([b"de"]).tolist() == [3, 5]
    assert spool[1:].tobytes() == b"bcde"
