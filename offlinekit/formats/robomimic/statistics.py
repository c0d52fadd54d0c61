"""The offsets and scales that robomimic 0.5 computes, in the layout of its checkpoints."""

import json
import math
from functools import partial

import numpy as np

from offlinekit.base.types import Array, Json, strict_json
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.robomimic.attributes import ROBOSUITE, env_args
from offlinekit.formats.robomimic.writer import action_arrays, observation_keys
from offlinekit.measure.columns import figures_of, offset_and_scale

# robomimic adds this to the std of every observation.
_OBSERVATION_EPS = 1e-3
# The other arrays of a demo that a config can name among its `action_keys`.
_OTHER_ACTIONS = ("infos/action_dict", "infos/actions_abs")


def statistics_of(dataset: Dataset, action_method: str) -> Json:
    """Return the statistics by the keys of an export. Each is float32, with a leading axis of 1."""
    fields = {path: field for path, field in real_fields(dataset).items() if field.is_numeric}
    clips_depth = json.loads(env_args(dataset))["type"] != ROBOSUITE
    of_observations = {}
    for path, key in observation_keys(dataset).items():
        if path in fields:
            of_observations[key] = _of_observation(fields[path], clips_depth)

    actions = action_arrays(fields)
    if len(paths.under(actions, "action_dict")) > 1:
        actions.pop("actions", None)  # An export does not guess it.
    for group in _OTHER_ACTIONS:
        for path in paths.under(fields, group):
            actions.setdefault(path.removeprefix("infos/"), fields[path])
    of_actions = {key: _of_action(actions[key], action_method) for key in sorted(actions)}
    return {"obs_normalization_stats": of_observations, "action_normalization_stats": of_actions}


def _of_observation(field: Field, clips_depth: bool) -> Json:
    """robomimic sees colour (H, W, 3) and depth (H, W, 1) channel first, and all else as it is.

    It divides colour by 255, and clips it and any depth but robosuite's to between 0 and 1.
    """
    channels = field.row_shape[2:] if field.kind == "image" else ()
    is_colour, is_depth = channels == (3,), channels == (1,)
    unit = 255 if is_colour else 1
    if (is_colour and field.dtype != np.uint8) or (is_depth and clips_depth):
        field = views.Mapped(partial(np.clip, a_min=0, a_max=unit), field)
    figures = _per_value(field)
    mean, std = figures["mean"] / unit, figures["std"] / unit
    if is_colour or is_depth:
        mean, std = np.moveaxis(mean, 2, 0), np.moveaxis(std, 2, 0)
    return _entry(mean, std + _OBSERVATION_EPS)


def _of_action(field: Field, method: str) -> Json:
    if method == "none":
        return _entry(np.zeros(field.row_shape or 1), np.ones(field.row_shape or 1))
    return _entry(*offset_and_scale(method, _per_value(field).__getitem__))


def _per_value(field: Field) -> dict[str, Array]:
    """Return the figures of each value in a row, even of each pixel, in the shape of a row."""
    flat = views.reshape_rows(field, (math.prod(field.row_shape),))
    figures = figures_of(flat, quantiles=False)
    return {name: values.reshape(field.row_shape or 1) for name, values in figures.items()}


def _entry(offset: Array, scale: Array) -> Json:
    entry: Json = strict_json(
        {"offset": np.array([offset], np.float32), "scale": np.array([scale], np.float32)}
    )
    return entry
