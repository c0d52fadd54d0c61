"""Reads a pickle without importing or calling anything that it names: see `stand_ins`."""

import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, ClassVar

import numpy as np

from offlinekit.core.errors import DataError
from offlinekit.storage.files import reading
from offlinekit.storage.numpy.stand_ins import Dtype, Instance, Opaque, fill_array, stand_in_for

# Protocols 2 to 5 state their number. Older ones start at once with a dict, a list or an object.
_FIRST_BYTES = (
    *(b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
    *(b"(dp", b"(lp", b"}q", b"]q", b"ccopy_reg\n"),
)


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
        self.where = where

    def find_class(self, module: str, name: str) -> Any:
        if module.endswith("joblib.numpy_pickle"):
            raise DataError(
                f"{self.where}: joblib saved this, in a format of its own. "
                "Load it with joblib, and save it with pickle.dump."
            )
        return stand_in_for(f"{module}.{name}")

    def _set_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Dtype | Instance | Opaque):
            target.__setstate__(state)
        elif isinstance(target, np.ndarray):
            fill_array(target, state)
        elif not isinstance(target, dict):
            self.stack[-1] = Opaque(f"a subclass of {type(target).__name__}")

    def _read_bytearray(self) -> None:
        # The standard way clears as much memory as is declared, before reading any.
        (size,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(size))

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _set_state,
        pickle.BYTEARRAY8[0]: _read_bytearray,
    }
