import bz2
import gzip
import lzma
import pickle
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from offlinekit import DataError, OfflinekitError
from offlinekit.fields.field import Field
from offlinekit.storage.numpy import files as members
from offlinekit.storage.numpy.files import container_of, open_arrays

CUBE = np.arange(60).reshape(5, 3, 4)
SAVERS = [np.savez, np.savez_compressed]


@pytest.fixture(autouse=True, params=["unpacked at once", "member by member"])
def each_way(request, monkeypatch):
    if request.param == "member by member":
        monkeypatch.setattr(members, "_TINY_BYTES", 0)


@pytest.fixture
def streamed(monkeypatch):
    """Treat every compressed member as a large one."""
    monkeypatch.setattr(members, "_SMALL_BYTES", 0)
    monkeypatch.setattr(members, "_TINY_BYTES", 0)
    monkeypatch.setattr(members, "_PIECE_BYTES", 1000)


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(
    "values",
    [CUBE, CUBE.astype(">f4"), CUBE.astype("f2"), CUBE > 9, np.asfortranarray(CUBE), CUBE[:, 0].T],
)
def test_rows_are_read_from_disk_as_numpy_reads_them(tmp_path, save, values):
    save(tmp_path / "a.npz", x=values)
    np.save(tmp_path / "x.npy", values)
    for name in ("a.npz", "x.npy"):
        field = pickle.loads(pickle.dumps(open_arrays(tmp_path / name)["x"]))
        assert isinstance(field, Field)
        assert field.dtype == values.dtype.newbyteorder("=")
        for rows in (slice(None), slice(1, 3), slice(2, 2), [3, 0, 3]):
            assert_array_equal(field[rows], values[rows])


@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_large_compressed_member_is_read_at_any_place(tmp_path, streamed, repeats):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 99, 30_000 // repeats).repeat(repeats).reshape(-1, 3)
    np.savez_compressed(tmp_path / "a.npz", x=values)
    field = open_arrays(tmp_path / "a.npz")["x"]
    spans = [*np.sort(rng.integers(0, 10_001, (40, 2))).tolist(), (0, 7), (7, 20), (20, 10_000)]
    with ThreadPoolExecutor(3) as pool:
        for (start, stop), rows in zip(
            spans, pool.map(lambda s: field.read(*s), spans), strict=True
        ):
            assert_array_equal(rows, values[start:stop])
    assert_array_equal(pickle.loads(pickle.dumps(field))[-5:], values[-5:])


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_flipped_byte_anywhere_in_a_member_is_caught_on_any_read(
    tmp_path, request, save, is_large
):
    if is_large:
        request.getfixturevalue("streamed")
    save(path := tmp_path / "a.npz", x=np.random.default_rng(0).random(9000))
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"a\.npz: x.*damaged"):
        open_arrays(path)["x"][:1]


@pytest.mark.warns("array-left-out")
def test_text_records_single_values_and_pickled_members(tmp_path, caplog):
    np.savez(
        tmp_path / "a.npz",
        words=np.array(["é", "bc"]),
        raw=np.array([b"x"]),
        count=3,
        nothing=np.empty((0, 2)),
        table=np.array([(1, [2, 3])], [("a", "i4"), ("b", "f4", 2)]),
        settings={"seed": 1, "..": {"x": [1, 2]}},
        infos=np.array([{"a": 1, "b": 0}, {"a": 2}]),
        waves=np.array([1j]),
        ragged=np.array([[1], [2, 3]], object),
        mixed=np.array([1, "a"], object),
    )
    assert {k: np.asarray(v).tolist() for k, v in open_arrays(tmp_path / "a.npz").items()} == {
        "words": ["é", "bc"],
        "raw": ["x"],
        "count": 3,
        "nothing": [],
        "table/a": [1],
        "table/b": [[2, 3]],
        "settings/seed": 1,
        "settings/%2E%2E/x": [1, 2],
        "infos/a": [1, 2],
    }
    for fault in ("infos/b: some rows", "waves: its type", "ragged: its rows", "mixed: it mixes"):
        assert f"left out {fault}" in caplog.text


