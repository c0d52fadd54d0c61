"""Reads what `torch.save` wrote, through torch's own restricted loader."""

import pickle
import re
import zipfile
from types import ModuleType
from typing import Any

import numpy as np

from offlinekit.core.errors import DataError, OfflinekitError, import_extra
from offlinekit.storage import cache
from offlinekit.storage.files import InputFile
from offlinekit.storage.numpy.stand_ins import Opaque, fill_array, stand_in_for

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
    is_archive = head.startswith(b"PK\x03\x04") and b"/data.pkl" in head
    return is_archive or (head.startswith(b"\x80") and _OLD_FORMAT_MARK in head[:32])


def load_torch(file: InputFile) -> Any:
    """Return what was saved, with a NumPy array for each tensor and an `Instance` per object."""
    torch = _safe_torch(file.name)
    with _loading, open(file.path, "rb") as stream:
        names = _USUAL_NAMES
        if zipfile.is_zipfile(file.path):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file.path)
        allowed = [Opaque, _PickledArray, *((_stand_in(name), name) for name in names)]
        try:
            with torch.serialization.safe_globals(allowed):
                saved = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # The rest of torch's message is advice to turn its restrictions off.
            cause = re.search(r"GLOBAL \S+|Unsupported operand \d+|Can only [^\n]+", str(error))
            raise DataError(
                f"{file.name}: torch cannot load it without running code from it"
                f"{f' ({cause[0][:100]})' if cause else ''}. Save a dict of tensors, with "
                "torch.save and its default pickle protocol."
            ) from error
    return _without_tensors(saved, torch, {})


def _safe_torch(where: str) -> ModuleType:
    torch = import_extra("torch", "torch", f"{where} was saved by torch, and reading it")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_VERSION:
        raise OfflinekitError(
            f"{where} was saved by torch, and torch {torch.__version__} cannot load a file without "
            'the risk of running code from it. Install a newer one: pip install "torch>=2.10"'
        )
    return torch


class _PickledArray(np.ndarray[Any, Any]):
    """An array that checks the state that torch's loader hands it."""

    def __setstate__(self, state: Any) -> None:
        fill_array(self, state)


def _stand_in(name: str) -> Any:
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
