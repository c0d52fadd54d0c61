"""Reads pickles and torch's files without importing or calling anything that they name.

Loading a pickle in the usual way imports the classes and functions that it names and calls them, so
it can run any code. Here each has a *stand-in*. The names of NumPy arrays and plain containers lead
to functions of ours, and every other name to a class that only stores what it is given. NumPy's own
loaders are not used either: they trust the state that they are handed, and can crash on it.

What `torch.save` wrote goes through torch's own restricted loader, with the same stand-ins.
"""

import io
import math
import pickle
import re
import struct
import zipfile
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import ModuleType
from typing import IO, Any, ClassVar

import numpy as np

from offlinekit.base.messages import DataError, OfflinekitError, import_extra
from offlinekit.base.types import Array, Shape
from offlinekit.storage import cache
from offlinekit.storage.inputs import InputFile, reading

_WAYS_TO_SAVE = {
    "torch": "Save the file with torch.save",
    "pandas": "Save the table with to_parquet or to_csv",
}
# Attributes of these kinds belong to the program that saved an object, and are never its data.
_MACHINERY = (
    *("numpy.random.", "random.", "gym.utils.seeding.", "gymnasium.utils.seeding."),
    *("torch.device", "pathlib.", "logging.", "cloudpickle."),
)


class Opaque:
    """A value that only its own library could rebuild, such as an enum or a DataFrame."""

    def __init__(self, class_name: str) -> None:
        self.class_name = class_name

    @property
    def fault(self) -> str:
        """Why it is not read and what to do, as the end of a sentence."""
        library = self.class_name.partition(".")[0]
        advice = _WAYS_TO_SAVE.get(library, "Save it as a NumPy array or as plain numbers")
        return f"it needs {self.class_name}, and no code that a pickle names is run. {advice}"

    def __call__(self, *arguments: object) -> "Opaque":
        return self

    def _ignore(self, *values: object) -> None:
        """A pickle goes on to fill in the object that it has made."""

    __setstate__ = __setitem__ = append = extend = _ignore


class _InertClass(type):
    class_name: str

    def __call__(cls, *arguments: object) -> Any:
        # What a call makes of its arguments is known only to the code that is not run.
        return Opaque(cls.class_name) if arguments else cls.__new__(cls)  # type: ignore[call-overload]


class Instance(dict[Any, Any], metaclass=_InertClass):
    """A pickled object, as the dict of its attributes.

    One whose class is derived from `list` or `deque` has its content under the key "items".
    """

    # With its module: "stable_baselines3.common.buffers.ReplayBuffer".
    class_name: ClassVar[str]
    # Objects may be members of a set, or keys.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *values: object, **keywords: object) -> Any:
        if cls.class_name.startswith("pandas."):
            return Opaque(cls.class_name)
        # A named tuple passes its fields here, and a subclass of int or str its one value.
        if values:
            return values if len(values) > 1 else values[0]
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        has_slots = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
        parts = state if has_slots else [state]
        for part in parts:
            if isinstance(part, dict):
                self.update({key: value for key, value in part.items() if _is_data(value)})
            elif part is not None:
                self["__state__"] = part

    def append(self, item: object) -> None:
        self.extend([item])

    def extend(self, items: Iterable[object]) -> None:
        self.setdefault("items", []).extend(items)

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_instance, (self.class_name,), None, None, iter(self.items())


def _empty_instance(class_name: str) -> Any:
    return _inert_class(class_name)()


@lru_cache(maxsize=1024)
def _inert_class(class_name: str) -> Any:
    return _InertClass("Instance", (Instance,), {"class_name": class_name})


def _is_data(value: object) -> bool:
    if isinstance(value, Opaque | Instance):
        return not value.class_name.startswith(_MACHINERY)
    return not (callable(value) or isinstance(value, Dtype))


