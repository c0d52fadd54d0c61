"""Reads pickles of NumPy arrays and plain containers, and refuses all else by name.

Nothing that a pickle names is imported or called: each admitted name leads to a function here.
NumPy's own loaders are not among them, as they trust the state they are given and can crash on it.
"""

import math
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

import numpy as np

from offlinekit.core.errors import DataError
from offlinekit.core.types import Array, Shape
from offlinekit.storage.files import reading


def is_pickle(head: bytes) -> bool:
    """Whether a file starts as a pickle does: with a protocol, or an old one's list or dict."""
    if head[:1] == b"\x80":
        return head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    return head.startswith((b"(dp", b"(lp", b"}q", b"]q"))


def load_pickle(stream: IO[bytes], where: str) -> Any:
    """Return what is pickled next in `stream`. Subclasses of dict and list come as plain ones."""
    with reading(where):
        try:
            return _Unpickler(stream, where).load()
        except (EOFError, struct.error) as error:
            raise DataError(
                f"{where}: the file is cut short. Copy or download it again."
            ) from error


class _Dtype:
    """Stands for a dtype, so that a pickle never gets hold of a real one."""

    def __init__(self, code: str, align: object = False, copy: object = True) -> None:
        self.dtype = np.dtype(str(code))

    def fill(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _fill_array(array: Array, state: tuple[Any, ...]) -> None:
    shape, stand_in, fortran, data = state[-4:]
    dtype = stand_in.dtype
    if dtype.kind == "O":
        whole = isinstance(data, list) and len(data) == math.prod(shape)
    else:
        data = _as_bytes(data)
        whole = not dtype.hasobject and len(data) == math.prod(shape) * dtype.itemsize
    if not whole:
        raise ValueError("an array's data does not fit its shape")
    array.__setstate__((1, shape, dtype, fortran, data))


def _from_buffer(
    data: bytes, stand_in: _Dtype, shape: Shape, order: Any, axes: Shape | None = None
) -> Array:
    values = np.frombuffer(_as_bytes(data), stand_in.dtype)
    return values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=order)


def _scalar(stand_in: _Dtype, data: bytes = b"") -> Any:
    if stand_in.dtype.itemsize == 0:
        return ""
    return np.frombuffer(_as_bytes(data), stand_in.dtype)[0]


def _as_bytes(data: bytes | str = b"", encoding: str = "latin1") -> bytes:
    # Old protocols spell bytes as Latin-1 text.
    return data.encode("latin1") if isinstance(data, str) else b"" + data


def _as_list(items: Iterable[Any] = (), most: int | None = None) -> list[Any]:
    return list(items)


def _only_named(*arguments: object) -> None:
    raise ValueError("it calls a type that may only be named")


_ADMITTED: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _only_named,
    "numpy.core.multiarray._reconstruct": lambda kind, shape, code: np.empty(0),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": lambda items=(): dict(items),
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": _as_list,
    "_codecs.encode": _as_bytes,
    "builtins.bytes": _as_bytes,
    "builtins.bytearray": _as_bytes,
    "builtins.set": lambda items=(): set(items),
    "builtins.frozenset": lambda items=(): frozenset(items),
    # A defaultdict names its factory.
    **dict.fromkeys((f"builtins.{n}" for n in ("list", "dict", "int", "float")), _only_named),
}


# The unpickler written in C cannot be stopped from setting an object's state, and one damaged
# byte makes it allocate a memo of many gigabytes. Arrays are read in one call by either.
class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes], where: str) -> None:
        super().__init__(stream, encoding="latin1")
        self.where = where

    def find_class(self, module: str, name: str) -> Any:
        current = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if admitted := _ADMITTED.get(f"{current}.{name}"):
            return admitted
        raise DataError(
            f"{self.where}: the pickle holds {module[:100]}.{name[:100]}, and loading that could "
            "run any code. Only NumPy arrays, dicts, lists, numbers and text are read: save the "
            "data again as those."
        )

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _Dtype):
            target.fill(state)
        elif isinstance(target, np.ndarray) and target.size == 0:
            _fill_array(target, state)
        else:
            raise ValueError(f"it sets the state of a {type(target).__name__}")

    def _bytearray(self) -> None:
        # The standard way clears as much memory as is declared, before reading any.
        (size,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(size))

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
    }
