import collections
import os
import pickle
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from offlinekit import DataError
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.numpy.files import container_of, open_arrays, open_tree

pytestmark = pytest.mark.peers


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "u1", "?"])
def test_tensors_in_a_plain_pickle(torch, tmp_path, dtype):
    grid = np.arange(12).reshape(3, 4).astype(dtype)
    tensor = torch.as_tensor(grid)
    saved = {"whole": tensor, "part": tensor.T[1:, ::2], "rows": [*tensor], "one": tensor[1, 1]}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved))
    arrays = open_arrays(tmp_path / "a.pkl")
    for name, values in zip(saved, (grid, grid.T[1:, ::2], grid, grid[1, 1]), strict=True):
        assert_array_equal(arrays[name], values, strict=True)


@pytest.mark.parametrize("compress", [0, ("gzip", 3), ("xz", 3)])
def test_what_joblib_saved(tmp_path, compress):
    grid = np.arange(12.0).reshape(3, 4)
    saved = {"a": grid, "transposed": grid.T, "boxed": np.array([{"b": 1}, {"b": 2}]), "c": 3}
    pytest.importorskip("joblib").dump(saved, tmp_path / "a.pkl", compress=compress)
    assert {k: v.tolist() for k, v in open_arrays(tmp_path / "a.pkl").items()} == {
        "a": grid.tolist(),
        "transposed": grid.T.tolist(),
        "boxed/b": [1, 2],
        "c": 3,
    }


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_and_numpy_arrays_come_as_arrays(torch, tmp_path, is_zip):
    grid = torch.arange(6).reshape(2, 3)
    saved = {
        "transposed": grid.T,
        "learnt": torch.nn.Parameter(grid.float()),
        "brain": grid.bfloat16(),
        "rows": collections.deque(grid.half()),
        "numpy": grid.numpy(),
        "boxed": np.array([{"a": np.float32(1)}, {"a": np.float32(2)}]),
    }
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    assert container_of(tmp_path / "a.pt") == "torch"
    values = np.arange(6).reshape(2, 3)
    expected = {
        "transposed": values.T,
        "learnt": values.astype("f4"),
        "brain": values.astype("f4"),
        "rows": values.astype("f2"),
        "numpy": values,
        "boxed/a": np.array([1, 2], "f4"),
    }
    arrays = open_arrays(tmp_path / "a.pt")
    assert arrays.keys() == expected.keys()
    for name, array in arrays.items():
        assert_array_equal(array, expected[name], strict=True)


def test_an_object_comes_as_its_attributes(torch, tmp_path):
    buffer = types.SimpleNamespace(rewards=torch.ones(2), device=torch.device("cpu"))
    torch.save(buffer, tmp_path / "a.pt")
    allowed = torch.serialization.get_safe_globals()
    np.testing.assert_equal(open_tree(InputFile(tmp_path / "a.pt")), {"rewards": [1, 1]})
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_is_run(torch, tmp_path, is_zip):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"obs": Call()}, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(DataError, match=r"a\.pt: torch cannot load it .*posix\.mkdir"):
        open_arrays(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["reacher-buffer.pth", "cartpole-old-format.pth"])
def test_real_files_give_what_torch_gives(torch, real, tmp_path, name):
    path = real / "torch" / name
    np.testing.assert_equal(
        open_tree(InputFile(path)),
        torch.utils._pytree.tree_map(np.asarray, torch.load(path, weights_only=True)),
    )
    (tmp_path / name).write_bytes(path.read_bytes()[:300_000])
    with pytest.raises(DataError, match=r"damaged|cut short"):
        open_tree(InputFile(tmp_path / name))