class Dtype:
    """Stands for a dtype, so that a pickle never gets hold of a real one and changes it."""

    def __init__(self, code: object, align: object = False, copy: object = True) -> None:
        # The dtype of a record array names the class `numpy.record` in place of a code.
        self.dtype = np.dtype(code if isinstance(code, str) else "V")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order, subarray, names, fields, size = state[1:6]
        if names:
            formats = [fields[name][0].dtype for name in names]
            offsets = [fields[name][1] for name in names]
            layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
            self.dtype = np.dtype(layout)
        elif subarray:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        else:
            self.dtype = self.dtype.newbyteorder(byte_order)


def fill_array(array: Array, state: tuple[Any, ...]) -> None:
    """Give an empty array its pickled shape and values, once they are known to fit each other."""
    shape, stand_in, is_fortran, data = state[-4:]
    dtype, count = stand_in.dtype, math.prod(shape)
    if dtype.hasobject:
        fits = isinstance(data, list) and len(data) == count
    else:
        data = _as_bytes(data)
        fits = len(data) == count * dtype.itemsize
    if array.size or not fits:
        raise ValueError("an array's data does not fit its shape")
    np.ndarray.__setstate__(array, (1, shape, dtype, is_fortran, data))


def _from_buffer(
    data: bytes, stand_in: Dtype, shape: Shape, order: Any, axes: Shape | None = None
) -> Array:
    values = np.frombuffer(_as_bytes(data), stand_in.dtype)
    if axes:
        return values.reshape(shape).transpose(axes)
    return values.reshape(shape, order=order)


def _scalar(stand_in: Dtype, data: bytes = b"") -> Any:
    if stand_in.dtype.itemsize == 0:
        return ""
    return np.frombuffer(_as_bytes(data), stand_in.dtype)[0]


def _as_bytes(data: bytes | str = b"", encoding: str = "latin1") -> bytes:
    # Old protocols spell bytes as Latin-1 text.
    return data.encode("latin1") if isinstance(data, str) else b"" + data


def _old_object(kind: Any, base: object, content: Any) -> Any:
    """Make an object as protocols 0 and 1 ask: `content` is that of its built-in base class."""
    if content is not None and not isinstance(content, dict | list):
        return content
    made = kind()
    if isinstance(content, dict):
        for key, value in content.items():
            made[key] = value
    elif content:
        made.extend(content)
    return made


_REBUILT: dict[str, Callable[..., Any]] = {
    "numpy.dtype": Dtype,
    # Strings of any length are pickled as a list, just as an array of objects is.
    "numpy.core._internal._convert_to_stringdtype_kwargs": lambda *options: Dtype("O"),
    "numpy.core.multiarray._reconstruct": lambda kind, shape, code: np.empty(0),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": lambda items=(): dict(items),
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": lambda items=(), most=None: list(items),
    "copyreg._reconstructor": _old_object,
    "_codecs.encode": _as_bytes,
    "builtins.bytes": _as_bytes,
    "builtins.bytearray": _as_bytes,
    "builtins.set": lambda items=(): set(items),
    "builtins.frozenset": lambda items=(): frozenset(items),
    # Some versions of Python pickle an enum's member as an attribute of its class.
    "builtins.getattr": lambda owner, name: Opaque(getattr(owner, "class_name", "getattr")),
}
_OTHER_SPELLINGS = {"numpy._core": "numpy.core", "__builtin__": "builtins", "copy_reg": "copyreg"}


def stand_in_for(name: str) -> Callable[..., Any]:
    """Return what to call in place of a class or function, such as "collections.deque"."""
    for other, usual in _OTHER_SPELLINGS.items():
        name = name.replace(other, usual)
    return _REBUILT.get(name) or _inert_class(name[:200])


# Pickles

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
            padding = ord(self.stream.read(1))
            self.stream.read(padding)
        size = math.prod(shape) * dtype.itemsize
        data = self.stream.read(size)
        if len(data) < size:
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
    pickles = [_StorageUnpickler(stream, where).load() for _ in range(5)]
    name = pickles[3][1].class_name
    dtype = _STORAGES.get(name.removeprefix("torch.").removesuffix("Storage"))
    return np.frombuffer(data, dtype, offset=stream.tell() + 8) if dtype else Opaque(name)


