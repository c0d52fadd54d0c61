"""`features.json`, the tree that says how each key of a record is stored."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offlinekit.base import limits
from offlinekit.base.types import TEXT, Array, IndexArray, Json, Shape
from offlinekit.fields.dtypes import as_byte_string
from offlinekit.formats.rlds import records

_CLASSES = "tensorflow_datasets.core.features."
STEPS = "steps"


@dataclass(frozen=True)
class Feature:
    """A leaf of the tree.

    Attributes:
        key: Its path, such as `steps/observation/state`.
        shape: Of one step's value, or of the episode's. -1 is a size that is not declared.
        encoding: `none` for a list of floats or integers; `bytes` or `zlib` for each value's raw
            bytes; `text`; `string`, which may be any bytes; `image`, `jpeg` or `png`; or `other`.
        is_ragged: Whether it is a sequence in each step, which TFDS stores under a longer key.
        node: What a source's file says of it, if that is all there is to say.
    """

    key: str
    shape: Shape
    dtype: np.dtype[Any]
    encoding: str
    is_ragged: bool = False
    node: Json | None = field(default=None, compare=False)

    @property
    def is_per_step(self) -> bool:
        return self.key.startswith(f"{STEPS}/")

    @property
    def is_image(self) -> bool:
        return self.encoding in ("image", "jpeg", "png")

    @property
    def stored_key(self) -> str:
        return f"{self.key}/ragged_flat_values" if self.is_ragged else self.key

    @property
    def list_kind(self) -> int:
        if self.encoding != "none":
            return records.BYTES
        return records.FLOATS if self.dtype.kind == "f" else records.INTEGERS

    @property
    def is_readable(self) -> bool:
        """A step's value needs one shape, or one number of frames. Only steps hold frames."""
        if self.is_image:
            return self.is_per_step and not (self.is_ragged and self.shape[0] < 1)
        most_unknown = 0 if self.is_per_step or self.encoding in ("bytes", "zlib") else 1
        return self.encoding != "other" and self.shape.count(-1) <= most_unknown

    def decode(self, stored: bytes, rows: int) -> Array:
        """Return a stored list as `rows` values. Text and images come as an array of bytes."""
        if self.encoding == "none":
            decode = records.floats if self.dtype.kind == "f" else records.integers
            values = decode(stored).astype(self.dtype, copy=False)
        elif self.dtype == TEXT or self.is_image:
            items = records.byte_strings(stored)
            values = np.fromiter(items, TEXT, len(items))
        else:
            items = records.byte_strings(stored)
            if self.encoding == "zlib":
                most = math.prod(self.shape) * self.dtype.itemsize + 1
                items = [zlib.decompressobj().decompress(item, most) for item in items]
            values = np.frombuffer(b"".join(items), self.dtype)
        return values.reshape(rows, *(() if self.is_image else self.shape))

    def encode(self, values: Array, edges: IndexArray) -> list[bytes]:
        """Return a stored list for each run of rows of numbers or text, given where runs meet."""
        if self.encoding in ("bytes", "zlib"):
            rows = [values[row, ...].tobytes() for row in range(len(values))]
            if self.encoding == "zlib":
                rows = [zlib.compress(row) for row in rows]
            return records.byte_lists(rows, edges)
        flat, edges = values.ravel(), edges * math.prod(values.shape[1:])
        if self.dtype == TEXT:
            texts = flat.tolist()
            encoded = {text: as_byte_string(text) for text in set(texts)}
            return records.byte_lists(list(map(encoded.__getitem__, texts)), edges)
        if self.dtype.kind == "f":
            return records.float_lists(flat, edges)
        return records.integer_lists(flat, edges)

    @classmethod
    def for_values(cls, key: str, shape: Shape, dtype: np.dtype[Any], kind: str) -> "Feature":
        """Return how to store rows of numbers or text without loss."""
        if dtype == TEXT:
            return cls(key, shape, dtype, "text" if kind == "text" and not shape else "string")
        # A list of floats holds float32 alone, and a list of integers would double an image.
        is_raw = dtype == np.float64 or kind == "image"
        return cls(key, shape, dtype, "bytes" if is_raw else "none")

    def to_json(self) -> Json:
        if self.node and "pythonClassName" in self.node:
            return self.node
        if self.encoding == "text":
            return _node("text_feature.Text", text={})
        shape = {"dimensions": list(map(str, self.shape))} if self.shape else {}
        body = {"shape": shape, "dtype": "string" if self.dtype == TEXT else self.dtype.name}
        if self.is_image:
            return _node("image_feature.Image", image=body | {"encodingFormat": self.encoding})
        encoding = "bytes" if self.encoding == "bytes" else "none"
        return _node("tensor_feature.Tensor", tensor=body | {"encoding": encoding})


