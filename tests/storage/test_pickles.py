import collections
import io
import os
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from offlinekit import DataError
from offlinekit.storage.numpy.pickles import is_pickle, load_pickle

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
CUBE = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    "float16": CUBE.astype("f2"),
    "big-endian": CUBE.astype(">i4"),
    "fortran": np.asfortranarray(CUBE),
    "permuted": CUBE.transpose(1, 0, 2),
    "strided": CUBE[:, ::2],
    "bool": CUBE > 5,
    "text": np.array(["a", "über"]),
    "objects": np.array([{"a": 1}, None, "b"], object),
    "empty": np.empty((0, 3)),
    "single": np.array(2.5),
}


def load(data):
    return load_pickle(io.BytesIO(data), "demo.pkl")


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_arrays_come_back_as_pickle_gives_them(protocol):
    data = pickle.dumps(ARRAYS, protocol)
    assert is_pickle(data)
    loaded = load(data)
    for name, expected in pickle.loads(data).items():
        assert_array_equal(loaded[name], expected, strict=True, err_msg=name)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_containers_and_scalars(protocol):
    saved = [
        collections.OrderedDict(a=np.float32(0.5)),
        collections.defaultdict(list, b=[np.bool_(True), np.str_(""), np.str_("x")]),
        collections.deque([1, 2], 5),
        ({3}, frozenset([4]), b"\xff", b"", bytearray(b"z"), None),
    ]
    loaded = load(pickle.dumps(saved, protocol))
    assert loaded == [{"a": 0.5}, {"b": [True, "", "x"]}, [1, 2], saved[3]]
    assert loaded[0]["a"].dtype == np.float32


def test_a_pickle_from_python_2_and_numpy_1():
    data = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfftb."
    )
    assert_array_equal(load(data), np.array([7, 255], np.uint8), strict=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_anything_else_is_refused_by_name_and_never_run(tmp_path, protocol):
    data = pickle.dumps({"obs": Calls(os.mkdir, (str(tmp_path / "made"),))}, protocol)
    with pytest.raises(DataError, match=r"demo\.pkl: the pickle holds posix\.mkdir"):
        load(data)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("value", [np.load, getattr, np.ma.masked_array([1]), range(3)])
def test_other_parts_of_numpy_and_builtins_are_refused(value):
    with pytest.raises(DataError, match="the pickle holds"):
        load(pickle.dumps(value))


@pytest.mark.parametrize(
    ("shape", "dtype", "data"),
    [((9,), object, [1]), ((1,), object, b"12345678"), ((1 << 40,), "f4", b"1234")],
)
def test_data_that_does_not_fit_its_array_never_reaches_numpy(shape, dtype, data):
    build, arguments, _ = np.empty(0).__reduce__()
    with pytest.raises(DataError, match="does not fit its shape"):
        load(pickle.dumps(Calls(build, arguments, (1, shape, np.dtype(dtype), False, data))))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_damage_gives_a_message_or_a_value(protocol):
    data, rng = pickle.dumps(ARRAYS, protocol), random.Random(protocol)
    for size in range(0, len(data), 7):
        with pytest.raises(DataError, match=r"^demo\.pkl: "):
            load(data[:size])
    refused = 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            load(bytes(damaged))
        except DataError:
            refused += 1
    assert refused > 50
