"""Reads a pickle without importing or calling anything that it names: see `stand_ins`."""

import io
import math
import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, ClassVar

import numpy as np

from offlinekit.core.errors import DataError
from offlinekit.core.types import Array, Shape
from offlinekit.storage.files import reading
from offlinekit.storage.numpy.stand_ins import Dtype, Instance, Opaque, fill_array, stand_in_for

# Protocols 2 to 5 state their number. Older ones start at once with a dict, a list or an object.
_FIRST_BYTES = (
    *(b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
    *(b"(dp", b"(lp", b"}q", b"]q", b"ccopy_reg\n"),
)
# The type of a tensor's values, by the class of its storage.
_STORAGES = {
    "Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Short": "<i2",
    "Char": "i1", "Byte": "u1", "Bool": "?",
}  # fmt: skip


def is_pickle(head: bytes) -> bool:
    return head.startswith(_FIRST_BYTES)


def load_pickle(stream: IO[bytes], where: str) -> Any:
    """Return what is pickled next in `stream`. Objects come as an `Instance` or as `Opaque`."""
    with reading(where):
        try:
            return _Unpickler(stream, where).load()
        except (EOFError, struct.error) as error:
            raise DataError(
                f"{where}: the file is cut short. Copy or download it again."
            ) from error


# This is the unpickler written in Python. The one in C cannot be stopped from setting an object's
# state, and one damaged byte makes it allocate many gigabytes. Either reads an array in one call.
class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes], where: str) -> None:
        super().__init__(stream, encoding="latin1")
        self.stream, self.where = stream, where

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: _storage(data, self.where)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _tensor
        return stand_in_for(f"{module}.{name}")

    def _set_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Dtype | Instance | Opaque):
            target.__setstate__(state)
            if isinstance(target, Instance) and target.class_name.endswith(".NumpyArrayWrapper"):
                self.stack[-1] = self._joblib_array(state)
        elif isinstance(target, np.ndarray):
            fill_array(target, state)
        elif not isinstance(target, dict):
            self.stack[-1] = Opaque(f"a subclass of {type(target).__name__}")

    def _joblib_array(self, wrapper: dict[str, Any]) -> Any:
        """joblib pickles a description of each array, and then writes its values as they are."""
        dtype, shape = wrapper["dtype"].dtype, wrapper["shape"]
        if dtype.hasobject:
            return _Unpickler(self.stream, self.where).load()
        if wrapper.get("numpy_array_alignment_bytes") is not None:
            self.stream.read(ord(self.stream.read(1)))
        size = math.prod(shape) * dtype.itemsize
        if len(data := self.stream.read(size)) < size:
            raise EOFError
        return np.frombuffer(data, dtype).reshape(shape, order=wrapper["order"])

    def _read_bytearray(self) -> None:
        # The standard way clears as much memory as is declared, before reading any.
        (size,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(size))

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _set_state,
        pickle.BYTEARRAY8[0]: _read_bytearray,
    }


class _StorageUnpickler(_Unpickler):
    def persistent_load(self, description: Any) -> Any:
        return description


def _storage(data: bytes, where: str) -> Array | Opaque:
    """Return the values behind a tensor in a plain pickle.

    They are in torch's old format: five pickles, the fourth of which names their type, and then
    their number in 8 bytes.
    """
    stream = io.BytesIO(data)
    name = [_StorageUnpickler(stream, where).load() for _ in range(5)][3][1].class_name
    dtype = _STORAGES.get(name.removeprefix("torch.").removesuffix("Storage"))
    return np.frombuffer(data, dtype, offset=stream.tell() + 8) if dtype else Opaque(name)


def _tensor(storage: Array | Opaque, offset: int, shape: Shape, strides: Shape, *_: object) -> Any:
    if isinstance(storage, Opaque):
        return storage
    if storage.dtype.hasobject:
        raise ValueError("a tensor's values are not numbers")
    size = storage.itemsize  # NumPy checks that the strides stay within the storage.
    return np.ndarray(shape, storage.dtype, storage, offset * size, [n * size for n in strides])
