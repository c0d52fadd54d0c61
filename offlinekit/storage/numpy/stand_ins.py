"""What takes the place of each class and function that a pickle names.

Loading a pickle in the usual way imports those names and calls them, so it can run any code. Here
the names of NumPy arrays and plain containers lead to functions of ours, and every other name to a
class that only stores what it is given. NumPy's own loaders are not used either: they trust the
state that they are handed, and can crash on it.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from offlinekit.core.types import Array, Shape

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
        for part in state if has_slots else [state]:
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
    return values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=order)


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
