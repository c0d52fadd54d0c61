"""Turns normalizers that earlier releases saved or pickled into today's stored form."""

import sys
from typing import Any

import numpy as np

from offlinekit.base.types import Json, Shape, strict_json
from offlinekit.edits.affine import Affine
from offlinekit.edits.columns import Absorbing
from offlinekit.edits.edit import Edit, Unrecorded

# The oldest pickles name their transforms by the module that had them then.
sys.modules["offlinekit.core.transforms"] = sys.modules[Affine.__module__]


class Replay:
    """What the oldest pickles hold for each field."""

    shape: Shape
    dtype: np.dtype[Any]
    steps: list[Affine]


def upgraded(stored: Json) -> Json:
    """Return the state of a normalizer of any release as `Normalizer.save` now writes it."""
    if "_observations" in stored:
        stored = _from_attributes(stored)
    if stored["format_version"] == 1:
        # It always says which form is wanted, and gave NaN for columns that had been sliced off.
        stored = stored | {"fills_with_nan": True}
    return stored


def _from_attributes(state: Json) -> Json:
    """Return version 1 of the stored form, given the attributes of the oldest pickles."""
    replays: dict[str, Replay] = state["_observations"] | state["_actions"]
    if state["_rewards"]:
        replays["rewards"] = state["_rewards"]
    fields = []
    steps: list[Edit] = []
    for path, replay in replays.items():
        shape = replay.shape
        if path == "observations" and state["_absorbed"]:
            shape = (shape[0] + 1,)
        fields.append({"path": path, "shape": shape, "dtype": replay.dtype.name})
        steps += [Affine(**vars(step)) for step in replay.steps]
    if state["_absorbed"]:
        steps.append(Absorbing("indicator"))
    return {
        "format_version": 1,
        "name": state["_name"],
        "raw": False,
        "fields": fields,
        "scaled_images": sorted(state["_scaled"]),
        "transforms": strict_json(steps),
        "edits": [{"sources": [], "steps": strict_json([Unrecorded("", "an early release")])}],
    }