@pytest.mark.warns("array-left-out")
def test_object_arrays_go_through_the_restricted_unpickler(tmp_path, caplog):
    np.save(tmp_path / "a.npy", np.array([Fraction(1)]))
    np.savez(tmp_path / "a.npz", infos=np.array([Fraction(1)]))
    for name in ("a.npy", "a.npz"):
        assert open_arrays(tmp_path / name) == {}
    assert caplog.text.count("it needs fractions.Fraction") == 2


@pytest.mark.filterwarnings("ignore:Custom dtypes", "ignore:Stored array in format 3.0")
def test_strings_of_any_length_and_records_with_any_names(tmp_path):
    records = np.array([(1, [2, 3])], [("速度", "i4"), ("é", "f4", 2)])
    words = np.array([["a", "größer"]], np.dtypes.StringDType())
    np.savez(tmp_path / "a.npz", table=records, words=words)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"table": records, "words": words}))
    for name in ("a.npz", "a.pkl"):
        assert {k: np.asarray(v).tolist() for k, v in open_arrays(tmp_path / name).items()} == {
            "table/速度": [1],
            "table/é": [[2, 3]],
            "words": [["a", "größer"]],
        }


def test_no_room_to_unpack_a_large_member_is_not_called_damage(tmp_path, streamed, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=CUBE)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(DataError, match=r"temporary file in .*missing.* Set TMPDIR"):
        open_arrays(tmp_path / "a.npz")["x"][:1]


def test_files_are_told_by_content(tmp_path):
    data = pickle.dumps({"x": [1, 2]})
    for content in (data, gzip.compress(data), bz2.compress(data), lzma.compress(data)):
        (path := tmp_path / "no ending").write_bytes(content)
        assert container_of(path) == "pickle"
        assert open_arrays(path)["x"].tolist() == [1, 2]
    path.write_bytes(gzip.compress(b"a,b\n1,2\n"))
    assert container_of(path) is None


def test_things_saved_one_after_another_are_not_lost_silently(tmp_path):
    for save in (np.save, lambda file, value: pickle.dump(value, file)):
        with open(tmp_path / "a", "wb") as file:
            save(file, CUBE)
            save(file, CUBE)
        with pytest.raises(DataError, match="more follows the first thing"):
            open_arrays(tmp_path / "a")


def test_a_header_that_declares_more_than_is_there(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DataError, match="cut short"):
        open_arrays(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("member", "advice"), [("notes.txt", "Unpack it"), ("[Content_Types].xml", "sheet as CSV")]
)
def test_a_zip_file_of_other_things(tmp_path, member, advice):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member, "text")
    with pytest.raises(DataError, match=advice):
        open_arrays(tmp_path / "a.zip")


@pytest.mark.parametrize("name", ["reacher-buffer.pth", "cartpole-old-format.pth"])
@pytest.mark.parametrize(
    ("torch", "message"),
    [
        (None, "reading it needs torch"),
        (SimpleNamespace(__version__="2.9.1+cpu"), r"torch 2\.9\.1\+cpu cannot .*torch>=2\.10"),
    ],
)
def test_a_torch_file_needs_a_safe_torch(real, monkeypatch, name, torch, message):
    monkeypatch.setitem(sys.modules, "torch", torch)
    with pytest.raises(OfflinekitError, match=f"{name} was saved by torch, and {message}"):
        open_arrays(real / "torch" / name)


@pytest.mark.warns("array-left-out")
def test_containers_that_hold_themselves(tmp_path, caplog):
    loop, rows = {}, []
    loop["again"] = loop
    rows += [rows, rows]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(loop))
    with pytest.raises(DataError, match="nested over 32 deep"):
        open_arrays(tmp_path / "a.pkl")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps({"x": rows}))
    assert open_arrays(tmp_path / "b.pkl") == {}
    assert "too deeply nested" in caplog.text


@pytest.mark.parametrize("repeat", [lambda x: [x] * 10, lambda x: [0, {"a": [x] * 10}]])
@pytest.mark.parametrize("name", ["a.pkl", "a.npz"])
def test_a_small_file_that_names_one_list_very_often_is_refused(tmp_path, repeat, name):
    boxed = np.empty((), object)
    boxed[()] = {"x": reduce(lambda rows, _: repeat(rows), range(9), [0.0])}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(boxed.item()))
    np.savez(tmp_path / "a.npz", x=boxed)
    with pytest.raises(DataError, match="repeats its lists so often"):
        open_arrays(tmp_path / name)
