import collections
import enum
import io
import os
import pickle
import random
import sys
import types
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from offlinekit import DataError
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.numpy.files import open_arrays, open_tree
from offlinekit.storage.numpy.pickles import is_pickle, load_pickle
from offlinekit.storage.numpy.trees import flatten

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
def test_records_come_back_as_pickle_gives_them(protocol):
    plain = np.array([(1, [2, 3], (4,))], [("a", ">i2"), ("b", "f4", 2), ("c", [("d", "u1")])])
    boxed = np.array([(1, "x")], [("a", "i8"), ("b", object)])
    data = pickle.dumps([plain, plain.view(np.recarray), boxed], protocol)
    for loaded, expected in zip(load(data), pickle.loads(data), strict=True):
        assert loaded.dtype.names == expected.dtype.names
        for name in expected.dtype.names:
            assert_array_equal(loaded[name], expected[name])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_call_is_never_made_and_is_named_where_its_result_is_wanted(tmp_path, protocol):
    call = Calls(os.mkdir, (str(tmp_path / "made"),))
    arrays, faults = flatten(load(pickle.dumps({"obs": call, "x": [call]}, protocol)), "demo.pkl")
    assert (arrays, set(faults)) == ({}, {"obs", "x"})
    assert all(fault.startswith("it needs posix.mkdir") for fault in faults.values())
    assert not (tmp_path / "made").exists()


def test_no_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "my_buffers.py").write_text("class Buffer: pass")
    monkeypatch.syspath_prepend(tmp_path)
    loaded = load(b"\x80\x02cmy_buffers\nBuffer\n)\x81}X\x01\x00\x00\x00aK\x07sb.")
    assert (loaded, loaded.class_name) == ({"a": 7}, "my_buffers.Buffer")
    assert "my_buffers" not in sys.modules


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclass(slots=True)
class Slotted:
    reward: float


class Listed(list):
    pass


class Keyed(dict):
    pass


class Move(enum.Enum):
    LEFT = 0


Step = collections.namedtuple("Step", "state action")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_objects_come_as_dicts_of_their_attributes(protocol):
    saved = Plain(
        inner=types.SimpleNamespace(size=3),
        steps=[Step(1, 2)],
        listed=Listed([4, 5]),
        keyed=Keyed(a=6),
        rng=np.random.default_rng(0),
        kind=np.dtype("f4"),
        function=os.mkdir,
    )
    data = pickle.dumps(saved, protocol)
    assert is_pickle(data)
    loaded = pickle.loads(pickle.dumps(load(data)))
    assert loaded.class_name.endswith("test_pickles.Plain")
    assert loaded == {
        "inner": {"size": 3},
        "steps": [(1, 2)],
        "listed": {"items": [4, 5]},
        "keyed": {"a": 6},
    }


def test_objects_with_slots_enums_and_a_link_to_their_owner():
    saved = Plain(steps=[Slotted(0.5), Slotted(1.5)], moves=[Move.LEFT])
    saved.child = Plain(owner=saved, size=2)
    arrays, faults = flatten(load(pickle.dumps(saved)), "demo.pkl")
    assert {k: v.tolist() for k, v in arrays.items()} == {
        "steps/reward": [0.5, 1.5],
        "child/size": 2,
    }
    assert list(faults) == ["moves"]
    assert "test_pickles.Move" in faults["moves"]


def test_a_file_that_only_its_own_library_reads(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x02cpandas.core.frame\nDataFrame\n)\x81}b.")
    with pytest.raises(DataError, match=r"a\.pkl.*to_parquet"):
        open_arrays(tmp_path / "a.pkl")


def test_buffers_and_trajectories_that_other_libraries_saved(real):
    first, *others = open_tree(InputFile(real / "pickles/imitation-pendulum.pkl"))
    assert first.class_name == "imitation.data.types.TrajectoryWithRew"
    assert (len(others), first["obs"].shape, first["acts"].shape) == (55, (201, 3), (200, 1))
    buffer = open_tree(InputFile(real / "pickles/tianshou-pendulum.pkl"))["_meta"]
    assert (buffer["obs"].shape, buffer["done"].sum()) == ((20_000, 3), 100)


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
