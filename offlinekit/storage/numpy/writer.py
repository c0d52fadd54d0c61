"""Writes fields as `.npz`, a block at a time. The same arrays always give the same bytes."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from offlinekit.core.fields import Field
from offlinekit.core.types import Array
from offlinekit.storage import runner
from offlinekit.storage.digests import raw_bytes


def write_npz(path: Path, arrays: Mapping[str, Field | Array], *, compress: bool = False) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")  # Dated 1980, not now.
            entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for block in _blocks(array, name):
                    member.write(raw_bytes(block))


def _blocks(array: Field | Array, name: str) -> Iterable[Array]:
    if isinstance(array, Field):
        return runner.in_threads(lambda span: array.read(*span), array.spans(), f"Writing {name}")
    return [array]