def features_in(node: Json, key: str = "") -> Iterator[Feature]:
    """Yield the leaves of a tree. A malformed one raises KeyError, TypeError or ValueError."""
    if key.count("/") > limits.MAX_NESTING:
        raise ValueError("it is nested too deeply")
    if "featuresDict" in node:
        for name, member in sorted(node["featuresDict"].get("features", {}).items()):
            yield from features_in(member, f"{key}/{name}" if key else name)
    elif "sequence" in node:
        yield from _sequence(node["sequence"], key)
    elif "video" in node:  # It is stored as a sequence of images.
        length, *sides = node["video"]["shape"]["dimensions"]
        image = {"shape": {"dimensions": sides}, "dtype": node["video"].get("dtype", "uint8")}
        yield from _sequence({"feature": {"image": image}, "length": length}, key)
    else:
        yield replace(_leaf(node, key), node=node)


def _sequence(body: Json, key: str) -> Iterator[Feature]:
    length = int(body.get("length", -1))
    for inner in features_in(body["feature"], key):
        if key == STEPS:
            yield inner
        elif inner.is_ragged or inner.encoding not in ("none", "text", "string", "image"):
            yield replace(inner, encoding="other")
        else:
            yield replace(
                inner, shape=(length, *inner.shape), is_ragged=inner.is_per_step, node=None
            )


def _leaf(node: Json, key: str) -> Feature:
    if "text" in node:
        return Feature(key, (), TEXT, "text")
    if "classLabel" in node:
        return Feature(key, (), np.dtype(np.int64), "none")
    if node.get("audio", {}).get("encoding") == "NONE":
        return _tensor(node["audio"], key, "none")
    if node.get("image"):
        return _tensor(node["image"], key, "image")
    body = node.get("tensor") or node.get("boundingBox")
    if body:
        return _tensor(body, key, body.get("encoding") or "none")
    return Feature(key, (), TEXT, "other")


def _tensor(body: Json, key: str, encoding: str) -> Feature:
    shape = tuple(map(int, body.get("shape", {}).get("dimensions", ())))
    if min(shape, default=0) < -1 or math.prod(shape) > limits.MAX_ROW_BYTES:
        raise ValueError(f"{key} has the shape {shape}")
    if body["dtype"] == "string":
        return Feature(key, shape, TEXT, "string")
    if body["dtype"].rstrip("0123456789") not in ("bool", "int", "uint", "float"):
        return Feature(key, shape, TEXT, "other")
    if encoding not in ("image", "none", "bytes", "zlib"):
        encoding = "other"
    return Feature(key, shape, np.dtype(body["dtype"]), encoding)


def tree_of(features: Iterable[Feature]) -> Json:
    """Return the content of `features.json`."""
    root: Json = {}
    for feature in features:
        *groups, name = feature.key.split("/")
        members = root
        for group in groups:
            members = members.setdefault(group, _group({}))["featuresDict"]["features"]
        members[name] = feature.to_json()
    steps = _node("dataset_feature.Dataset", sequence={"feature": root[STEPS], "length": "-1"})
    return _group(root | {STEPS: steps})


def _group(members: Json) -> Json:
    return _node("features_dict.FeaturesDict", featuresDict={"features": members})


def _node(class_name: str, **body: Json) -> Json:
    return {"pythonClassName": _CLASSES + class_name, **body}
