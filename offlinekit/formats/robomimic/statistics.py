"""Offsets and scales in the layout in which robomimic's checkpoints keep them."""

import math
from collections.abc import Mapping

import numpy as np

from offlinekit.core import views
from offlinekit.core.fields import Field, channel_axis
from offlinekit.core.manifest import strict_json
from offlinekit.core.types import Array, Json
from offlinekit.statistics.per_column import figures_of
from offlinekit.statistics.scaling import offset_and_scale

ACTION_METHODS = ("min-max", "standard", "none")
_OBSERVATION_EPS = 1e-3


def robomimic_statistics(
    observations: Mapping[str, Field], actions: Mapping[str, Field], action_method: str
) -> Json:
    """The fields come under robomimic's keys. Each array is float32, with a leading axis of 1."""
    return {
        "obs_normalization_stats": {key: _of_observation(f) for key, f in observations.items()},
        "action_normalization_stats": {
            key: _of_action(f, action_method) for key, f in actions.items()
        },
    }


def _of_observation(field: Field) -> Json:
    figures = _per_value(field)
    mean, std = figures["mean"], figures["std"]
    if field.kind == "image":
        # That trainer sees pictures channel-first, between 0 and 1.
        unit = 255 if field.dtype == np.uint8 else 1
        axis = channel_axis(field.row_shape, field.dtype) or 0
        mean, std = (np.moveaxis(np.atleast_3d(x), axis, 0) / unit for x in (mean, std))
    return _entry(mean, std + _OBSERVATION_EPS)


def _of_action(field: Field, method: str) -> Json:
    if method == "none":
        return _entry(np.zeros(field.row_shape or 1), np.ones(field.row_shape or 1))
    return _entry(*offset_and_scale(method, _per_value(field).__getitem__))


def _per_value(field: Field) -> dict[str, Array]:
    flat = views.reshape_rows(field, (math.prod(field.row_shape),))
    figures = figures_of(flat, quantiles=False)
    return {name: values.reshape(field.row_shape or 1) for name, values in figures.items()}


def _entry(offset: Array, scale: Array) -> Json:
    entry: Json = strict_json(
        {"offset": np.array([offset], "f4"), "scale": np.array([scale], "f4")}
    )
    return entry
