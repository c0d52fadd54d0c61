"""Pads the datasets of different robots with zeros, until they have the same fields and columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from offlinekit.base.messages import log
from offlinekit.base.types import TEXT, Array, BoolArray, Shape
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.agree import TRAINED_ON
from offlinekit.dataset.change import apply, assign, described
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.edits.columns import Fill, Pad
from offlinekit.edits.log import Restated
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field, disagreement
from offlinekit.fields.meaning import column_count
from offlinekit.fields.paths import REAL
from offlinekit.storage.media import pictures


def padded(parts: Sequence[Dataset]) -> list[Dataset]:
    """Give each part the observations, actions and rewards that any has, as wide as any has them.

    What cannot be made alike is left for `join` to refuse.
    """
    result = list(parts)
    everything = dict.fromkeys(p for part in parts for root in TRAINED_ON for p in part.paths(root))
    if paths.clash(everything):
        return result
    for path in everything:
        result = _pad(result, path)
    return result


def _pad(parts: list[Dataset], path: str) -> list[Dataset]:
    """Give every part the field `path` in one shape, with a mask, if they differ in it."""
    owners = [part for part in parts if path in part]
    model = max(owners, key=lambda part: (column_count(part[path].row_shape), part[path].row_shape))
    widest = model[path]
    is_uneven = any(part[path].row_shape != widest.row_shape for part in owners)
    if not widest.is_numeric or not (is_uneven or len(owners) < len(parts)):
        return parts
    if is_uneven and any(len(part[path].row_shape) > 1 for part in owners):
        return parts

    labels = {"names": widest.description.names, "units": widest.description.units}
    if is_uneven and any(disagreement(part[path], widest) for part in owners):
        log.info(f"The inputs describe the columns of {path} differently, so it has no names.")
        labels = {"names": None, "units": None}
    masks = [part.variables[path].real for part in owners]
    by_column = is_uneven or any(mask is not None and mask.row_shape for mask in masks)
    mask_shape = widest.row_shape if by_column else ()

    result = []
    for part in parts:
        refuse_if_absorbed(part, "pad it")
        is_real = _real_row(part, path, mask_shape)
        earlier = part.fields.get(REAL + path)
        if path not in part:
            part = _filled(part, path, model)
        elif is_uneven:
            part = described(_widened(part, path, widest), {path: labels})
        result.append(_with_mask(part, path, is_real, earlier))
    log.info(f"Padded {path} with zeros; {REAL}{path} says what is real.")
    return result


def _real_row(part: Dataset, path: str, shape: Shape) -> BoolArray:
    """Return which values of a row will be the part's own, once it is padded."""
    columns = column_count(part[path].row_shape) if path in part else 0
    return np.arange(shape[0]) < columns if shape else np.array(columns > 0)


def _widened(part: Dataset, path: str, widest: Field) -> Dataset:
    if part[path].row_shape == widest.row_shape:
        return part
    return apply(part, Pad(path, part[path].row_shape, column_count(widest.row_shape)))


def _filled(part: Dataset, path: str, model: Dataset) -> Dataset:
    """Add a field of zeros. They stand for values as the others hold them, normalized or not."""
    field = model[path]
    meaning = replace(field.description, names=None, units=None, space=None)
    rows = views.with_description(_zeros_like(field, part.steps), meaning)
    final = None
    if paths.root_of(path) == "observations" and part.has_final().any():
        final = Final(_zeros_like(field, part.episodes), part.has_final())
    zero = np.zeros((), field.dtype).item()
    edits = [
        Fill(path, field.row_shape, field.dtype.name, (zero,)),
        Restated(path, tuple(model.manifest.transforms_of(path))),
    ]
    return assign(part, path, Variable(rows, final), edits=edits)


def _with_mask(part: Dataset, path: str, is_real: BoolArray, earlier: Field | None) -> Dataset:
    """`earlier` is the mask that the field had before this padding, as part of a mixture."""
    variable = part.variables[path]
    if earlier is not None:
        mask = earlier
        if earlier.row_shape != is_real.shape:
            mask = views.Mapped(partial(_widened_mask, is_real), earlier)
        return part.with_variables({path: replace(variable, real=mask)})
    mask = views.Constant((part.steps, *is_real.shape), is_real, bool)
    part = part.with_variables({path: replace(variable, real=mask)})
    # A policy may be given the mask, which evaluation must then make too.
    fill = Fill(REAL + path, is_real.shape, "bool", tuple(is_real.ravel().tolist()))
    return replace(part, manifest=part.manifest.with_edits(fill))


def _widened_mask(is_real: BoolArray, earlier: Array) -> Array:
    """Widen the mask of an earlier mixture, which has one flag per step or one per column."""
    result = np.zeros((len(earlier), len(is_real)), bool)
    result[:, is_real] = earlier if earlier.ndim > 1 else earlier[:, None]
    return result


def _zeros_like(model: Field, rows: int) -> Field:
    """Beside JPEG or PNG frames, black ones are encoded too, or all would be stored as pixels."""
    if model.encoding not in pictures.PICTURE_ENCODINGS:
        return views.Constant((rows, *model.row_shape), 0, model.dtype)
    black = np.zeros(model.row_shape, model.dtype)
    is_png = model.encoding == "png"
    file = pictures.encode_png(black) if is_png else pictures.encode_jpeg(black, quality=100)
    files = views.Constant((rows,), file, TEXT)
    return pictures.PictureFrames(files, model.encoding, model.row_shape, model.dtype, "padding")
