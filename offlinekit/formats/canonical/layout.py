"""Where each part of a dataset lies in a canonical file.

Most fields are one array. Encoded frames and thin fields are a group of arrays: a `FieldGroup`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, IndexArray, Shape
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.dtypes import held_dtype
from offlinekit.fields.field import ArrayField, Field, dtype_name
from offlinekit.storage.hdf5.tree import Group, Leaf
from offlinekit.storage.inputs import digest_of_lines

FORMAT = "offlinekit"

LENGTH = "episodes/length"
# The groups that hold the other arrays.
COLUMNS = "episodes/"
FINAL = "episodes/final/"
HAS_FINAL = "episodes/has_final/"
MISSING = "episodes/missing/"
EPISODE_MASKS = "masks/episodes/"
STEP_MASKS = "masks/steps/"
METADATA = "metadata/"
# Beside a larger array, the digests of its blocks of rows or of its gzip chunks: see `digests`.
DIGESTS = "digests"
BLOCK_DIGESTS = "digests/blocks/"
CHUNK_DIGESTS = "digests/chunks/"

# HDF5 takes more than this for each array or group.
_LEAST_OBJECT_BYTES = 64


def broken(where: str, fault: str) -> DataError:
    return DataError(
        f"{where}: not a valid canonical file: {fault}. Make it again from its source."
    )


def is_canonical(root: Group) -> bool:
    """Whether a file says that it is ours. One attribute is enough, should another be damaged."""
    attrs = root.attrs(lambda name: name in ("format", "manifest_digest"))
    if str(attrs.get("format")) == FORMAT:
        return True
    return "manifest_digest" in attrs and "episodes" in root


def leaves_of(root: Group) -> dict[str, Leaf]:
    """Return a file's arrays, but for the tables of digests.

    A mixture has the metadata of all its sources, so it may have more arrays than any input can.
    """
    most = max(limits.MAX_FIELDS, root.file.size // _LEAST_OBJECT_BYTES)
    return root.leaves(lambda path: path == DIGESTS, most)


def bulk_arrays(dataset: Dataset) -> dict[str, Field]:
    """Return, by path in the file, the arrays that may be encoded or thin."""
    finals = {FINAL + path: final.values for path, final in dataset.finals.items()}
    return {**dataset.fields, **finals}


def with_finals(dataset: Dataset, path: str) -> dict[str, Field]:
    """Return, by path in the file, one field and then its final values, if it has any."""
    arrays = {path: dataset[path]}
    if path in dataset.finals:
        arrays[FINAL + path] = dataset.finals[path].values
    return arrays


def side_arrays(dataset: Dataset) -> dict[str, Field]:
    """Return, by path in the file, every array but the per-step fields and the metadata."""
    in_memory = {
        LENGTH: dataset.lengths,
        **{COLUMNS + name: values for name, values in dataset.columns.items()},
        **{HAS_FINAL + path: final.known for path, final in dataset.finals.items()},
        **{MISSING + name: flags for name, flags in dataset.missing.items() if flags.any()},
        **{EPISODE_MASKS + name: mask for name, mask in dataset.episode_masks.items()},
    }
    arrays = {
        **{path: ArrayField(values) for path, values in in_memory.items()},
        **{FINAL + path: final.values for path, final in dataset.finals.items()},
        **{STEP_MASKS + name: mask for name, mask in dataset.step_masks.items()},
    }
    return dict(sorted(arrays.items()))


THIN = "thin"


@dataclass(frozen=True)
class FieldGroup:
    """What such a group says of the array that it stands for, and its members by name.

    Attributes:
        encoding: A codec, or `thin`.
        held_encoding: Of a thin field, the codec in which its holders have all its rows, if any.
    """

    encoding: str
    shape: Shape
    dtype: np.dtype[Any]
    members: Mapping[str, Field]
    held_encoding: str | None = None

    def attributes(self) -> dict[str, Any]:
        attributes = {
            "encoding": self.encoding,
            "shape": np.array(self.shape, np.int64),
            "dtype": dtype_name(self.dtype),
        }
        if self.held_encoding:
            attributes["held_encoding"] = self.held_encoding
        return attributes

    def digest(self, path: str, digests: Mapping[str, str]) -> str:
        """Return the digest of the field at `path`, given those of the file's arrays by path."""
        header = " ".join([self.encoding, dtype_name(self.dtype), *map(str, self.shape)])
        members = (f"{name} {digests.get(f'{path}/{name}')}" for name in sorted(self.members))
        return digest_of_lines([header, *members])

    @classmethod
    def read(cls, group: Group) -> Self:
        attrs = group.attrs()
        try:
            name, shape = str(attrs["dtype"]), tuple(map(int, attrs["shape"]))
            dtype = TEXT if name == "text" else held_dtype(np.dtype(name))
            if dtype is None or min(shape) < 0 or shape[0] > limits.MAX_STEPS:
                raise ValueError
            held = str(attrs["held_encoding"]) if "held_encoding" in attrs else None
            stored = cls(str(attrs["encoding"]), shape, dtype, group.leaves(), held)
        except (KeyError, TypeError, ValueError) as error:
            fault = "is a group without a sound encoding, shape and dtype"
            raise broken(group.file.name, f"{group.path} {fault}") from error
        if math.prod(shape[1:]) * dtype.itemsize > limits.MAX_ROW_BYTES:
            raise broken(group.file.name, f"{group.path} declares over 256 MiB a row")
        return stored

    def member(self, name: str, dtype: Any, row_shape: Shape = ()) -> Leaf:
        """Return a member of a group that was read. Raises ValueError unless it is of this type."""
        leaf = self.members.get(name)
        if not (isinstance(leaf, Leaf) and leaf.shape and leaf.is_plain and leaf.dtype == dtype):
            raise ValueError(f"needs the member {name}, of {dtype_name(np.dtype(dtype))}")
        if leaf.row_shape != row_shape:
            raise ValueError(f"needs rows of shape {row_shape} in its member {name}")
        return leaf

    def runs(self, parts: int) -> IndexArray:
        """Return the checked `runs` member, whose first column numbers one of `parts`."""
        runs = self.member("runs", np.int64, (3,)).load()
        if runs.min(initial=0) < 0 or runs.max(initial=0) > limits.MAX_STEPS:
            raise ValueError("has runs that are out of range")
        if (runs[:, 0] >= parts).any() or runs[:, 2].sum() != self.shape[0]:
            raise ValueError("has runs that do not add up to its rows")
        return runs


def runs_of(parts: IndexArray, rows: IndexArray) -> IndexArray:
    """Return (part, first row, count) for each stretch of consecutive rows of one part."""
    carries_on = (parts[1:] == parts[:-1]) & (rows[1:] == rows[:-1] + 1)
    starts = np.append(0, np.flatnonzero(~carries_on) + 1)
    return np.stack([parts[starts], rows[starts], np.diff(starts, append=len(rows))], axis=1)
