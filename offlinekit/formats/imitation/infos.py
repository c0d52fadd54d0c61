"""Decodes an info dict that jsonpickle wrote, without importing or calling what it names.

Plain values are plain JSON. A NumPy value is the call that would rebuild it, as in a pickle:
{"py/reduce": [function, arguments, state]}.
"""

import base64
import json
from itertools import chain
from typing import Any

import numpy as np

from offlinekit.storage.numpy.pickles import Dtype, Opaque, fill_array, stand_in_for


def decode_info(text: str) -> dict[str, Any]:
    return dict(_Decoder().decode(json.loads(text)))


class _Decoder:
    def __init__(self) -> None:
        # Each list, dict and object in the order met: {"py/id": 2} repeats the third of them.
        self.seen: list[Any] = []
        # An object that we pass over may hold others, and then the later numbers are unknown.
        self.is_counting = True

    def decode(self, node: Any) -> Any:
        match node:
            case {"py/tuple": items}:
                return tuple(map(self.decode, items))
            case {"py/b64": text}:
                return base64.b64decode(text)
            case {"py/function": name} | {"py/type": name}:
                return stand_in_for(name)
            case {"py/id": number}:
                return self.seen[number] if number < len(self.seen) else Opaque("jsonpickle")
            case list() | dict():
                place = len(self.seen) if self.is_counting else None
                if place is not None:
                    self.seen.append(Opaque("jsonpickle"))
                value = self._build(node)
                if place is not None:
                    self.seen[place] = value
                return value
        return node

    def _build(self, node: Any) -> Any:
        match node:
            case list():
                return list(map(self.decode, node))
            case {"py/reduce": [{"py/function": name} | {"py/type": name}, *parts]} if (
                name.startswith("numpy.")
            ):
                arguments, *states = map(self.decode, parts)
                if any(isinstance(each, Opaque) for each in chain(arguments, *states)):
                    return Opaque(name)
                value = stand_in_for(name)(*arguments)
                if isinstance(value, Dtype):
                    value.__setstate__(*states)
                elif isinstance(value, np.ndarray):
                    fill_array(value, *states)
                return value
        if any(key.startswith("py/") for key in node):
            self.is_counting = False
            return Opaque(str(node.get("py/object", "jsonpickle")))
        return {key: self.decode(member) for key, member in node.items()}