def _tensor(storage: Array | Opaque, offset: int, shape: Shape, strides: Shape, *_: object) -> Any:
    if isinstance(storage, Opaque):
        return storage
    if storage.dtype.hasobject:
        raise ValueError("a tensor's values are not numbers")
    size = storage.itemsize  # NumPy checks that the strides stay within the storage.
    return np.ndarray(shape, storage.dtype, storage, offset * size, [n * size for n in strides])


# torch's files

# Before this version a crafted file could run code in spite of `weights_only` (CVE-2026-24747).
_SAFE_VERSION = (2, 10)
# Until torch 1.6 a file was a series of pickles, the first of them this number.
_OLD_FORMAT_MARK = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# Only a zip file can be asked which names it uses. The old format gets stand-ins for these.
_USUAL_NAMES = (
    *("numpy.ndarray", "numpy.dtype", "collections.deque", "collections.defaultdict"),
    *("numpy.core.multiarray._reconstruct", "numpy.core.multiarray.scalar", "builtins.list"),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
)

# torch keeps the names that it allows in a global.
_loading = cache.Lock()


def is_torch(head: bytes) -> bool:
    """Whether a file starts as torch's do: its zip archives have `data.pkl` first."""
    if head.startswith(b"PK\x03\x04"):
        return b"/data.pkl" in head
    return head.startswith(b"\x80") and _OLD_FORMAT_MARK in head[:32]


def load_torch(file: InputFile) -> Any:
    """Return what was saved, with a NumPy array for each tensor and an `Instance` per object."""
    torch = _safe_torch(file.name)
    with _loading, open(file.path, "rb") as stream:
        names = _USUAL_NAMES
        if zipfile.is_zipfile(file.path):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file.path)
        stand_ins = [(_torch_stand_in(name), name) for name in names]
        allowed = [Opaque, _PickledArray, *stand_ins]
        try:
            with torch.serialization.safe_globals(allowed):
                saved = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # The rest of torch's message is advice to turn its restrictions off.
            cause = re.search(r"GLOBAL \S+|Unsupported operand \d+|Can only [^\n]+", str(error))
            detail = f" ({cause[0][:100]})" if cause else ""
            raise DataError(
                f"{file.name}: torch cannot load it without running code from it{detail}. "
                "Save a dict of tensors, with torch.save and its default pickle protocol."
            ) from error
    return _without_tensors(saved, torch, {})


def _safe_torch(where: str) -> ModuleType:
    torch = import_extra("torch", "torch", f"{where} was saved by torch, and reading it")
    major, minor, *_ = re.findall(r"\d+", torch.__version__)
    if (int(major), int(minor)) < _SAFE_VERSION:
        raise OfflinekitError(
            f"{where} was saved by torch, and torch {torch.__version__} cannot load a file without "
            'the risk of running code from it. Install a newer one: pip install "torch>=2.10"'
        )
    return torch


class _PickledArray(np.ndarray[Any, Any]):
    """An array that checks the state that torch's loader hands it."""

    def __setstate__(self, state: Any) -> None:
        fill_array(self, state)


def _torch_stand_in(name: str) -> Any:
    if name.endswith(".multiarray._reconstruct"):
        return lambda kind, shape, code: _PickledArray(0)
    return stand_in_for(name)


def _without_tensors(value: Any, torch: Any, done: dict[int, Any]) -> Any:
    """`done` has each container's copy by its id, as one may be named often or hold itself."""
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16 or float8, and float32 holds their values exactly.
        if value.is_floating_point() and value.dtype not in (torch.half, torch.double):
            value = value.float()
        return value.to_dense().numpy(force=True)
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, np.ndarray):
        done[id(value)] = copy = np.array(value)
        if value.dtype.kind == "O":
            for index, item in np.ndenumerate(value):
                copy[index] = _without_tensors(item, torch, done)
    elif isinstance(value, dict):
        done[id(value)] = members = type(value)()
        for key, member in value.items():
            if not isinstance(member, torch.device | torch.dtype):
                members[key] = _without_tensors(member, torch, done)
    elif isinstance(value, list | tuple):
        items = [_without_tensors(item, torch, done) for item in value]
        done[id(value)] = items if isinstance(value, list) else tuple(items)
    return done.get(id(value), value)
